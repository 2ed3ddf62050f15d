import json
import shutil
from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image

import patchnet
from datamodules import DensePatchDataModule
from datamodules.scenes import draw_scene
from patchnet import PatchClassifier, PatchGrid, PatchNet, PatchNetError, RandomPatches, SceneClassifier
from patchnet.tasks.student import Student
from tests.tiny import ONE_DEVICE, PATCHES, OwnData, changed, classifier, quick_fit, weights

TAUGHT = {**PATCHES, "sizes": [48, 64], "count": 1}


@pytest.fixture(scope="module")
def unlabelled(scenes, tmp_path_factory):
    """Six new photographs, and every labelled one saved again."""
    folder = tmp_path_factory.mktemp("unlabelled")
    for path in scenes.glob("*/*"):
        Image.open(path).save(folder / f"{path.parent.name}-{path.stem}.jpg", quality=90)
    for seed, label in enumerate(2 * [path.name for path in sorted(scenes.iterdir())]):
        draw_scene(label, 500 + seed).image.save(folder / f"new-{seed}.png")
    return folder


def test_a_box_is_pooled_from_the_place_that_it_has_in_a_mirrored_crop():
    student, ramp = Student(1, 1, 1), (torch.arange(64) + 0.5) / 64
    student.boxes = PatchGrid(64, (16,), 4, False).boxes / 32 - 1
    images = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)]).expand(8, 3, 64, 64)
    crops, centres, extents = (x[:, 0] for x in RandomPatches(64, (48,), 1, 48).drawn(images))
    pooling, shown = student._windows(centres, extents, 48)
    places, whole = (pooling @ crops.flatten(2).mT)[..., :2], shown > 0.999 * shown.amax(1, keepdim=True)
    middles = (student.boxes.view(-1, 2, 2).mean(1).expand(8, -1, -1) + 1) / 2
    assert (extents[:, 0] < 0).any() and whole.sum(1).min() >= 4
    torch.testing.assert_close(places[whole], middles[whole], atol=2e-3, rtol=0)


def test_a_student_keeps_the_teachers_words_and_the_teacher_runs_once(
    command, tiny_backbones, scenes, unlabelled, tmp_path
):
    teacher = SceneClassifier(words=["tree", "boat", "sand"], cache={"max_gb": 0})
    quick_fit(teacher, DensePatchDataModule(scenes), tmp_path / "teacher")
    taught, stem = Counter(), teacher.backbones[0].model.patch_embed
    stem.register_forward_hook(lambda _, __, tokens: taught.update(x.sum().round(decimals=2).item() for x in tokens))
    data, network = DensePatchDataModule(scenes, unlabelled=unlabelled), PatchClassifier(patches=TAUGHT)
    network.cache = teacher.cache
    options = {"trainer": {**ONE_DEVICE, "max_epochs": 3}, "wandb": False}
    run = patchnet.pretrain(network, data, "student", teacher=teacher, **options)
    assert run.metrics["unlabelled"] == {"listed": 39, "used": 6}
    assert sum(count == 1 for count in taught.values()) == 24 + 6 + 6  # training, unlabelled and test images
    losses = [entry["loss"] for entry in network.history]
    assert losses[-1] < losses[0]
    assert PatchNet("student").backbone.origin.classes == ["tree", "boat", "sand"]
    assert command("test", "student", "--data.root", scenes, "--out", "test.json")[0] == 0
    assert json.loads((tmp_path / "test.json").read_text())["loss"] == pytest.approx(run.metrics["loss"], abs=1e-3)

    flags = ["--data.root", scenes, "--trainer.max_epochs", 1]
    assert command("pretrain", "--teacher", "teacher", "--model.backbone", "student", *flags)[0] == 0
    assert command("pretrain", "--model.backbone", "student", *flags)[0] == 0
    assert "need a teacher" in command("pretrain", "--data.unlabelled", unlabelled, *flags)[2]
    shutil.copytree(scenes, "more")
    shutil.copytree(unlabelled, "more/other", ignore=shutil.ignore_patterns("*.jpg"))
    assert "does not know other" in command("pretrain", "--teacher", "teacher", "--data.root", "more")[2]


def test_a_distilled_run_resumes_and_holds_the_student_alone(tiny_backbones, scenes, unlabelled, tmp_path):
    class Killed(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                raise InterruptedError

    def start(out, *callbacks):
        data, weak = DensePatchDataModule(scenes, unlabelled=unlabelled), {"epochs": 2, "patches": TAUGHT}
        options = {"weak": {**weak, "teacher": "default"}, "baselines": ["fast"], "resume": True}
        return quick_fit(classifier(), data, tmp_path / out, 2, trainer={"callbacks": list(callbacks)}, **options)

    whole = start("whole")
    with pytest.raises(InterruptedError):
        start("broken", Killed())
    assert not changed(weights(whole.model), start("broken").model)
    for figures in (whole.metrics, whole.metrics["baselines"]["teacher"], whole.metrics["baselines"]["fast"]):
        assert figures["megabytes"] > 0 and figures["images_per_second"] > 0 and figures["images"] == 6
    loaded = SceneClassifier.load_from_checkpoint(whole.folder)
    assert [backbone.origin.architecture for backbone in loaded.backbones] == ["test_resnet"]
    assert loaded.explain(scenes / "park/000.png")[0].nameable()[0].name in loaded.backbones[0].origin.classes
    assert "bed" in loaded.backbones[0].origin.classes
    assert len((whole.folder / "predictions.csv").read_text().splitlines()) == 1 + 33


def test_augmented_images_cannot_be_taught(tmp_path):
    class Noisy(OwnData):
        def on_after_batch_transfer(self, batch, _):
            return (batch[0] + 0.1 * torch.rand_like(batch[0])), batch[1]

    teacher = quick_fit(classifier(), OwnData(), tmp_path / "teacher").model
    with pytest.raises(PatchNetError, match="the same each time"):
        network = PatchClassifier("test_resnet", False, patches=TAUGHT)
        patchnet.pretrain(network, Noisy(), tmp_path / "run", teacher=teacher, trainer=ONE_DEVICE, wandb=False)
