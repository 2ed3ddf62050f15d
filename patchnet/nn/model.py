"""The whole scene model, and the plain data that rebuilds it."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchnet import checkpoint
from patchnet.backbones import rebuild_backbone
from patchnet.cache import digest
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.images.twins import Seen
from patchnet.nn.encoder import CLASS_NAMES, Encoder, Features
from patchnet.nn.head import LinearHead
from patchnet.nn.patchnet import PatchNet
from patchnet.settings import Branch, plain

PREFIX = "model."  # of this module's weights in a checkpoint
Modules = nn.Module | Mapping[str, nn.Module] | None


class SceneModel(nn.Module):
    """RGB images in [0, 1], (B, 3, H, W), to class scores (B, C). It has no classes until it is fitted."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.classes: list[str] = []
        self.head = LinearHead(encoder.widths, 1)
        self.calibrated = True
        self.seen = Seen()  # the images that it, or one of its networks, was fitted or tuned on

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    def train(self, mode: bool = True) -> "SceneModel":
        """Stay in eval mode: BatchNorm's statistics never move, and training starts exactly at the fitted function."""
        return super().train(False)

    def forward(self, batch: Tensor | Features) -> Tensor:
        self.require_fitted()
        return self.head(self.encoder(batch))

    def probabilities(self, batch: Tensor | Features) -> Tensor:
        """(B, C). They add up to less than one for a picture that is unlike every class."""
        self.require_fitted()
        return self.head.probabilities(self.encoder(batch))

    def fingerprint(self) -> str:
        """A digest of all that decides the codes. Those of models with different ones cannot be compared."""
        return digest(self.settings()["grid"], *self.encoder.state_dict().values(), self.head.gains)[:16]

    def require_fitted(self) -> None:
        if not self.classes:
            raise PatchNetError("This model is not fitted yet; call patchnet.fit or Trainer.fit, or load a checkpoint.")

    def set_classes(self, classes: list[str]) -> None:
        self.classes = list(classes)
        self.head = LinearHead(self.encoder.widths, len(classes)).to(self.device)

    @torch.no_grad()
    def know_by_names(self, classes: list[str], vectors: Tensor) -> None:
        """Keep only the branch of the class names, whose logits become the scores as they are."""
        self.encoder = self.encoder.with_branches({CLASS_NAMES: self.encoder.branches[CLASS_NAMES]})
        self.set_classes(classes)
        self.head.weight.copy_(vectors.T)
        self.head.knee.fill_(1e3)  # so far out that the link is a straight line
        self.head.temperature.fill_(1e-3)
        self.calibrated = False

    def reassemble(self) -> None:
        """Build the branches anew, unfitted, after a network has changed its classes."""
        self.encoder = self.encoder.with_branches({name: b.asked for name, b in self.encoder.branches.items()})
        self.classes = []

    def settings(self) -> dict[str, Any]:
        return {
            "grid": plain(self.encoder.grid),
            "networks": {name: plain(network.settings) for name, network in self.encoder.networks.items()},
            "branches": {name: plain(branch.settings) for name, branch in self.encoder.branches.items()},
        }

    def description(self) -> dict[str, Any]:
        backbones = {name: network.backbone for name, network in self.encoder.networks.items()}
        return {
            **self.settings(),
            "classes": self.classes,
            "calibrated": self.calibrated,
            "image_size": self.encoder.image_size,
            "origins": {name: asdict(backbone.origin) for name, backbone in backbones.items()},
            "seen": self.seen._asdict(),
            "trained_on": {name: backbone.seen._asdict() for name, backbone in backbones.items()},
        }

    def restore(self, content: dict[str, Any]) -> None:
        """Take the classes and weights of a checkpoint of the same architecture."""
        described, state = content["patchnet"], content["state_dict"].items()
        for branch, saved in zip(self.encoder.branches.values(), described["branches"].values()):
            if (
                sized := replace(branch.settings, codewords=saved["codewords"], width=saved["width"])
            ) != branch.settings:
                branch.build(sized)  # its fit had few images
        if self.classes != described["classes"] or self.head.widths != self.encoder.widths:
            self.set_classes(described["classes"])
        self.seen, self.calibrated = Seen(**described["seen"]), described["calibrated"]
        for name, seen in described["trained_on"].items():
            self.encoder.networks[name].backbone.seen = Seen(**seen)
        lacking = {key: self.state_dict()[key] for key in described.get("lacks", ())}
        checkpoint.restore(self, lacking | {key.removeprefix(PREFIX): x for key, x in state if key.startswith(PREFIX)})


def rebuild_encoder(described: dict[str, Any], modules: Modules) -> Encoder:
    networks = {}
    for name, settings in described["networks"].items():
        own = modules.get(name) if isinstance(modules, Mapping) else modules
        backbone = rebuild_backbone(described["origins"][name], own.backbone if isinstance(own, PatchNet) else own)
        networks[name] = PatchNet(**{**settings, "backbone": backbone})
    branches = {name: Branch(**branch) for name, branch in described["branches"].items()}
    return Encoder(networks, branches, PatchGrid(**described["grid"]), described["image_size"])


def load_model(path: str | os.PathLike[str], modules: Modules = None) -> SceneModel:
    """The model in a run folder or checkpoint, on the CPU, without importing Lightning."""
    content = checkpoint.load(path, "scene")
    model = SceneModel(rebuild_encoder(content["patchnet"], modules))
    model.restore(content)
    return model.eval().requires_grad_(False)
