"""The head in closed form: branch weights, strength, solution, class offsets and temperature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
PRIOR_SCALE = 0.025  # a logit of the prior, in the units of the targets, at a weight of 1
SURE_RIVAL, UNLIKELY_LABEL = 0.85, 0.03  # held-out probabilities at which a label is left out of the fit
FEW_ROWS = 400  # tuning on a validation split this small would flatter its scores


class Examples(NamedTuple):
    """One line for each row of the codes, on the CPU. `fitted` and `tuned` are masks."""

    labels: Tensor
    groups: Tensor
    fitted: Tensor
    tuned: Tensor
    classes: int
    prior: Tensor | None = None  # (n, C): logits from elsewhere, which count as far as held-out images bear them out
    targets: Tensor | None = None  # (n, C): probabilities for the ridge to fit, in place of the labels

    def subset(self, rows: Tensor) -> "Examples":
        parts: list[Any] = [part[rows] if isinstance(part, Tensor) else part for part in self]
        return Examples(*parts)


class FittedHead(NamedTuple):
    weight: Tensor  # (W, C)
    bias: Tensor
    gains: Tensor
    prior_weight: float  # the outputs are codes·weight + bias + this times the prior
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
        targets = targets if examples.targets is None or settings.kind == "svm" else examples.targets
        counts = counts if self.balanced else torch.ones_like(counts)
        self.counts, self.targets, self.weights, self.folds = (x.to(device) for x in (counts, targets, weights, folds))

        prior = torch.zeros_like(targets) if examples.prior is None else examples.prior
        self.prior = PRIOR_SCALE * (prior - prior.mean(1, keepdim=True)).to(device)

    def judge(self, mask: Tensor) -> Judge:
        return Judge.of(mask & self.fair, self.examples.labels, self.balanced, self.device)

    def outputs(self, held_out: Tensor, free: Tensor, mean: Tensor | float) -> Tensor:
        """Of a fit to what `mean` times the prior leaves of the targets, under a slope and a further prior weight."""
        return held_out + size_offsets(self.counts, free[0]) + (mean + _weight(free[1])) * self.prior

    def search(self, grams: Tensor, judge: Judge) -> tuple[Tensor, float, Tensor]:
        """The gains on Gram matrices (branches, n, n), the prior's weight as a mean, and the held-out outputs."""

        def outputs(free: Tensor) -> Tensor:
            gram, mean = torch.tensordot(gains_of(free[3:]), grams, 1), 2.5 * _weight(free[2])
            held_out = solve_dual(gram, self.targets - mean * self.prior, self.weights, self.folds).held_out
            return self.outputs(held_out.float(), free, mean)

        free = torch.zeros(3 + len(grams), device=self.device)
        if len(judge.rows):
            free = minimise(lambda free: judge.loss(outputs(free)), len(free), self.device)
        return gains_of(free[3:]), 2.5 * float(_weight(free[2])), outputs(free)


@torch.no_grad()
def fit_head(codes: Sequence[Tensor], examples: Examples, settings: Head, device: torch.device) -> FittedHead:
    """`codes` has this rank's share of the rows, for each branch."""
    device = torch.device("cpu") if device.type == "mps" else device  # which lacks float64, and some solvers
    problem, count = _Problem(examples, settings, device), len(examples.labels)
    codes, bases = zip(*(_reduced(branch, count, settings.rank, device) for branch in codes))
    design, mean, unbiased = Design(codes, count, device, problem.weights), 0.0, None
    if not design.mean.isfinite().all():
        raise PatchNetError(NOT_FINITE)
    if settings.kind == "svm":
        design.set_gains(gains := [2 * settings.cost / len(codes)] * len(codes))
        solution = solvers.svm(design, problem.targets, problem.weights, problem.folds, settings.cost)
    else:
        gains, mean, unbiased = _choose_gains(design, examples, settings)
        design.set_gains(gains)
        solution = solvers.ridge(design, problem.targets - mean * problem.prior, problem.weights, problem.folds)
    judge, free = problem.judge(examples.tuned), torch.zeros(2, device=device)
    knee, temperature = torch.tensor(0.1), torch.tensor(1.0)  # cautious, if there is nothing to calibrate on
    if len(judge.rows):
        free = minimise(lambda free: judge.loss(problem.outputs(solution.held_out, free, mean)), 2, device)
        knee, temperature = judge.calibration(problem.outputs(solution.held_out, free, mean))
    scores = (link(problem.outputs(solution.held_out, free, mean), knee) / temperature).cpu()
    if unbiased is not None:
        scores = torch.where(unbiased.isnan(), scores, unbiased)
    weight, bias = solution.weight, solution.bias
    if solution.without is not None and (doubted := ranks.from_first(_doubted(scores, examples, problem.fair))).any():
        weight, bias = solution.without(doubted)
    parts = zip(weight.split(design.widths), bases)
    weight = torch.cat([part if basis is None else product(basis, part) for part, basis in parts])
    bias, prior_weight = bias + size_offsets(problem.counts, free[0]), PRIOR_SCALE * float(mean + _weight(free[1]))
    return FittedHead(weight, bias, torch.tensor(gains), prior_weight, knee, temperature, scores, problem.fair)


def _doubted(scores: Tensor, examples: Examples, fair: Tensor) -> Tensor:
    """The rows whose held-out scores clearly say another class. A wide code would let the head memorise their labels.

    Where that is much of a class, the class is hard or rare rather than mislabelled, and it keeps all its images.
    """
    labels, probabilities = examples.labels, scores.softmax(1)
    own = probabilities.gather(1, labels[:, None])[:, 0]
    found = examples.fitted & examples.tuned & fair & (probabilities.amax(1) > SURE_RIVAL) & (own < UNLIKELY_LABEL)
    doubts, sizes = (labels[mask].bincount(minlength=examples.classes) for mask in (found, examples.fitted))
    return found & (3 * doubts <= sizes)[labels]


def _choose_gains(design: Design, examples: Examples, settings: Head) -> tuple[list[float], float, Tensor]:
    """The gains and the prior's weight; and where few images tune them, each half's scores under the other's choice."""
    # The rows that can tune go first, and each class gets its turn.
    rows = evenly(2 * examples.labels + examples.tuned, SEARCH_ROWS)
    problem = _Problem(examples.subset(rows), settings, design.device)
    grams = torch.stack([design.gram(rows, [index]) for index in range(len(design.widths))])
    scales = 1 / grams.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-8)
    tuned, grams = problem.examples.tuned & problem.fair, grams.mul_(scales[:, None, None])
    gains, mean, _ = problem.search(grams, problem.judge(tuned))
    unbiased = torch.full((design.count, examples.classes), torch.nan)
    if 0 < int(tuned.sum()) <= min(FEW_ROWS, int(examples.fitted.sum()) / 2):
        halves = torch.zeros_like(tuned)
        halves[tuned] = assign_folds(problem.examples.labels[tuned], problem.examples.groups[tuned], 2) == 1
        for half in (tuned & halves, tuned & ~halves) if halves.any() else ():
            *_, outputs = problem.search(grams, judge := problem.judge(tuned & ~half))
            knee, temperature = judge.calibration(outputs)
            unbiased[rows[half]] = (link(outputs, knee) / temperature).cpu()[half]
    return *ranks.from_first(((gains * scales).tolist(), mean)), unbiased


def _weight(free: Tensor) -> Tensor:
    """A prior that points the wrong way gets no weight."""
    return torch.where(free >= 0, free, 0)


def _reduced(codes: Tensor, count: int, rank: int | None, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The codes in their `rank` principal directions, and those directions, which later fold into the head.

    Codes that span no more than that are left alone: a linear head would be the same.
    """
    if rank is None or rank >= min(codes.shape[1], count - 1):
        return codes, None
    design = Design([codes], count, device)
    basis, _ = sketch_scatter(lambda probe: design.transposed_times(design.times(probe)), design.mean, rank, passes=3)
    return design.times(basis) + product(design.mean[None], basis), basis
