"""The head in closed form: branch weights, strength, solution, class offsets and temperature."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet import ranks
from patchnet.errors import NOT_FINITE, PatchNetError
from patchnet.fitting import solvers
from patchnet.fitting.calibration import link
from patchnet.fitting.design import Design
from patchnet.fitting.pca import sketch_scatter
from patchnet.fitting.ridge import solve_dual
from patchnet.fitting.sampling import FOLDS, assign_folds, class_weights, evenly
from patchnet.fitting.tuning import Judge, gains_of, minimise, size_offsets
from patchnet.ops import product
from patchnet.settings import Head

SEARCH_ROWS = 2000  # images that the branch weights and the strength are chosen on
FEW_ROWS = 400  # tuning on a validation split this small would flatter its scores


class Examples(NamedTuple):
    """One line for each row of the codes, on the CPU. `fitted` and `tuned` are masks."""

    labels: Tensor
    groups: Tensor
    fitted: Tensor
    tuned: Tensor
    classes: int

    def subset(self, rows: Tensor) -> "Examples":
        return Examples(self.labels[rows], self.groups[rows], self.fitted[rows], self.tuned[rows], self.classes)


class FittedHead(NamedTuple):
    weight: Tensor  # (W, C)
    bias: Tensor
    gains: Tensor
    knee: Tensor
    temperature: Tensor
    scores: Tensor  # (n, C) on the CPU: calibrated, and by a head that was not fitted to the row
    fair: Tensor  # (n): false where that head knew no image of the row's class


class _Problem:
    """Examples with their targets, weights and folds on the device."""

    def __init__(self, examples: Examples, settings: Head, device: torch.device) -> None:
        labels, fitted = examples.labels, examples.fitted
        self.examples, self.balanced, self.device = examples, settings.prior == "balanced", device
        weights, folds = torch.zeros(len(labels)), torch.full_like(labels, FOLDS)
        weights[fitted] = class_weights(labels[fitted], self.balanced)
        folds[fitted] = assign_folds(labels[fitted], examples.groups[fitted])
        counts, places = labels[fitted].bincount(minlength=examples.classes), labels * (FOLDS + 1) + folds
        self.fair = counts[labels] > places[fitted].bincount(minlength=int(places.max()) + 1)[places]
        targets = torch.zeros(len(labels), examples.classes).scatter_(1, labels[:, None], 1)
        counts = counts if self.balanced else torch.ones_like(counts)
        self.counts, self.targets, self.weights, self.folds = (x.to(device) for x in (counts, targets, weights, folds))

    def judge(self, mask: Tensor) -> Judge:
        return Judge.of(mask & self.fair, self.examples.labels, self.balanced, self.device)

    def search(self, grams: Tensor, judge: Judge) -> tuple[Tensor, Tensor]:
        """The gains on these Gram matrices (branches, n, n), and the held-out outputs under them."""

        def outputs(free: Tensor) -> Tensor:
            gram = torch.tensordot(gains_of(free[1:]), grams, 1)
            held_out = solve_dual(gram, self.targets, self.weights, self.folds).held_out.float()
            return held_out + size_offsets(self.counts, free[0])

        free = torch.zeros(1 + len(grams), device=self.device)
        if len(judge.rows):
            free = minimise(lambda free: judge.loss(outputs(free)), len(free), self.device)
        return gains_of(free[1:]), outputs(free)


@torch.no_grad()
def fit_head(codes: Sequence[Tensor], examples: Examples, settings: Head, device: torch.device) -> FittedHead:
    """`codes` has this rank's share of the rows, for each branch."""
    device = torch.device("cpu") if device.type == "mps" else device  # which lacks float64, and some solvers
    problem, count = _Problem(examples, settings, device), len(examples.labels)
    codes, bases = zip(*(_reduced(branch, count, settings.rank, device) for branch in codes))
    design, unbiased = Design(codes, count, device, problem.weights), None
    if not design.mean.isfinite().all():
        raise PatchNetError(NOT_FINITE)
    if settings.kind == "svm":
        design.set_gains(gains := [2 * settings.cost / len(codes)] * len(codes))
        solution = solvers.svm(design, problem.targets, problem.weights, problem.folds, settings.cost)
    else:
        gains, unbiased = _choose_gains(design, examples, settings)
        design.set_gains(gains)
        solution = solvers.ridge(design, problem.targets, problem.weights, problem.folds)
    judge, offsets = problem.judge(examples.tuned), torch.zeros_like(solution.bias)
    knee, temperature = torch.tensor(0.1), torch.tensor(1.0)  # cautious, if there is nothing to calibrate on
    if len(judge.rows):
        slope = minimise(lambda free: judge.loss(solution.held_out + size_offsets(problem.counts, free[0])), 1, device)
        offsets = size_offsets(problem.counts, slope[0])
        knee, temperature = judge.calibration(solution.held_out + offsets)
    scores = (link(solution.held_out + offsets, knee) / temperature).cpu()
    if unbiased is not None:
        scores = torch.where(unbiased.isnan(), scores, unbiased)
    parts = zip(solution.weight.split(design.widths), bases)
    weight = torch.cat([part if basis is None else product(basis, part) for part, basis in parts])
    return FittedHead(weight, solution.bias + offsets, torch.tensor(gains), knee, temperature, scores, problem.fair)


def _choose_gains(design: Design, examples: Examples, settings: Head) -> tuple[list[float], Tensor]:
    """The gains; and where few images tune them, those images' scores under gains that the other half of them chose."""
    # The rows that can tune go first, and each class gets its turn.
    rows = evenly(2 * examples.labels + examples.tuned, SEARCH_ROWS)
    problem = _Problem(examples.subset(rows), settings, design.device)
    grams = torch.stack([design.gram(rows, [index]) for index in range(len(design.widths))])
    scales = 1 / grams.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-8)
    tuned, grams = problem.examples.tuned & problem.fair, grams.mul_(scales[:, None, None])
    gains, _ = problem.search(grams, problem.judge(tuned))
    unbiased = torch.full((design.count, examples.classes), torch.nan)
    if 0 < int(tuned.sum()) <= min(FEW_ROWS, int(examples.fitted.sum()) / 2):
        halves = torch.zeros_like(tuned)
        halves[tuned] = assign_folds(problem.examples.labels[tuned], problem.examples.groups[tuned], 2) == 1
        for half in (tuned & halves, tuned & ~halves) if halves.any() else ():
            _, outputs = problem.search(grams, judge := problem.judge(tuned & ~half))
            knee, temperature = judge.calibration(outputs)
            unbiased[rows[half]] = (link(outputs, knee) / temperature).cpu()[half]
    return ranks.from_first((gains * scales).tolist()), unbiased


def _reduced(codes: Tensor, count: int, rank: int | None, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The codes in their `rank` principal directions, and those directions, which later fold into the head.

    Codes that span no more than that are left alone: a linear head would be the same.
    """
    if rank is None or rank >= min(codes.shape[1], count - 1):
        return codes, None
    design = Design([codes], count, device)
    basis, _ = sketch_scatter(lambda probe: design.transposed_times(design.times(probe)), design.mean, rank, passes=3)
    return design.times(basis) + product(design.mean[None], basis), basis
