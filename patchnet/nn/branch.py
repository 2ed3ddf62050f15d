"""A branch: descriptors, a projection and an aggregation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.aggregation import Aggregation
from patchnet.nn.average import AveragePooling
from patchnet.nn.dirichlet import DirichletFisherVector
from patchnet.nn.fisher import FisherVector
from patchnet.nn.patchnet import PatchNet, Source
from patchnet.nn.projection import Projection
from patchnet.nn.vlad import VLAD
from patchnet.nn.vsad import VSAD
from patchnet.ops import working
from patchnet.settings import Branch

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


class Tap(NamedTuple):
    """A source of one named network."""

    network: str
    source: Source


class BranchEncoder(nn.Module):
    """Turns what its `taps` read, descriptors and for VSAD also logits, into a code (B, code width)."""

    def __init__(self, settings: Branch, networks: Mapping[str, PatchNet], grid: PatchGrid) -> None:
        super().__init__()
        self.settings = settings = resolved(settings, networks, grid)
        assert settings.network is not None
        sizes = settings.sizes or ()
        network = networks[settings.network]
        of_logits = settings.descriptor in OF_LOGITS
        block = network.last if of_logits else network.block_at(settings.layer)
        self.taps = [Tap(settings.network, Source(settings.region, sizes, block, of_logits))]
        if settings.assignments is not None:
            self.taps.append(
                Tap(settings.assignments, Source("patches", sizes, networks[settings.assignments].last, True))
            )
        widths = [networks[tap.network].width(tap.source) for tap in self.taps]
        for tap, width in zip(self.taps, widths):
            if not width:
                raise PatchNetError(f"Network {tap.network!r} has no classifier, so it gives no logits; name another.")
        width = min(widths[0], settings.width or widths[0])
        codewords = min(settings.codewords, widths[1]) if settings.encoding == "vsad" else settings.codewords
        if width * codewords * settings.order > MOST_CODE_WIDTH:
            raise PatchNetError(f"A code may be {MOST_CODE_WIDTH} wide; lower the branch's codewords or width.")
        self.projection = Projection(widths[0], width, settings.whiten) if settings.width else None
        self.aggregation = _aggregation(settings, width, codewords)

    @property
    def needs_fit(self) -> bool:
        return self.projection is not None or not isinstance(self.aggregation, AveragePooling)

    def descriptors(self, read: Tensor) -> Tensor:
        """Before the projection."""
        return (OF_FEATURES | OF_LOGITS)[self.settings.descriptor](read.to(working(read)))

    def inputs(self, read: Tensor, logits: Tensor | None = None) -> tuple[Tensor, ...]:
        """What the aggregation takes."""
        descriptors = self.descriptors(read)
        descriptors = descriptors if self.projection is None else self.projection(descriptors)
        return (descriptors,) if logits is None else (descriptors, logits.softmax(-1, dtype=working(logits)))

    def forward(self, read: Tensor, logits: Tensor | None = None) -> Tensor:
        return self.aggregation(*self.inputs(read, logits))

    @torch.no_grad()
    def fit(self, labels: Tensor, seed: int, read: Tensor, logits: Tensor | None = None) -> None:
        """Fit the projection and the codebook to a sample of each image's patches."""
        if self.projection is not None:
            self.projection.fit(self.descriptors(read))
        descriptors, *probabilities = self.inputs(read, logits)
        if isinstance(self.aggregation, VSAD):
            self.aggregation.fit(descriptors, probabilities[0], labels, selection=self.settings.selection, seed=seed)
        else:
            self.aggregation.fit(descriptors, seed=seed)


def resolved(settings: Branch, networks: Mapping[str, PatchNet], grid: PatchGrid) -> Branch:
    """`settings` with its defaults spelled out and what it ignores cleared, so that equal branches compare equal."""
    network = settings.network or next(iter(networks))
    assignments = (settings.assignments or classifying(networks)) if settings.encoding == "vsad" else None
    for name in (network, assignments):
        if name is not None and name not in networks:
            raise PatchNetError(f"A branch names the network {name!r}, but the networks are {', '.join(networks)}.")
    sizes = (settings.sizes or grid.sizes) if settings.region == "patches" else None
    if not set(sizes or ()) <= set(grid.sizes):
        raise PatchNetError(f"A branch's sizes {sizes} must be among the grid's, {grid.sizes}.")
    if settings.region == "cells" and settings.descriptor in OF_LOGITS:
        raise PatchNetError("The cells of a feature map have no logits; use descriptor: features.")
    if settings.encoding == "dirichlet":
        settings = replace(settings, descriptor="log-probabilities", width=None)
    if settings.region == "whole" and settings.encoding == "average":
        settings = replace(settings, width=None)
    return replace(settings, network=network, assignments=assignments, sizes=sizes)


def classifying(networks: Mapping[str, PatchNet]) -> str:
    """The name of the first network that gives logits."""
    for name, network in networks.items():
        if network.backbone.classes:
            return name
    raise PatchNetError("No network has a classifier; add one, such as resnet18.tv_in1k, or use encoding: fisher.")


def _aggregation(settings: Branch, width: int, codewords: int) -> Aggregation:
    root, per_codeword = settings.root, settings.per_codeword
    match settings.encoding:
        case "vsad" | "fisher":
            layer = VSAD if settings.encoding == "vsad" else FisherVector
            return layer(width, codewords, order=settings.order, root=root, per_codeword=per_codeword)
        case "vlad" | "soft-vlad":
            return VLAD(width, codewords, soft=settings.encoding == "soft-vlad", root=root, per_codeword=per_codeword)
        case "dirichlet":
            return DirichletFisherVector(width, codewords, root=root, per_codeword=per_codeword)
        case "average":
            return AveragePooling(width, root=root, per_codeword=per_codeword)
