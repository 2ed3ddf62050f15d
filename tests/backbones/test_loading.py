import json

import huggingface_hub
import pytest
import timm
import torch

from patchnet import PatchNet, PatchNetError
from patchnet.nn.model import load_model
from tests.tiny import classifier


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "net._orig_mod."])
def test_local_weights_bring_their_own_classes(tmp_path, prefix):
    source = timm.create_model("test_resnet", num_classes=365)
    state = {f"{prefix}{key}": value for key, value in source.state_dict().items()}
    torch.save(
        {
            "state_dict": state | ({"loss.weight": torch.ones(365)} if prefix[:5] in ("model", "net._") else {}),
            "epoch": 3,
        },
        tmp_path / "a.ckpt",
    )
    backbone = PatchNet("test_resnet", weights=tmp_path / "a.ckpt").backbone
    assert backbone.classes == 365 and torch.equal(backbone.model.fc.weight, source.fc.weight)


def test_a_misfit_names_its_keys(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    state["extra.weight"], state["bn1.bias"] = state.pop("bn1.weight"), torch.ones(3)
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(PatchNetError, match=r"missing bn1.weight; unexpected extra.weight; other shapes in bn1.bias"):
        PatchNet("test_resnet", weights=tmp_path / "a.pt")


@pytest.mark.parametrize("source", ["local-dir", "hf-hub"])
def test_a_published_model_keeps_its_arguments_and_names_and_needs_its_folder_no_more(tmp_path, monkeypatch, source):
    published = timm.create_model("test_vit", num_classes=2, depth=3)
    config = {"architecture": "test_vit", "num_classes": 2, "label_names": ["sofa", "bed"], "model_args": {"depth": 3}}
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "pretrained_cfg": {**published.pretrained_cfg, "num_classes": 2}})
    )
    torch.save(published.state_dict(), tmp_path / "pytorch_model.bin")

    def download(*words, filename=None, **_):
        if not (tmp_path / (filename or words[1])).exists():
            raise huggingface_hub.errors.EntryNotFoundError("absent")
        return str(tmp_path / (filename or words[1]))

    for home in ("huggingface_hub", "timm.models._hub"):
        monkeypatch.setattr(f"{home}.hf_hub_download", download)
    name = f"local-dir:{tmp_path}" if source == "local-dir" else "hf-hub:someone/rooms"
    model = classifier(networks={"main": {"backbone": name, "pretrained": True}})
    model.model.set_classes(["a", "b"])
    model.save(tmp_path / "model.ckpt")
    (tmp_path / "config.json").unlink()
    backbone = load_model(tmp_path).encoder.networks["main"].backbone
    assert backbone.origin.classes == ["sofa", "bed"] and torch.equal(backbone.model.head.weight, published.head.weight)


def test_an_unknown_or_unreachable_backbone_is_named(monkeypatch):
    with pytest.raises(PatchNetError, match="Did you mean resnet18"):
        PatchNet("resnet18x")

    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", unreachable)
    with pytest.raises(PatchNetError, match="Cannot get the weights"):
        PatchNet("resnet18.tv_in1k")
