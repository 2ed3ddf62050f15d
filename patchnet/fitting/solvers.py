"""A linear classifier on a Design, by the solver that suits its size, with every row's cross-validated outputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet import ranks
from patchnet.fitting.design import Design
from patchnet.fitting.linear import LinearSolver, Rows
from patchnet.fitting.ridge import solve_dual
from patchnet.ops import product

EXACT_ROWS = 5000  # up to here the solvers work on the Gram matrix
EXACT_WIDE_ROWS = 12_000  # and up to here ridge does, if the codes are wider than that
ITERATED_FOLDS = 4  # an iterative solver pays for each fold, so it joins them into these many
TOLERANCE = 1e-2


Linear = tuple[Tensor, Tensor]  # the weight (W, T), for the codes as they are, and the bias (T)


class Solution(NamedTuple):
    weight: Tensor
    bias: Tensor
    held_out: Tensor  # (n, T): by a fit without the row's fold; for a row of weight 0, by a fit to all others
    without: Callable[[Tensor], Linear] | None = None  # ridge's fit that leaves out a mask (n) of rows, at little cost


def ridge(design: Design, targets: Tensor, weights: Tensor, folds: Tensor) -> Solution:
    if design.count > max(EXACT_ROWS, min(EXACT_WIDE_ROWS, len(design.mean))):
        return _streamed(design, targets, weights, folds, 1.0, hinge=False)
    dual = solve_dual(design.gram(torch.arange(design.count)), targets, weights, folds)

    def primal(coefficients: Tensor, intercept: Tensor) -> Linear:
        return _unscaled(design, design.transposed_times(design.own(coefficients.float())), intercept.float())

    def without(mask: Tensor) -> Linear:
        return primal(*dual.without(mask.nonzero()[:, 0].to(design.device)))

    return Solution(*primal(dual.coefficients, dual.intercept), dual.held_out.float(), without)


def svm(design: Design, targets: Tensor, weights: Tensor, folds: Tensor, cost: float) -> Solution:
    """LIBLINEAR's problem: the squared hinge loss on uncentred codes, with the intercept as a constant feature."""
    constant, width = math.sqrt(2 * cost), len(design.mean)
    signs, design.mean = constant * (2 * targets - 1), torch.zeros_like(design.mean)
    if design.count > min(EXACT_ROWS, width):
        return _streamed(design, 2 * targets - 1, weights, folds, constant, hinge=True)
    # Few wide codes: the rows of a Cholesky factor have the same inner products, in n dimensions.
    gram = design.gram(torch.arange(design.count)).double() + constant**2
    gram.diagonal().mul_(1 + 1e-4)
    factor = torch.linalg.cholesky(gram)
    features = factor.float()
    rows = Rows(lambda right: product(features, right), lambda left: product(features.T, left), len(factor))
    solution, held_out = _by_folds(LinearSolver(rows, signs, weights, hinge=True), weights, folds, TOLERANCE / 10)
    dual = (torch.linalg.solve_triangular(factor.T, solution.double(), upper=True) / constant).float()
    found = _unscaled(design, design.transposed_times(design.own(dual)), constant**2 * dual.sum(0))
    return Solution(*found, held_out / constant)


def _streamed(
    design: Design, targets: Tensor, weights: Tensor, folds: Tensor, constant: float, hinge: bool
) -> Solution:
    """The intercept is the weight of one more feature, which is `constant`."""
    rows = Rows(
        lambda right: design.times(right[:-1]) + constant * right[-1],
        lambda left: torch.cat([design.transposed_times(left), constant * ranks.total(left.sum(0, keepdim=True))]),
        len(design.mean) + 1,
        ranks.total,
    )
    solver = LinearSolver(rows, constant * design.own(targets), design.own(weights), hinge)
    solution, held_out = _by_folds(solver, design.own(weights), design.own(folds), TOLERANCE / (10 if hinge else 1))

    def without(mask: Tensor) -> Linear:
        found, _ = solver.solve(design.own(weights) * ~design.own(mask), TOLERANCE, solution)
        return _unscaled(design, found[:-1] / constant, found[-1])

    found = _unscaled(design, solution[:-1] / constant, solution[-1])
    return Solution(*found, ranks.in_order(design.rows, held_out) / constant, None if hinge else without)


def _by_folds(solver: LinearSolver, weights: Tensor, folds: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Each fold's fit starts from nothing, so that it never sees the fold. The whole fit starts from their mean."""
    held_out, mean = torch.zeros_like(solver.targets), torch.zeros((), device=weights.device)
    for fold in range(ITERATED_FOLDS):
        held = folds % ITERATED_FOLDS == fold
        solution, scores = solver.solve(weights * ~held, 3 * tolerance)
        held_out, mean = torch.where(held[:, None], scores, held_out), mean + solution / ITERATED_FOLDS
    solution, scores = solver.solve(weights, tolerance, mean)
    return solution, torch.where(weights[:, None] > 0, held_out, scores)


def _unscaled(design: Design, solution: Tensor, intercept: Tensor) -> Linear:
    weight = design.scale * solution
    return weight, intercept - product(design.mean[None], weight)[0]
