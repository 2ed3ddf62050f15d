"""Labels drawn at random cannot be learned, so any figure far above chance is a leak."""

import json
import shutil

import pytest
import torch
from PIL import Image, PngImagePlugin

import patchnet
from datamodules import DensePatchDataModule
from datamodules.scenes import draw_scene
from patchnet import PatchClassifier, PatchNetError
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.epochs import best_epoch, cross_validated
from patchnet.tasks.metrics import Scored
from tests.tiny import ONE_DEVICE, PATCHES, OwnData, changed, classifier, quick_fit, weights

WIDE = {"vsad": {"codewords": 8, "width": 32}}
TWINS = {
    "copy": lambda image: image,
    "crop": lambda image: image.crop((5, 5, 256, 256)),
    "group": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}


def write_pairs(root, twin, count=30):
    lines = ["path,label,group"]
    for number in range(count):
        image, label = draw_scene("park", number).image, "ab"[number % 2]
        (root / label).mkdir(parents=True, exist_ok=True)
        for name, one in ((f"{number}.png", image), (f"{number}-twin.png", TWINS[twin](image))):
            one.save(root / label / name)
            lines.append(f"{label}/{name},{label},{number}")
    (root / "list.csv").write_text("\n".join(lines))
    return root / "list.csv" if twin == "group" else root


@pytest.mark.parametrize("twin", TWINS)
@pytest.mark.parametrize("check", [True, False])
def test_twins_are_left_out_together(tmp_path, twin, check):
    data = DensePatchDataModule(write_pairs(tmp_path / "photos", twin), test_fraction=0, check=check)
    run = quick_fit(classifier(branches=WIDE), data, tmp_path / "run")
    assert run.metrics["val"]["images"] == 60 and run.metrics["val"]["accuracy"] < 0.72
    assert max(found.probability for found in run.model.predict(tmp_path / "photos")) < 0.9


@pytest.mark.parametrize("check", ["true", "false"])
def test_a_test_recognises_training_images_by_what_they_show(command, tmp_path, check):
    root = write_pairs(tmp_path / "photos", "crop", 10)
    quick_fit(classifier(), DensePatchDataModule(root, test_fraction=0, check=check == "true"), tmp_path / "run")
    comment = PngImagePlugin.PngInfo()
    comment.add_text("Comment", "seen")
    for path in list(root.glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=70)
        Image.open(path).copy().save(path, pnginfo=comment)
    words = ["test", "run", "--data.root", root, "--data.check", check]
    code, _, err = command(*words)
    assert code == 2 and "seen all 40 images" in err
    for number in range(3):
        draw_scene("lake", number).image.save(root / f"a/new-{number}.png")
    code, out, _ = command(*words, "--out", "test.json")
    found = json.loads((tmp_path / "test.json").read_text())
    assert (found["images"], found["left_out"]) == (3, 40) and "Left out: 40" in out


def test_a_test_leaves_out_the_groups_of_training_images(tmp_path):
    table = write_pairs(tmp_path / "photos", "group", 12)
    data = DensePatchDataModule(table, test_fraction=0, per_class=3)
    model = quick_fit(classifier(), data, tmp_path / "run").model
    used = {
        path.split("/")[-1].split(".")[0].split("-")[0]
        for split in ("train", "val")
        for path in data.images(split).paths
    }
    found = patchnet.test(model, DensePatchDataModule(table), trainer=ONE_DEVICE)
    assert (found["images"], found["left_out"]) == (24 - 2 * len(used), 2 * len(used))


def test_a_given_test_split_counts_its_repeats_in_a_fit_and_loses_them_in_a_test(scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "photos/train")
    for label in ("park", "garden"):
        (tmp_path / "photos/test" / label).mkdir(parents=True)
        for number in (0, 50):
            draw_scene(label, number).image.save(tmp_path / f"photos/test/{label}/{number}.jpg")
    run = quick_fit(classifier(), DensePatchDataModule(tmp_path / "photos"), tmp_path / "run")
    found = patchnet.test(run.model, DensePatchDataModule(tmp_path / "photos"), trainer=ONE_DEVICE)
    assert [(one["images"], one["repeats"], one["left_out"]) for one in (run.metrics, found)] == [(4, 2, 0), (2, 0, 2)]


def test_nothing_is_tuned_or_scored_on_images_that_a_backbone_has_trained_on(scenes, tmp_path, monkeypatch):
    root = shutil.copytree(scenes, tmp_path / "photos", ignore=lambda _, names: {"park"} & set(names))
    first = DensePatchDataModule(root)
    network = PatchClassifier("test_resnet", False, patches=PATCHES)
    patchnet.pretrain(network, first, tmp_path / "net", trainer={**ONE_DEVICE, "max_epochs": 1}, wandb=False)
    shutil.copytree(scenes / "park", root / "park")
    used, real = [], ClosedForm.head

    def watched(self, names, roles, *rest):
        paths = self.stream.source.listing.paths
        used.append({paths[row] for row in (*roles.tuned, *roles.validated, *self.plan.scored)})
        return real(self, names, roles, *rest)

    monkeypatch.setattr(ClosedForm, "head", watched)
    model = classifier(networks={"main": {"backbone": tmp_path / "net"}})
    quick_fit(model, DensePatchDataModule(root, seed=3), tmp_path / "run", baselines=["global-fc7"])
    assert len(used) == 3 and all(len(paths) == 17 and not paths & set(first.images("train").paths) for paths in used)


def test_a_backbone_that_trained_on_augmented_images_is_judged_by_its_classes(tmp_path):
    class Noisy(OwnData):
        def train_dataloader(self):
            pairs = torch.utils.data.default_collate
            return torch.utils.data.DataLoader(
                self.train, 8, collate_fn=lambda x: (pairs(x)[0] * torch.rand(()), pairs(x)[1])
            )

    network = PatchClassifier("test_resnet", False, patches=PATCHES)
    patchnet.pretrain(network, Noisy(), tmp_path / "net", trainer={**ONE_DEVICE, "max_epochs": 1}, wandb=False)
    model = classifier(networks={"main": {"backbone": tmp_path / "net"}})
    model.planned = lambda *given, real=model.planned, **options: plans.append(real(*given, **options)) or plans[0]
    plans = []
    quick_fit(model, OwnData(), tmp_path / "run")
    assert plans[0].plan.closed_form().tuned.tolist() == list(range(24, 33))


@pytest.mark.parametrize("seed", range(3))
def test_epochs_without_a_step_tie_with_the_start_which_is_kept(command, scenes, tmp_path, seed):
    still = dict.fromkeys(("head", "codebook", "projection", "assignments"), 1e-30)
    runs = [
        quick_fit(classifier(finetune=still), DensePatchDataModule(scenes, seed=seed), tmp_path / str(n), n)
        for n in (0, 2)
    ]
    assert runs[1].metrics["kept_epoch"] == 0 and "kept epoch 0" in (tmp_path / "2/report.html").read_text()
    assert len({round(entry["val_loss"], 3) for entry in runs[1].model.history}) == 1
    assert not {key for key in changed(weights(runs[0].model), runs[1].model) if "networks" in key}


def test_the_choice_of_an_epoch_does_not_flatter_the_validation_figure():
    labels, kept, reported = torch.arange(2).repeat(20), [], []
    for _ in range(40):
        epochs = [Scored(torch.randn(40, 2), labels) for _ in range(10)]
        kept.append(epochs[best_epoch(epochs, True)].correct.float().mean())
        reported.append(cross_validated(epochs, True).correct.float().mean())
    assert sum(kept) / 40 > 0.58 and sum(reported) / 40 == pytest.approx(0.5, abs=0.04)


def test_a_test_of_other_classes_is_refused(run):
    data = OwnData()
    data.classes = ["x", "y", "z"]
    with pytest.raises(PatchNetError, match="not the model's"):
        patchnet.test(run.model, data, trainer=ONE_DEVICE)
