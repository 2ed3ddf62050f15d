import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from datamodules import DensePatchDataModule
from datamodules.scenes import CLASSES, draw_scene, write_scenes
from patchnet import FisherVector, PatchGrid, PatchNetError, SceneClassifier, fit
from patchnet.inference import prediction
from patchnet.inference.evidence import by_patch, located
from tests.tiny import ONE_DEVICE, OwnData, classifier

OTHERS = {name: {"encoding": name, "codewords": 3, "width": 4} for name in ("fisher", "vlad", "soft-vlad")}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The `fast` recipe with its real weights, on 48 scenes."""
    root = write_scenes(tmp_path_factory.mktemp("demo"), 8)
    data = DensePatchDataModule(root, test_fraction=0)
    return fit("fast", data, tmp_path_factory.mktemp("run"), trainer=ONE_DEVICE, wandb=False).model


def test_every_kind_of_picture_gets_its_files_answer(run, scenes):
    path = scenes / "park/000.png"
    array = np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    found = run.model.predict([path, str(path), Image.open(path), array, tensor, (tensor / 255)[None]], top_k=2)
    assert [one.path for one in found] == [str(path)] * 2 + [None] * 4
    assert [one.probability for one in found] == pytest.approx([found[0].probability] * 6, abs=1e-4)
    assert len(found[0].top) == 2 and run.model.predict(path, threshold=1.0)[0].label == "unsure"


def test_prediction_reads_only_a_little_ahead(run):
    taken = []
    stream = (taken.append(1) or torch.rand(3, 64, 64) for _ in range(1000))
    next(prediction.predict(run.model.model, stream))
    assert len(taken) < 50


def test_reduced_codes_keep_their_cosines(demo):
    images = [draw_scene(label, 0).image for label in CLASSES]
    whole, reduced = demo.embed(images), demo.embed(images, 2048)
    assert reduced.shape == (6, 2048)
    np.testing.assert_allclose(reduced @ reduced.T, whole @ whole.T, atol=0.1)


@pytest.mark.parametrize("colour", ["white", "black", "grey"])
def test_a_blank_picture_is_of_no_class(demo, colour):
    assert demo.predict(Image.new("RGB", (99, 99), colour), threshold=0.5)[0].label == "unsure"


def test_two_classes_leave_room_for_neither(tmp_path):
    data = DensePatchDataModule(write_scenes(tmp_path / "photos", 20, classes=2), test_fraction=0)
    model = fit("fast", data, tmp_path / "run", trainer=ONE_DEVICE, wandb=False).model
    known = model.predict([draw_scene(label, 100 + seed).image for label in model.classes for seed in range(10)])
    others = [draw_scene(label, 0).image for label in CLASSES if label not in model.classes]
    assert np.median([one.probability for one in known]) > 0.9
    assert max(one.probability for one in model.predict([*others, torch.rand(3, 99, 99)])) < 0.5


def test_contributions_add_up_to_the_score(tmp_path):
    branches = {
        **OTHERS,
        "presence": {"encoding": "presence", "codewords": 3, "width": 4},
        "cells": {**OTHERS["fisher"], "region": "cells"},
        "dirichlet": {"encoding": "dirichlet", "codewords": 2},
    }
    model = fit(classifier(branches=branches), OwnData(), tmp_path, trainer=ONE_DEVICE, wandb=False).model.cpu()
    image = (255 * OwnData().test[0][0]).byte()
    (found,) = model.explain(image, label="2")
    codewords = sum(codeword.contribution for codeword in found.codewords)
    assert found.bias + sum(found.whole.values()) + codewords == pytest.approx(
        float(model(image[None])[0, 2]), abs=1e-3
    )
    assert float(found.heat.sum()) == pytest.approx(found.score - found.bias, abs=1e-2)


def test_the_evidence_falls_on_the_objects(demo):
    ratios = []
    for label in CLASSES:
        scene, inside = draw_scene(label, 99), torch.zeros(256, 256, dtype=torch.bool)
        for _, (left, top, right, bottom) in scene.objects:
            inside[top:bottom, left:right] = True
        (found,) = demo.explain(scene.image, label)
        ratios.append(float(found.heat[inside].mean() / found.heat[~inside].abs().mean()))
        assert not found.nameable()[0].name[-1].isdigit()
    assert np.median(ratios) > 2


def test_a_box_encloses_its_object_and_ignores_one_stray_patch():
    boxes, thing = PatchGrid(224, (32, 64, 128), 7, False).boxes, torch.tensor([[27, 107, 91, 171]])
    assignments = 0.8 * box_iou(boxes, thing) ** 0.5
    assignments[6] = 1  # the top right corner
    assert boxes[located(assignments, boxes)].tolist() == thing.tolist()


def test_onnxruntime_agrees_at_any_batch_size(tiny_backbones, tmp_path):
    """With true crops and with shared maps. The docs' walk-through exports `default`."""
    grid, networks = {"positions": 2, "sizes": [64, 128]}, {"object": {"crops": False}}
    model = SceneClassifier.from_recipe("vsad-paper", grid=grid, networks=networks, branches=OTHERS)
    fit(model, OwnData(), tmp_path / "run", trainer=ONE_DEVICE, wandb=False).model.cpu().export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["0", "1", "2"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    for count in (1, 3):
        images = torch.nn.functional.interpolate(OwnData().test[:count][0], size=model.image_size)
        np.testing.assert_allclose(
            session.run(None, {"images": images.numpy()})[0], model.model.probabilities(images), atol=1e-3
        )


def test_patches_that_cancel_in_one_entry_get_no_huge_shares():
    layer = FisherVector(8, 1, order=1)
    descriptors = torch.randn(1, 20, 8, generator=torch.Generator().manual_seed(0))
    descriptors[..., 0] += layer.codebook.means[0, 0].detach() - descriptors[..., 0].mean() + 1e-6
    with torch.no_grad():
        terms = layer(descriptors)[0].abs()
        shares = by_patch(layer, [descriptors], terms)
    assert float(shares.sum()) == pytest.approx(float(terms.sum()), abs=1e-4)
    assert shares.abs().max() < terms.sum()


def test_an_export_spares_the_run_and_says_when_it_is_too_large(run, tmp_path, monkeypatch):
    with pytest.raises(PatchNetError, match="never overwritten"):
        run.model.export(run.folder / "model.ckpt")
    monkeypatch.setattr("patchnet.inference.export.MOST_BYTES", 1000)
    with pytest.raises(PatchNetError, match="holds 2 GB"):
        run.model.export(tmp_path / "model.onnx")
