"""A branch: descriptors, a projection and an aggregation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.aggregation import Aggregation
from patchnet.nn.patchnet import Descriptors, PatchNet
from patchnet.nn.projection import Projection
from patchnet.ops import working
from patchnet.settings import ENCODINGS, Branch

MOST_CODE_WIDTH = 4_000_000

# The semantic FV paper's embeddings of a patch's logits, and its control on features.
OF_FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "features": lambda features: features,
    "log-features": lambda features: (features.clamp_min(0) + 1e-6).log(),
}
OF_LOGITS: dict[str, Callable[[Tensor], Tensor]] = {
    "probabilities": lambda logits: logits.softmax(-1),  # π
    "log-probabilities": lambda logits: logits.log_softmax(-1),  # ν1
    "logits": lambda logits: logits,  # ν2
    "log-ratios": lambda logits: logits - logits[..., -1:],  # ν3
    "root-probabilities": lambda logits: (0.5 * logits.log_softmax(-1)).exp(),  # ν4
}


class BranchEncoder(nn.Module):
    """Turns its `sources` into a code (B, code width): descriptors, and the logits that assign them if it takes any."""

    def __init__(self, settings: Branch, networks: Mapping[str, PatchNet], grid: PatchGrid) -> None:
        super().__init__()
        self.asked = settings
        self.settings = settings = resolved(settings, networks, grid)
        assert settings.network is not None
        sizes, network, of_logits = settings.sizes or (), networks[settings.network], settings.descriptor in OF_LOGITS
        layer = network.layer_at(1 if of_logits else settings.layer)
        self.sources = [(settings.network, Descriptors(settings.region, sizes, layer, of_logits))]
        if (assigner := settings.assignments) is not None:
            self.sources.append((assigner, Descriptors("patches", sizes, networks[assigner].backbone.last, True)))
        widths = [networks[name].width(wanted) for name, wanted in self.sources]
        if lacking := [name for (name, _), width in zip(self.sources, widths) if not width]:
            raise PatchNetError(f"Network {lacking[0]!r} has no classifier, so it gives no logits; name another.")
        self._widths, self._full = widths, settings
        self.build(settings)

    def build(self, settings: Branch) -> None:
        """Make the projection and the aggregation anew, unfitted, at these sizes."""
        self.settings, widths = settings, self._widths
        width = min(widths[0], settings.width or widths[0])
        codewords = min([settings.codewords, *widths[1:]])
        if width * codewords * settings.order > MOST_CODE_WIDTH:
            raise PatchNetError(f"A code may be {MOST_CODE_WIDTH} wide; lower the branch's codewords or width.")
        old = getattr(self, "aggregation", None)
        with torch.random.fork_rng(devices=[]):
            self.projection = Projection(widths[0], width, settings.whiten) if settings.width else None
            self.aggregation: Aggregation = layer_of(settings).of_branch(settings, width, codewords)
        if old is not None:
            self.aggregation.backend = old.backend
            self.to(next(old.parameters()).device)

    @property
    def change(self) -> str:
        """Where it departs from what was asked for, and why."""
        if self.settings.encoding != self.asked.encoding:
            return "a Fisher vector stands in, as no network has words or classes to name the patches"
        if self.settings != self._full:
            now, full = (
                f"{one.codewords} Gaussians in {one.width or self._widths[0]} dimensions"
                for one in (self.settings, self._full)
            )
            return f"there are too few images for {full}, so it has {now}, drawn toward the overall mean"
        return ""

    @property
    def needs_fit(self) -> bool:
        return any(True for _ in self.parameters())

    def descriptors(self, features: Mapping[Any, Tensor]) -> Tensor:
        """Before the projection."""
        found = features[self.sources[0]]
        return (OF_FEATURES | OF_LOGITS)[self.settings.descriptor](found.to(working(found)))

    def inputs(self, features: Mapping[Any, Tensor]) -> list[Tensor]:
        """What the aggregation takes."""
        descriptors = self.descriptors(features)
        descriptors = descriptors if self.projection is None else self.projection(descriptors)
        return [descriptors, *(self.aggregation.from_logits(features[name]) for name in self.sources[1:])]

    def forward(self, features: Mapping[Any, Tensor]) -> Tensor:
        return self.aggregation(*self.inputs(features))

    @torch.no_grad()
    def fit(self, features: Mapping[Any, Tensor], labels: Tensor, seed: int) -> None:
        """Fit the projection and the codebook to a sample of each image's patches."""
        sized = self.aggregation.borne_by(self._full, len(labels)) if self._full.adapt else self._full
        if sized != self.settings:
            self.build(sized)
        if self.projection is not None:
            self.projection.fit(self.descriptors(features))
        self.aggregation.fit_in_branch(self.settings, self.inputs(features), labels, seed)


def layer_of(settings: Branch) -> type[Aggregation]:
    return resolve_name(f"patchnet.nn.{ENCODINGS[settings.encoding]}")


def resolved(settings: Branch, networks: Mapping[str, PatchNet], grid: PatchGrid) -> Branch:
    """`settings` with its defaults spelled out and what it ignores cleared, so that equal branches compare equal."""
    if settings.encoding == "presence" and not (settings.assignments or classifiers(networks)):
        settings = replace(settings, encoding="fisher", codewords=min(settings.codewords, 32))
    network, layer, assignments = settings.network or next(iter(networks)), layer_of(settings), None
    if layer.takes_logits:
        if settings.region != "patches":
            raise PatchNetError(f"The encoding {settings.encoding} needs region: patches.")
        if (assignments := settings.assignments or next(iter(classifiers(networks)), None)) is None:
            raise PatchNetError("No network has a classifier; add one, such as resnet18, or use encoding: fisher.")
    for name in (network, assignments):
        if name is not None and name not in networks:
            raise PatchNetError(f"A branch names the network {name!r}, but the networks are {', '.join(networks)}.")
    sizes = (settings.sizes or grid.sizes) if settings.region == "patches" else None
    if not set(sizes or ()) <= set(grid.sizes):
        raise PatchNetError(f"A branch's sizes {sizes} must be among the grid's, {grid.sizes}.")
    if settings.region == "cells" and settings.descriptor in OF_LOGITS:
        raise PatchNetError("The cells of a feature map have no logits; use descriptor: features.")
    return replace(layer.adjusted(settings), network=network, assignments=assignments, sizes=sizes)


def classifiers(networks: Mapping[str, PatchNet]) -> list[str]:
    """The names of the networks that give logits."""
    return [name for name, network in networks.items() if network.backbone.classes]


def roles(networks: Mapping[str, PatchNet]) -> dict[str, str]:
    """Each network's name by itself, and by the roles that the catalogue of baselines speaks of."""
    readers = [name for name, network in networks.items() if network.backbone.origin.text]
    firsts = {"main": list(networks), "object": classifiers(networks), "words": readers}
    return {role: names[0] for role, names in firsts.items() if names} | {name: name for name in networks}
