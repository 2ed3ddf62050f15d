"""format_1.json has the headers and keys that version 0.1.0 wrote, and its outputs for weights of a fixed pattern."""

import json
from pathlib import Path

import pytest
import torch

from patchnet import PatchClassifier, PatchNet, SceneClassifier
from tests.tiny import OwnData, trainer

RELEASED = json.loads((Path(__file__).parent / "format_1.json").read_text())


def pattern(index, shape):
    values = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).mul(0.7).add(index).square().sin()
    values = values.view(shape).float()
    return values / max(1, values[0].numel()) ** 0.5 if len(shape) > 1 else 1 + 0.3 * values


def released(kind):
    found = json.loads(json.dumps(RELEASED[kind]))
    state = {
        key: torch.tensor(shape["values"]) if isinstance(shape, dict) else pattern(index, shape)
        for index, (key, shape) in enumerate(found["state"].items())
    }
    return {"patchnet": {**found["header"], "seen": torch.tensor(found["header"]["seen"])}, "state_dict": state}


@pytest.mark.parametrize(("kind", "module"), [("scene", SceneClassifier), ("patch", PatchClassifier)])
def test_a_released_checkpoint_computes_what_it_did_also_when_saved_again(tmp_path, kind, module):
    torch.save(released(kind), tmp_path / "old.ckpt")
    module.load_from_checkpoint(tmp_path / "old.ckpt").save(tmp_path / "new.ckpt")
    image = pattern(0, (1, 3, 64, 64)).mul(110).abs().clamp(0, 1)
    for name in ("old.ckpt", "new.ckpt"):
        model = module.load_from_checkpoint(tmp_path / name)
        assert model(image).flatten().tolist() == pytest.approx(RELEASED[kind]["outputs"], abs=2e-3)
        assert (model.model if kind == "scene" else model.backbone).seen.digests.tolist() == [5, 9]


def test_a_released_patchnet_is_a_backbone(tmp_path):
    torch.save(released("patch"), tmp_path / "model.ckpt")
    assert PatchNet(tmp_path).backbone.origin.classes == ["a", "b"]


def test_a_stock_trainer_goes_on_from_a_released_checkpoint(tmp_path):
    content = released("scene")
    groups = [{"peak": 1e-3, "lr": 1e-3, "params": [0]}]
    content.update(optimizer_states=[{"state": {}, "param_groups": groups}], lr_schedulers=[], epoch=0, global_step=3)
    torch.save({**content, "pytorch-lightning_version": "2.6.0"}, tmp_path / "old.ckpt")
    model = SceneClassifier.load_from_checkpoint(tmp_path / "old.ckpt")
    trainer(max_epochs=1).fit(model, OwnData(), ckpt_path=tmp_path / "old.ckpt", weights_only=True)
    assert [entry["epoch"] for entry in model.history] == [0, 1]
