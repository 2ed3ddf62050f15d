"""Stage 3: which parts train, what they give for a loss, and the weights of the best epoch."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError
from patchnet.features.stream import FeatureStream
from patchnet.fitting.calibration import fit_temperature
from patchnet.fitting.sampling import class_weights
from patchnet.nn.encoder import Features, Named
from patchnet.nn.model import SceneModel
from patchnet.settings import Finetune
from patchnet.tasks.epochs import best_epoch
from patchnet.tasks.metrics import Scored

PARTS = ("head", "codebook", "projection", "assignments", "backbone")
PATCH_HEAD_RATE = 1e-2


def trained_depths(model: SceneModel, settings: Finetune) -> dict[str, int]:
    """How many of each network's last blocks will train."""
    return {name: network.settings.depth for name, network in model.encoder.networks.items() if settings.backbone}


def weights_of_parts(model: SceneModel, depths: dict[str, int]) -> dict[str, list[nn.Parameter]]:
    """The weights of each part that `Finetune` has a rate for. A weight that no branch depends on is in none."""
    encoder, branches = model.encoder, list(model.encoder.branches.values())
    found: dict[str, list[nn.Parameter]] = {
        "head": list(model.head.parameters()),
        "codebook": [weight for branch in branches for weight in branch.aggregation.parameters()],
        "projection": [weight for b in branches if b.projection is not None for weight in b.projection.parameters()],
        "assignments": [],
        "backbone": [],
    }
    for name, network in encoder.networks.items():
        backbone, wanted = network.backbone, [feature for owner, feature in encoder.inputs if owner == name]
        if any(feature.logits for feature in wanted):
            found["assignments"] += backbone.classifier_weights()
        if wanted and depths.get(name):
            unread = set(backbone.weights_after(max(feature.layer for feature in wanted)))
            found["backbone"] += [w for w in backbone.weights_after(backbone.last - depths[name]) if w not in unread]
    return found


class EndToEnd(nn.Module):
    """The state of one end-to-end training. Its own weights, the patch loss's heads, are not the model's."""

    temperature: Tensor

    def __init__(self, model: SceneModel, settings: Finetune, stream: FeatureStream, balanced: bool) -> None:
        super().__init__()
        self.model: SceneModel
        object.__setattr__(self, "model", model)  # not a child: its weights belong to the SceneClassifier
        self.stream, self.balanced, self.settings = stream, balanced, settings
        self.parts = weights_of_parts(model, trained_depths(model, settings))
        self.parts = {part: weights for part, weights in self.parts.items() if weights and getattr(settings, part)}
        if not self.parts:
            raise PatchNetError(
                "No part of the model has a learning rate; raise one under `finetune`, or train no epochs."
            )
        model.requires_grad_(False)
        for weight in (weight for weights in self.parts.values() for weight in weights):
            weight.requires_grad_(True)
        for network in model.encoder.networks.values():
            network.backbone.checkpointing = settings.checkpointing
        patched = [
            name for name, b in model.encoder.branches.items() if settings.patch_loss and b.settings.region == "patches"
        ]
        widths = {name: model.encoder.branches[name].aggregation.width for name in patched}
        self.patch_heads = Named({name: nn.Linear(width, len(model.classes)) for name, width in widths.items()})
        for weight in self.patch_heads.to(model.device).parameters():
            nn.init.zeros_(weight)
        # Validation sets the head's own temperature, which must not steer the training.
        self.register_buffer("temperature", model.head.temperature.clone())
        self.validations: list[Scored] = []
        self.best: dict[str, Any] = {}
        self.logits = torch.compile(self._logits) if settings.compile else self._logits

    def groups(self, settings: Finetune) -> list[dict[str, Any]]:
        found = [
            {"name": part, "params": weights, "lr": getattr(settings, part)} for part, weights in self.parts.items()
        ]
        own = {"name": "patch-heads", "params": list(self.patch_heads.parameters()), "lr": PATCH_HEAD_RATE}
        return [*found, own] if self.patch_heads else found

    def consider(self, scored: Scored, epoch: int) -> Scored:
        """Calibrate on the validation images, the start just as any epoch, and keep the best weights."""
        factor = fit_temperature(scored.scores, scored.labels, class_weights(scored.labels, self.balanced))
        self.validations.append(scored._replace(scores=scored.scores / factor))
        if epoch and self.model.head.bias.requires_grad:  # the start has its own calibration, from more images
            self.model.head.temperature.mul_(float(factor))
        if best_epoch(self.validations, self.balanced) == len(self.validations) - 1:
            state = self.model.state_dict(keep_vars=True).items()
            moving = {key: x.detach().cpu().clone() for key, x in state if x.requires_grad or key.startswith("head.")}
            self.best = {"epoch": epoch, "state": moving}
        return self.validations[-1]

    def _logits(self, batch: Tensor | Features) -> tuple[Tensor, list[Tensor]]:
        """Of the images (B, C), and of the patches (B, N, C) under each of the patch loss's heads.

        The closed form fits its training images already. It has something to learn only from a part of each.
        """
        picks: dict[int, Tensor] = {}
        features, codes, patch_logits = self.model.encoder.compute(batch), {}, []
        for name, branch in self.model.encoder.branches.items():
            own = {source: features[source] for source in branch.sources}
            bags, count, _ = (first := own[branch.sources[0]]).shape
            if branch.settings.region != "whole" and self.settings.patches < 1:
                if count not in picks:
                    order = torch.rand(bags, count, 1, device=first.device).argsort(1)
                    picks[count] = order[:, : math.ceil(self.settings.patches * count)]
                own = {source: x.take_along_dim(picks[count], 1) for source, x in own.items()}
            inputs = branch.inputs(own)
            codes[name] = nn.functional.dropout(branch.aggregation(*inputs), self.settings.dropout)
            if name in self.patch_heads:
                patch_logits.append(self.patch_heads[name](inputs[0]))
        return self.model.head(codes) * (self.model.head.temperature / self.temperature), patch_logits
