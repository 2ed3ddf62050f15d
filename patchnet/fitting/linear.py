"""Ridge regression and the one-vs-all SVM over any number of rows, by preconditioned conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet.fitting.pca import sketch_scatter
from patchnet.ops import product
from patchnet.progress import log, progress

PRECONDITIONER_RANK = 384
ITERATIONS = 1000


class Rows(NamedTuple):
    """A matrix X by its products. Where processes share its rows, `total` adds a tensor over them."""

    times: Callable[[Tensor], Tensor]
    transposed_times: Callable[[Tensor], Tensor]
    width: int
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor


class LinearSolver:
    """Minimises ½|W|² + ½ Σ weight·residual², one problem for each column of `targets`.

    The residual is XW − targets or, with `hinge` and targets of ±t, that only where the margin is not yet met: the
    squared hinge loss. Memory is a few (n, C) and (W, C) tensors.
    """

    def __init__(self, rows: Rows, targets: Tensor, weights: Tensor, hinge: bool) -> None:
        self.rows, self.targets, self.hinge = rows, targets, hinge

        def scatter(probe: Tensor) -> Tensor:
            return rows.transposed_times(rows.times(probe) * weights[:, None])

        self.directions, values = sketch_scatter(scatter, targets.new_empty(rows.width), PRECONDITIONER_RANK)
        rest = values[-1:].sum() if len(values) == PRECONDITIONER_RANK else 0
        self.shrinkage = ((rest + 1) / (values + 1) - 1)[:, None]

    def solve(self, weights: Tensor, tolerance: float, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """W and XW, once the gradient has shrunk to `tolerance`."""
        solution = self.targets.new_zeros(self.rows.width, self.targets.shape[1]) if start is None else start.clone()
        scores = torch.zeros_like(self.targets) if start is None else self.rows.times(start)
        direction, old_gradient = torch.zeros_like(solution), torch.zeros_like(solution)
        old_size, weights = torch.ones_like(solution[0]), weights[:, None]
        for _ in progress(iter(range(ITERATIONS)), "head"):  # it stops early, so the bar gets no total
            gradient = solution + self.rows.transposed_times(self._residuals(scores, weights)[0])
            descent = gradient + product(self.directions, self.shrinkage * product(self.directions.T, gradient))
            size = (gradient * descent).sum(0)
            if size.sum() <= tolerance**2 * solution.square().sum():
                return solution, scores
            memory = ((size - (old_gradient * descent).sum(0)) / old_size.clamp_min(1e-30)).clamp_min(0)
            direction = memory * direction - descent  # Polak–Ribière
            old_gradient, old_size, change = gradient, size, self.rows.times(direction)
            # Newton's method along the direction; the loss is quadratic there, in pieces for the hinge.
            step, along, length = torch.zeros_like(size), (solution * direction).sum(0), direction.square().sum(0)
            for _ in range(6 if self.hinge else 1):
                residuals, active = self._residuals(torch.addcmul(scores, change, step), weights)
                slope, curve = self.rows.total(torch.stack([(residuals * change).sum(0), (change**2 * active).sum(0)]))
                step -= (along + step * length + slope) / (length + curve).clamp_min(1e-30)
            solution += step * direction
            scores += step * change
        log.warning("The head's solver stopped after %d iterations, short of its tolerance.", ITERATIONS)
        return solution, scores

    def _residuals(self, scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        residuals = scores - self.targets
        active = weights * (residuals * self.targets < 0) if self.hinge else weights
        return residuals.mul_(active), active
