"""Ridge regression and the one-vs-all SVM over streamed rows, by preconditioned conjugate gradients."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from patchnet.fitting.pca import Reduce, sketch_scatter
from patchnet.ops import product
from patchnet.progress import log, progress

PRECONDITIONER_RANK = 384
ITERATIONS = 1000


class LinearSolver:
    """Minimises ½|W|² + ½ Σ residual² over the rows X that `rows()` streams, one problem per column of `targets`.

    The residual is XW − targets or, with `hinge` and targets of ±t, that only where the margin is not yet met: the
    squared hinge loss. Memory is a few (n, C) and (W, C) tensors. `reduce` adds a tensor over the processes that
    share the rows.
    """

    def __init__(self, rows: Callable[[], Iterable[Tensor]], targets: Tensor, width: int, hinge: bool, reduce: Reduce):
        self.rows, self.targets, self.hinge, self.reduce = rows, targets, hinge, reduce
        self.weights = targets.new_zeros(width, targets.shape[1])
        self.scores = torch.zeros_like(targets)  # always X @ weights
        self.directions, values = sketch_scatter(rows, self.weights[:, 0], PRECONDITIONER_RANK, reduce)
        rest = values[-1:].sum() if len(values) == PRECONDITIONER_RANK else 0
        self.shrinkage = ((rest + 1) / (values + 1) - 1)[:, None]

    def solve(self, used: Tensor, tolerance: float) -> None:
        """Go on from the present weights, on the rows where `used` (n) is true, until the gradient has shrunk."""
        direction, old_gradient = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        old_size = torch.ones_like(self.weights[0])
        for _ in progress(range(ITERATIONS), "head"):
            residuals, _active = self._residuals(self.scores, used)
            gradient = self.weights + self._back(residuals)
            descent = gradient + product(self.directions, self.shrinkage * product(self.directions.T, gradient))
            size = (gradient * descent).sum(0)
            if size.sum() <= tolerance**2 * self.weights.square().sum():
                return
            memory = ((size - (old_gradient * descent).sum(0)) / old_size.clamp_min(1e-30)).clamp_min(0)
            direction = memory * direction - descent  # Polak–Ribière
            old_gradient, old_size = gradient, size
            change = torch.cat([self.targets[:0], *(product(block, direction) for block in self.rows())])
            step = self._line_search(direction, change, used)
            self.weights += step * direction
            self.scores += step * change
        log.warning("The head's solver stopped after %d iterations, short of its tolerance.", ITERATIONS)

    def _residuals(self, scores: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        residuals = scores - self.targets
        active = used[:, None] & (residuals * self.targets < 0) if self.hinge else used[:, None]
        return residuals.mul_(active), active

    def _back(self, residuals: Tensor) -> Tensor:
        total, start = torch.zeros_like(self.weights), 0
        for block in self.rows():
            total += product(block.T, residuals[start : start + len(block)])
            start += len(block)
        return self.reduce(total)

    def _line_search(self, direction: Tensor, change: Tensor, used: Tensor) -> Tensor:
        """Newton's method along `direction`; the loss is quadratic there, in pieces for the hinge."""
        step = torch.zeros_like(direction[0])
        along, length = (self.weights * direction).sum(0), direction.square().sum(0)
        for _ in range(6 if self.hinge else 1):
            residuals, active = self._residuals(torch.addcmul(self.scores, change, step), used)
            slope, curvature = self.reduce(torch.stack([(residuals * change).sum(0), (change**2 * active).sum(0)]))
            step -= (along + step * length + slope) / (length + curvature).clamp_min(1e-30)
        return step
