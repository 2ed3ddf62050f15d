"""Ridge regression on one-hot labels in the dual, with a free intercept and exact leave-one-out scores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchnet.fitting.calibration import fit_temperature, knee_of, link, smoothed_loss
from patchnet.ops import product

# Gains are relative to the ridge strength, for a branch of unit mean squared length.
USUAL_GAIN = 3.0
MOST_GAIN = 300.0  # keeps K + I well enough conditioned for float32
REACH = 6.0  # the search moves a log gain by less than this
PRIOR = 1.0  # the prior precision of a log gain, so that few images cannot pull it far
HELD_PRIOR = 8.0  # that of the branches' differences on a validation split, whose few images would overfit them
EVALUATIONS = 12


class Dual(NamedTuple):
    """The solution for a Gram matrix K: scores are K·coefficients + intercept."""

    inverse: Tensor  # (n, n): of K + I, with the intercept's direction projected out
    coefficients: Tensor  # (n, C)
    intercept: Tensor  # (C)
    shares: Tensor  # (n): of each row's target in the intercept

    def left_out(self, targets: Tensor) -> Tensor:
        """Each row's scores under the fit to all other rows."""
        return targets - self.coefficients / self.inverse.diagonal()[:, None]


def gram_matrix(rows: Tensor, block: int = 512) -> Tensor:
    """rows·rowsᵀ, from one triangle."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), block):
        strip = product(rows[start : start + block], rows[start:].T)
        gram[start : start + block, start:], gram[start:, start : start + block] = strip, strip.T
    return gram


def solve_dual(gram: Tensor, targets: Tensor) -> Dual:
    """The fit of strength 1; scale `gram` for any other."""
    system = gram.clone()
    system.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    sums = inverse.sum(1)
    shares = sums / sums.sum()
    inverse.addr_(sums, shares, alpha=-1)
    return Dual(inverse, inverse @ targets, shares @ targets, shares)


class _LeftOut(torch.autograd.Function):
    """`Dual.left_out` with its gradient in one n³ product, where autograd would take several."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor, targets: Tensor) -> Tensor:
        dual = solve_dual(gram, targets)
        ctx.save_for_backward(dual.inverse, dual.coefficients)
        return dual.left_out(targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        inverse, coefficients = ctx.saved_tensors
        scaled = grad / inverse.diagonal()[:, None]
        of_diagonal = (scaled * coefficients).sum(1) / inverse.diagonal()
        return inverse @ scaled @ coefficients.T - (inverse * of_diagonal) @ inverse, None


def unseen_scores(gram: Tensor, targets: Tensor, held: int) -> Tensor:
    """Differentiable scores of the last `held` rows under a fit to the others or, if `held` is 0, leave-one-out."""
    if not held:
        return _LeftOut.apply(gram, targets)
    fitted = len(gram) - held
    system = gram[:fitted, :fitted] + torch.eye(fitted, dtype=gram.dtype, device=gram.device)
    solved = torch.linalg.solve(system, torch.cat([targets[:fitted], torch.ones_like(targets[:fitted, :1])], dim=1))
    intercept = solved[:, :-1].sum(0) / solved[:, -1].sum()
    return gram[fitted:, :fitted] @ (solved[:, :-1] - solved[:, -1:] * intercept) + intercept


def choose_gains(grams: list[Tensor], targets: Tensor, held: int = 0, start: list[float] | None = None) -> list[float]:
    """The factor on each branch's centred Gram matrix that minimises the calibrated loss of `unseen_scores`.

    With the strength fixed at 1, these gains are the branch weights and the ridge strength at once. The search leans
    towards `start`, or else towards branches of equal length.
    """
    labels = targets[-held:].argmax(1)
    scales = targets.new_tensor([1 / max(float(gram.diagonal().mean()), 1e-8) for gram in grams])
    usual = torch.full_like(scales, USUAL_GAIN / len(grams)) if start is None else targets.new_tensor(start) / scales
    free = torch.zeros_like(scales, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [free], max_eval=EVALUATIONS, tolerance_grad=0.1, tolerance_change=0.01, line_search_fn="strong_wolfe"
    )

    def gains() -> Tensor:
        return (usual * (REACH * (free / REACH).tanh()).exp()).clamp_max(MOST_GAIN) * scales

    def loss() -> Tensor:
        trial = gains()
        joined = torch.zeros_like(grams[0], dtype=targets.dtype)
        for gram, gain in zip(grams, trial.tolist()):
            joined.add_(gram, alpha=gain)
        scores = unseen_scores(joined.requires_grad_(), targets, held)
        scores = link(scores, knee_of(scores))
        # At its optimum the temperature has no slope, so it can be held fixed in the gradient.
        value = len(labels) * smoothed_loss(scores / fit_temperature(scores, labels), labels)
        slope = torch.autograd.grad(value, joined)[0].to(grams[0].dtype)
        slopes = torch.stack([(slope * gram).sum() for gram in grams]).to(scales)
        differences = (HELD_PRIOR - PRIOR) * (free - free.mean()).square().sum() if held else 0
        prior = 0.5 * (PRIOR * free.square().sum() + differences)
        free.grad = torch.autograd.grad((slopes * trial).sum() + prior, free)[0]
        return (value + prior).detach()

    optimiser.step(loss)
    return gains().tolist()
