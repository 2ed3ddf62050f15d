import errno
import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from patchnet import PatchNetError, SceneClassifier, fit
from patchnet.nn.model import load_model
from tests.tiny import MODEL, ONE_DEVICE, OwnData


def test_a_checkpoint_is_whole_and_plain(run, scenes, tmp_path, monkeypatch):
    path = shutil.copy(run.folder / "model.ckpt", tmp_path)
    content = torch.load(path, weights_only=True)
    assert content["patchnet"]["format"] == 2 and content["patchnet"]["classes"] == ["garden", "harbour", "park"]
    assert scenes.name.encode() not in Path(path).read_bytes()
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kw: pretrained or create(name, **kw))
    assert SceneClassifier.load_from_checkpoint(path).predict(scenes) == run.model.cpu().predict(scenes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("patchnet"), "not a patchnet checkpoint"),
        (lambda content: content.update(code=Path("object")), "not a patchnet checkpoint"),
        (lambda content: content["patchnet"].update(format=99), "upgrade patchnet"),
        (lambda content: content["patchnet"]["origins"]["main"].update(architecture="hf-hub:a/b"), "unknown to timm"),
        (lambda content: content["state_dict"].popitem(), "do not fit"),
    ],
)
def test_a_foreign_checkpoint_is_refused(run, tmp_path, change, message):
    content = torch.load(run.folder / "model.ckpt", weights_only=True)
    change(content)
    torch.save(content, tmp_path / "model.ckpt")
    with pytest.raises(PatchNetError, match=message):
        load_model(tmp_path)


def test_a_cut_off_checkpoint_is_refused(run, tmp_path):
    (tmp_path / "model.ckpt").write_bytes((run.folder / "model.ckpt").read_bytes()[:9000])
    with pytest.raises(PatchNetError, match="cut off"):
        load_model(tmp_path)


def test_a_full_disk_leaves_the_old_file(run, tmp_path, monkeypatch):
    def full(path, _):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.ckpt").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(PatchNetError, match="No space left"):
        run.model.save(tmp_path / "model.ckpt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_module_of_ones_own_is_passed_again(tmp_path):
    def own():
        return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    fitted = fit(
        SceneClassifier(own(), MODEL["branches"], MODEL["grid"]), OwnData(), tmp_path, trainer=ONE_DEVICE, wandb=False
    )
    with pytest.raises(PatchNetError, match="pass it again"):
        SceneClassifier.load_from_checkpoint(tmp_path)
    images = torch.rand(2, 3, 64, 64)
    assert SceneClassifier.load_from_checkpoint(tmp_path, modules=own()).predict(images) == fitted.model.cpu().predict(
        images
    )
