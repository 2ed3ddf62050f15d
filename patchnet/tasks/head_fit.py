"""The head in closed form: branch weights, strength, solution and temperature, with a solver that suits the size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from patchnet import ranks
from patchnet.fitting.calibration import fit_temperature, knee_of, link
from patchnet.fitting.linear import LinearSolver
from patchnet.fitting.pca import Reduce, sketch_scatter
from patchnet.fitting.ridge import choose_gains, gram_matrix, solve_dual
from patchnet.nn.head import LinearHead
from patchnet.ops import product, widest
from patchnet.settings import Head
from patchnet.tasks.codes import Codes
from patchnet.tasks.metrics import Scored
from patchnet.tasks.sampling import stratified

SEARCH_ROWS = 2500  # images that the branch weights and the strength are chosen on
EXACT_ROWS = 5000  # up to here the solver works on the Gram matrix
HELD_ROWS = 2000
TOLERANCE = 1e-2


class Solution(NamedTuple):
    weight: Tensor  # (W, C)
    bias: Tensor  # (C)
    unseen: Tensor  # the scores of some training rows, by fits that left them out
    rows: Tensor  # which rows


@torch.no_grad()
def fit_head(
    head: LinearHead, settings: Head, train: Codes, val: Codes | None = None, refit: bool = False
) -> Scored | None:
    """Fit `head` to its own branches of `train`, and give calibrated scores of images that did not shape it.

    Those are training images, each left out in turn. Once the codes themselves have been trained on the labels such
    scores are too hopeful: pass `val`, and the weights and temperature are chosen on that instead. A `refit` starts
    from the head's present weights and, without `val`, keeps them and the temperature.
    """
    names, classes = list(head.widths), len(head.bias)
    codes, held, bases = _reduced(names, settings.rank, train, val)
    grams = _Grams(codes, names)
    gains = head.gains.tolist()
    if settings.kind == "svm":
        gains = [2 * settings.cost / len(names)] * len(names)
    elif val is not None or not refit:
        gains = _choose(grams, held, classes, gains if refit else None)
    by_name = dict(zip(names, gains))
    if settings.kind == "svm":
        solution = _svm(grams, by_name, classes, settings.cost)
    else:
        solve = _exact_ridge if len(train.split) <= EXACT_ROWS else _streamed_ridge
        solution = solve(grams, by_name, classes)
    parts = zip(names, solution.weight.split([codes.widths[name] for name in names]))
    head.weight.copy_(torch.cat([product(bases[name], part) if name in bases else part for name, part in parts]))
    head.bias.copy_(solution.bias)
    head.gains.copy_(torch.tensor(gains))
    if val is None and refit:
        return None
    if val is not None:
        return calibrate_on(head, val)
    return _calibrate(head, solution.unseen.float().cpu(), train.split.labels[solution.rows])


@torch.no_grad()
def calibrate_on(head: LinearHead, val: Codes) -> Scored:
    """Set the head's calibration from images that it never saw, and give their scores."""
    outputs = [torch.zeros(0, len(head.bias)), *(head.outputs(block).cpu() for block in val.blocks(head.widths))]
    return _calibrate(head, val.split.in_order(torch.cat(outputs)), val.split.labels)


def _calibrate(head: LinearHead, outputs: Tensor, labels: Tensor) -> Scored:
    knee = knee_of(outputs)
    temperature = fit_temperature(link(outputs, knee), labels)
    head.knee.copy_(knee)
    head.temperature.fill_(temperature)
    return Scored(link(outputs, knee) / temperature, labels)


class _Grams:
    """Each branch's centred Gram matrix. Those of a small training set are kept, as the solver needs them again."""

    def __init__(self, codes: Codes, names: list[str]) -> None:
        self.codes, self.names, self.labels = codes, names, codes.split.labels
        self.kept: dict[str, Tensor] = {}
        sums = {name: torch.zeros(codes.widths[name], device=codes.device) for name in names}
        for block in codes.blocks(names):
            sums = {name: sums[name] + block[name].sum(0) for name in names}
        self.means = {name: ranks.total(total) / len(self.labels) for name, total in sums.items()}
        self.mean = torch.cat(list(self.means.values()))

    def of(self, name: str, rows: Tensor, extra: Tensor | None = None) -> Tensor:
        whole = len(rows) == len(self.labels)
        if whole and extra is None and name in self.kept:
            return self.kept[name]
        chosen = self.codes.gather(name, rows)
        gram = gram_matrix((chosen if extra is None else torch.cat([chosen, extra])).sub_(self.means[name]))
        if whole and len(rows) <= SEARCH_ROWS:
            self.kept[name] = gram[: len(rows), : len(rows)]
        return gram

    def joined(self, gains: dict[str, float]) -> Tensor:
        rows = torch.arange(len(self.labels))
        total = torch.zeros(len(rows), len(rows), dtype=widest(self.codes.device), device=self.codes.device)
        for name, gain in gains.items():
            total.add_(self.of(name, rows), alpha=gain)
        return total

    def scale(self, gains: dict[str, float]) -> Tensor:
        """(W): the factor on each column of the joined code."""
        return torch.cat([torch.full_like(self.means[name], math.sqrt(gain)) for name, gain in gains.items()])

    def centred(self) -> Iterator[Tensor]:
        for block in self.codes.blocks(self.names):
            yield torch.cat(list(block.values()), dim=1).sub_(self.mean)

    def combine(self, coefficients: Tensor) -> Tensor:
        """(W, C): the centred codes, summed with `coefficients` (n, C)."""
        own, start = coefficients[self.codes.split.rows].float(), 0
        total = own.new_zeros(len(self.mean), own.shape[1])
        for block in self.centred():
            total += product(block.T, own[start : start + len(block)])
            start += len(block)
        return ranks.total(total)

    def targets(self, classes: int) -> Tensor:
        """One-hot labels of this rank's rows."""
        return _one_hot(self.labels[self.codes.split.rows], classes, self.codes.device)


def _one_hot(labels: Tensor, classes: int, device: torch.device) -> Tensor:
    return torch.zeros(len(labels), classes, device=device).scatter_(1, labels[:, None].to(device), 1)


def _choose(grams: _Grams, val: Codes | None, classes: int, start: list[float] | None) -> list[float]:
    rows = stratified(grams.labels, SEARCH_ROWS)
    held = rows[:0] if val is None else stratified(val.split.labels, HELD_ROWS)
    labels = grams.labels[rows] if val is None else torch.cat([grams.labels[rows], val.split.labels[held]])
    matrices = [grams.of(name, rows, None if val is None else val.gather(name, held)) for name in grams.names]
    with torch.enable_grad():
        gains = choose_gains(matrices, _one_hot(labels, classes, grams.codes.device), len(held), start)
    return ranks.from_first(gains)


def _exact_ridge(grams: _Grams, gains: dict[str, float], classes: int) -> Solution:
    gram = grams.joined(gains)
    targets = one_hot(grams.labels, classes).to(gram)
    dual = solve_dual(gram, targets)
    weight = grams.scale(gains).square()[:, None] * grams.combine(dual.coefficients)
    bias = dual.intercept.float() - product(grams.mean[None], weight)[0]
    return Solution(weight, bias, dual.left_out(targets), torch.arange(len(targets)))


def _streamed_ridge(grams: _Grams, gains: dict[str, float], classes: int) -> Solution:
    scale = grams.scale(gains)
    frequencies = (grams.labels.bincount(minlength=classes) / len(grams.labels)).to(scale)

    def rows() -> Iterator[Tensor]:
        return (block.mul_(scale) for block in grams.centred())

    solver = LinearSolver(rows, grams.targets(classes).sub_(frequencies), len(scale), False, ranks.total)
    held, unseen = _solve_twice(solver, grams, grams.codes.split.rows, grams.codes.split.in_order, TOLERANCE)
    weight = scale[:, None] * solver.weights
    return Solution(weight, frequencies - product(grams.mean[None], weight)[0], unseen + frequencies, held)


def _svm(grams: _Grams, gains: dict[str, float], classes: int, cost: float) -> Solution:
    """LIBLINEAR's problem: the squared hinge loss, with the intercept as one more, constant, feature."""
    scale, constant, split = grams.scale(gains), math.sqrt(2 * cost), grams.codes.split

    def stream() -> Iterator[Tensor]:
        for block in grams.centred():
            yield torch.nn.functional.pad(block.add_(grams.mean).mul_(scale), (0, 1), value=constant)

    def solver(rows: Callable[[], Iterable[Tensor]], labels: Tensor, width: int, reduce: Reduce) -> LinearSolver:
        return LinearSolver(rows, constant * (2 * _one_hot(labels, classes, scale.device) - 1), width, True, reduce)

    if len(split) > min(EXACT_ROWS, len(scale)):
        found = solver(stream, split.labels[split.rows], len(scale) + 1, ranks.total)
        held, unseen = _solve_twice(found, grams, split.rows, split.in_order, TOLERANCE / 10)
        return Solution(scale[:, None] * found.weights[:-1] / constant, found.weights[-1], unseen / constant, held)
    # Few wide codes: the rows of a Cholesky factor have the same inner products, in n dimensions.
    gram, pull = grams.joined(gains), scale.square() * grams.mean
    along = split.in_order(torch.cat([scale[:0], *(product(block, pull[:, None])[:, 0] for block in grams.centred())]))
    gram += along[:, None] + along + (pull * grams.mean).sum() + constant**2
    gram.diagonal().mul_(1 + 1e-4)
    factor = torch.linalg.cholesky(gram)
    features = factor.float()
    found = solver(lambda: [features], split.labels, len(factor), lambda total: total)
    held, unseen = _solve_twice(found, grams, torch.arange(len(split)), lambda values, _: values, TOLERANCE / 10)
    dual = torch.linalg.solve_triangular(factor.T, found.weights.to(factor), upper=True) / constant
    total = dual.sum(0).float()
    weight = scale.square()[:, None] * grams.combine(dual) + pull[:, None] * total
    return Solution(weight, constant**2 * total, unseen / constant, held)


def _solve_twice(
    solver: LinearSolver, grams: _Grams, rows: Tensor, in_order: Callable[[Tensor, Tensor], Tensor], tolerance: float
) -> tuple[Tensor, Tensor]:
    """Solve without some rows, score those, then go on with all. Gives the rows and their scores."""
    kept = stratified(grams.labels, len(grams.labels) - min(HELD_ROWS, max(1, len(grams.labels) // 5)))
    used = torch.isin(rows, kept)
    solver.solve(used.to(solver.scores.device), 3 * tolerance)
    unseen = in_order(solver.scores[~used.to(solver.scores.device)], rows[~used])
    solver.solve(torch.ones_like(used, device=solver.scores.device), tolerance)
    return (~torch.isin(torch.arange(len(grams.labels)), kept)).nonzero()[:, 0], unseen


def _reduced(
    names: list[str], rank: int | None, train: Codes, val: Codes | None
) -> tuple[Codes, Codes | None, dict[str, Tensor]]:
    """The codes in their `rank` principal directions, and those directions, which later fold into the head.

    Codes that span no more than that are left alone: a linear head would be the same.
    """
    wide = [name for name in names if rank is not None and rank < min(train.widths[name], len(train.split) - 1)]
    if rank is None or not wide:
        return train, val, {}
    branches = {name: _Grams(train, [name]) for name in wide}
    bases = {
        name: sketch_scatter(one.centred, one.mean, rank, ranks.total, passes=3)[0] for name, one in branches.items()
    }
    widths = {name: bases[name].shape[1] if name in bases else train.widths[name] for name in names}

    def project(codes: Codes) -> Codes:
        return Codes(codes.split, widths, codes.folder, codes.device).extend(
            {name: product(code, bases[name]) if name in bases else code for name, code in block.items()}
            for block in codes.blocks(names)
        )

    return project(train), None if val is None else project(val), bases
