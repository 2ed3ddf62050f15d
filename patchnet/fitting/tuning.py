"""The few numbers of a head that are chosen by the calibrated loss of held-out images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet.fitting.calibration import fit_temperature, knee_of, link, smoothed_loss
from patchnet.fitting.sampling import class_weights

# Gains are relative to the ridge strength, for a branch of unit mean squared length.
USUAL_GAIN = 3.0
MOST_GAIN = 300.0  # keeps K + I well enough conditioned for float32
REACH = 6.0  # the search moves a log gain by less than this
EVALUATIONS = 15


class Judge(NamedTuple):
    """The rows whose held-out outputs count, with their labels and weights."""

    rows: Tensor
    labels: Tensor
    weights: Tensor

    @classmethod
    def of(cls, mask: Tensor, labels: Tensor, balanced: bool, device: torch.device) -> "Judge":
        weights = class_weights(labels[mask], balanced)
        # Weights that differ leave fewer images' worth of evidence.
        return cls(*(x.to(device) for x in (mask.nonzero()[:, 0], labels[mask], weights / weights.square().mean())))

    def loss(self, outputs: Tensor) -> Tensor:
        scores = link(outputs[self.rows], knee_of(outputs[self.rows]))
        # At its optimum the temperature has no slope, so it can be held fixed in the gradient.
        return smoothed_loss(scores / fit_temperature(scores, self.labels, self.weights), self.labels, self.weights)

    def calibration(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The knee and the temperature."""
        knee = knee_of(outputs[self.rows])
        return knee, fit_temperature(link(outputs[self.rows], knee), self.labels, self.weights)


def size_offsets(counts: Tensor, slope: Tensor) -> Tensor:
    """What is added to each class's output. Weights alone do not make up for few images on a wide code, as a head
    fits those images exactly under any weight; a class with more images then gets larger outputs on all others."""
    sizes = counts.clamp_min(1).log()
    return -0.2 * (slope + 0.4) * (sizes - sizes.mean())


def gains_of(free: Tensor) -> Tensor:
    """The factor on each branch's Gram matrix: its weight and the ridge strength at once. Zeros give the usual."""
    return (USUAL_GAIN / len(free) * (REACH * (free / REACH).tanh()).exp()).clamp_max(MOST_GAIN)


def minimise(loss: Callable[[Tensor], Tensor], count: int, device: torch.device) -> Tensor:
    """`count` numbers under a standard normal prior, which keeps few images from pulling them far."""
    free = torch.zeros(count, device=device, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [free], max_eval=EVALUATIONS, tolerance_grad=0.1, tolerance_change=0.01, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        value = loss(free) + 0.5 * free.square().sum()
        (free.grad,) = torch.autograd.grad(value, free)
        return value.detach()

    optimiser.step(evaluate)
    return free.detach()
