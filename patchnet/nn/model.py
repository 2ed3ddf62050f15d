"""The whole scene model, and the plain data that rebuilds it."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from patchnet import checkpoint
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.encoder import Encoder, Frozen
from patchnet.nn.head import LinearHead
from patchnet.nn.patchnet import PatchNet
from patchnet.nn.zoo import describe, rebuild_backbone
from patchnet.settings import Branch, build, plain

PREFIX = "model."  # of this module's weights in a checkpoint
Modules = nn.Module | Mapping[str, nn.Module] | None


class SceneModel(nn.Module):
    """RGB images in [0, 1], (B, 3, H, W), to class scores (B, C). It has no classes until it is fitted."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.classes: list[str] = []
        self.head = LinearHead(encoder.widths, 1)
        self.seen = torch.zeros(0, dtype=torch.long)  # digests of the files that it was fitted and tuned on

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    def train(self, mode: bool = True) -> "SceneModel":
        """Stay in eval mode: BatchNorm's statistics never move, and training starts exactly at the fitted function."""
        return super().train(False)

    def forward(self, batch: Tensor | Frozen) -> Tensor:
        self.require_fitted()
        return self.head(self.encoder(batch))

    def require_fitted(self) -> None:
        if not self.classes:
            raise PatchNetError("This model is not fitted yet; call patchnet.fit or Trainer.fit, or load a checkpoint.")

    def set_classes(self, classes: list[str]) -> None:
        self.classes = list(classes)
        self.head = LinearHead(self.encoder.widths, len(classes)).to(self.device)

    def reassemble(self) -> None:
        """Build the branches anew, unfitted, after a network has changed its classes."""
        branches = {name: branch.settings for name, branch in self.encoder.branches.items()}
        self.encoder = Encoder(self.encoder.networks.by_name, branches, self.encoder.grid)
        self.classes = []
        self.eval()

    def description(self) -> dict[str, Any]:
        networks = self.encoder.networks
        return {
            "classes": self.classes,
            "seen": self.seen,
            "grid": plain(self.encoder.grid),
            "networks": {name: plain(network.settings) for name, network in networks.items()},
            "origins": {name: describe(network.backbone) for name, network in networks.items()},
            "branches": {name: plain(branch.settings) for name, branch in self.encoder.branches.items()},
        }

    def restore(self, content: dict[str, Any]) -> None:
        """Take the classes and weights of a checkpoint of the same architecture."""
        if self.classes != content["patchnet"]["classes"]:
            self.set_classes(content["patchnet"]["classes"])
        self.seen = content["patchnet"]["seen"]
        state = {
            key.removeprefix(PREFIX): value for key, value in content["state_dict"].items() if key.startswith(PREFIX)
        }
        checkpoint.restore(self, state)


def rebuild_networks(described: dict[str, Any], modules: Modules) -> dict[str, PatchNet]:
    networks = {}
    for name, settings in described["networks"].items():
        own = modules.get(name) if isinstance(modules, Mapping) else modules
        backbone = rebuild_backbone(described["origins"][name], own.backbone if isinstance(own, PatchNet) else own)
        networks[name] = PatchNet(**{**settings, "backbone": backbone})
    return networks


def load_model(path: str | os.PathLike[str], modules: Modules = None) -> SceneModel:
    """The model in a run folder or checkpoint, on the CPU, without importing Lightning."""
    content = checkpoint.load(path, "scene")
    described = content["patchnet"]
    branches = {name: build(Branch, branch) for name, branch in described["branches"].items()}
    model = SceneModel(Encoder(rebuild_networks(described, modules), branches, PatchGrid(**described["grid"])))
    model.restore(content)
    return model.eval().requires_grad_(False)
