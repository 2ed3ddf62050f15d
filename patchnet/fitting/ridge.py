"""Weighted ridge regression in the dual, with a free intercept and exact cross-validation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchnet.ops import product

UNFITTED = 1e-7  # the weight of a row that is only scored


class Dual(NamedTuple):
    """The solution for a Gram matrix K: outputs are K·coefficients + intercept."""

    coefficients: Tensor  # (n, T)
    intercept: Tensor  # (T)
    held_out: Tensor  # (n, T): each row's outputs under the fit without its fold
    inverse: Tensor  # (n, n) and
    shares: Tensor  # (n), whose products with the targets are the coefficients and the intercept

    def without(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and the intercept of the fit that leaves these rows out."""
        residuals = torch.linalg.solve(self.inverse[rows[:, None], rows], self.coefficients[rows])
        return self.coefficients - self.inverse[:, rows] @ residuals, self.intercept - self.shares[rows] @ residuals


def add_gram(gram: Tensor, rows: Tensor, block: int = 512) -> None:
    """Adds rows·rowsᵀ, computing one triangle."""
    for start in range(0, len(rows), block):
        stop = start + block
        strip = product(rows[start:stop], rows[start:].T)
        gram[start:stop, start:] += strip
        gram[stop:, start:stop] += strip[:, block:].T


def solve_dual(gram: Tensor, targets: Tensor, weights: Tensor, folds: Tensor) -> Dual:
    """The fit of strength 1, in float64; scale `gram` for any other. `held_out` is differentiable in `gram`."""
    inverse, shares = _Inverse.apply(gram, weights.clamp_min(UNFITTED))
    targets = targets.double()
    coefficients, members = inverse @ targets, [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
    if len(members) == 1:  # nothing is left to fit to
        return Dual(coefficients, shares @ targets, torch.zeros_like(targets), inverse, shares)
    # Leaving a fold out is the same as moving its targets by these residuals.
    blocks = [inverse[rows[:, None], rows] for rows in members]
    residuals = torch.cat([torch.linalg.solve(block, coefficients[rows]) for block, rows in zip(blocks, members)])
    return Dual(coefficients, shares @ targets, targets - residuals[torch.cat(members).argsort()], inverse, shares)


class _Inverse(torch.autograd.Function):
    """(K + W⁻¹)⁻¹ with the intercept's direction projected out, and each row's share in the intercept."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        inverse = gram.to(torch.float64, copy=True).T  # column by column, so that LAPACK works in place
        inverse.diagonal().add_(weights.reciprocal())
        torch.cholesky_inverse(torch.linalg.cholesky(inverse, out=inverse), out=inverse)
        sums = inverse.sum(1)
        ctx.save_for_backward(inverse.addr_(sums, shares := sums / sums.sum(), alpha=-1))
        ctx.mark_non_differentiable(shares)
        return inverse, shares

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        inverse = ctx.saved_tensors[0].float()
        return -product(product(inverse, grad.float()), inverse), None
