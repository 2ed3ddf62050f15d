"""The points that a fit reads: one tensor, or batches that can be read again and again."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.ops import widest, working

Points = Tensor | Iterable[Tensor]
BLOCK = 1 << 22  # elements


class Spread(NamedTuple):
    size: int
    mean: Tensor  # (D)
    variance: Tensor  # (D)

    def floor(self, share: float) -> Tensor:
        """The least variance of each column: `share` of its own, and above zero even for a constant one."""
        typical = self.variance.mean()
        return share * self.variance + 1e-6 * torch.where(typical > 0, typical, 1)


def blocks(points: Points) -> Iterator[Tensor]:
    """`points`, each (..., D), as blocks (n, D) of bounded size in the working type."""
    if isinstance(points, Iterator):
        raise PatchNetError("A fit reads its points several times: pass a tensor, a list or a DataLoader of tensors.")
    for batch in [points] if isinstance(points, Tensor) else points:
        for block in batch.detach().reshape(-1, batch.shape[-1]).split(max(1, BLOCK // batch.shape[-1])):
            if len(block):
                yield block.to(working(block))


def spread(points: Points) -> Spread:
    """The count, mean and variance of `points`, which must be finite."""
    size, origin, sums = 0, None, torch.zeros(())
    for block in blocks(points):
        if origin is None:
            origin = block[0]
        shifted = block - origin
        sums = sums + torch.stack([shifted.sum(0), shifted.square().sum(0)]).to(widest(block.device))
        size += len(block)
    if origin is None:
        raise PatchNetError("There are no descriptors to fit; check the input and its mask.")
    if not sums.isfinite().all():
        raise PatchNetError("The descriptors hold NaN or infinity; mask those patches, or check the network's weights.")
    mean, square = sums / size
    return Spread(size, origin + mean.to(origin.dtype), (square - mean.square()).clamp_min(0).to(origin.dtype))


def draw(points: Points, size: int, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` of the `size` points, drawn without repeats, the same however the points are batched."""
    chosen = torch.randperm(size, generator=generator)[:most].sort().values
    parts, start = [], 0
    for block in blocks(points):
        rows = chosen[(chosen >= start) & (chosen < start + len(block))] - start
        parts.append(block[rows.to(block.device)])
        start += len(block)
    return torch.cat(parts)
