"""What every mixture's EM shares: the streamed E-step and the loop."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from patchnet.fitting.points import Points, blocks
from patchnet.ops import Backend, Moments, Order, Scores, mixture_moments, widest
from patchnet.progress import progress

Mixture = TypeVar("Mixture")
EMPTY = 1e-6  # a component with less mass than this keeps its parameters


def expect(points: Points, scores: Scores, centre: Tensor, order: Order, backend: Backend) -> tuple[Moments, float]:
    """Moments under the posteriors, without a batch axis, and the total log-likelihood."""
    totals: list[Tensor] = []
    for block in blocks(points):
        found = mixture_moments(block[None], scores, centre, None, order, backend, likelihood=True)
        sums = [term[0].to(widest(block.device)) for term in found if term is not None]
        totals = [old + new for old, new in zip(totals, sums)] if totals else sums
    return Moments(totals[0], totals[1], totals[2] if order == 2 else None), float(totals[-1])


def iterate(
    step: Callable[[Mixture], tuple[Mixture, float]], mixture: Mixture, iterations: int, tolerance: float, title: str
) -> tuple[Mixture, list[float]]:
    """Run `step` until the mean log-likelihood gains less than `tolerance`; also give it, before each step."""
    history: list[float] = []
    for _ in progress(iter(range(iterations)), title):  # it stops early, so the bar gets no total
        mixture, likelihood = step(mixture)
        history.append(likelihood)
        if len(history) > 1 and history[-1] - history[-2] < tolerance:
            break
    return mixture, history
