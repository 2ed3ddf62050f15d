"""Several branches' codes as one matrix that is never joined, copied or held on the device as a whole."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from patchnet import ranks
from patchnet.fitting.ridge import add_gram
from patchnet.ops import product

BLOCK = 1 << 24  # elements at a time


class Design:
    """`count` rows, of which `branches` hold this rank's share. The matrix is their centred codes times √gain."""

    def __init__(self, branches: Sequence[Tensor], count: int, device: torch.device, weights: Tensor | None = None):
        self.branches, self.count, self.device = list(branches), count, device
        self.rows, self.widths = ranks.share(torch.arange(count)), [branch.shape[1] for branch in branches]
        self.scale, self.mean = (
            torch.ones(sum(self.widths), 1, device=device),
            torch.zeros(sum(self.widths), device=device),
        )
        weights = torch.ones(count, device=device) if weights is None else weights
        self.mean = self.transposed_times(self.own(weights / weights.sum())[:, None])[:, 0]

    def own(self, values: Tensor) -> Tensor:
        return ranks.share(values).to(self.device)

    def set_gains(self, gains: Sequence[float]) -> None:
        for part, gain in zip(self.scale.split(self.widths), gains):
            part.fill_(math.sqrt(gain))

    def times(self, right: Tensor) -> Tensor:
        """(W, T) to this rank's rows of the product."""
        right = right * self.scale
        found = -product(self.mean[None], right).repeat(len(self.rows), 1)
        for part, rows, block in self._blocks():
            found[rows] += product(block, right[part])
        return found

    def transposed_times(self, left: Tensor) -> Tensor:
        """This rank's rows (n, T) to (W, T), summed over the ranks."""
        found = -self.mean[:, None] * left.sum(0)
        for part, rows, block in self._blocks():
            found[part] += product(block.T, left[rows])
        return ranks.total(found) * self.scale

    def gram(self, rows: Tensor, chosen: Sequence[int] | None = None) -> Tensor:
        """Among sorted `rows`, over the `chosen` branches, on every rank."""
        places = torch.isin(self.rows, rows).nonzero()[:, 0]
        gram, step = torch.zeros(len(rows), len(rows), device=self.device), max(256, BLOCK // len(rows))
        parts = list(zip(self.branches, self.mean.split(self.widths), self.scale[:, 0].split(self.widths)))
        for branch, mean, scale in parts if chosen is None else (parts[index] for index in chosen):
            for start in range(0, len(mean), step):
                part = slice(start, start + step)
                codes = ranks.in_order(self.rows[places], branch[:, part][places.to(branch.device)]).to(self.device)
                add_gram(gram, codes.sub_(mean[part]).mul_(scale[part]))
        return gram

    def _blocks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        column = 0
        for branch, width in zip(self.branches, self.widths):
            for start in range(0, len(branch), step := max(256, BLOCK // width)):
                rows = slice(start, start + step)
                yield slice(column, column + width), rows, branch[rows].to(self.device)
            column += width
