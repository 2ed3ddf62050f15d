"""From a linear head's outputs to logits: a link that is nearly a logarithm, and a temperature."""

import torch
from torch import Tensor

SHARPNESS = (1e-2, 1e3)  # the range of 1 / temperature
KNEE = 1 / 6


def knee_of(outputs: Tensor) -> Tensor:
    """Where `link` bends for held-out `outputs` (n, C): at a share of the winning class's usual lead over the mean."""
    return (KNEE * (outputs.amax(1) - outputs.mean(1)).mean()).clamp_min(1e-12)


def link(outputs: Tensor, knee: Tensor) -> Tensor:
    """Least squares estimates probabilities, not their logarithms. Under a bare softmax, large outputs would be far
    too sure and small ones too unsure, whatever the temperature."""
    return torch.asinh((outputs - outputs.mean(-1, keepdim=True)) / knee)


def smoothed_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the cross-entropies against `_targets`."""
    return (weights * (logits.logsumexp(1) - _targets(logits, labels, weights))).sum()


def fit_temperature(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The minimiser of `smoothed_loss` for held-out `scores` (n, C), by bisection on its convex slope."""
    scores = scores.detach().float()
    target = (weights * _targets(scores, labels, weights)).sum()
    low, high = (scores.new_full((), end) for end in SHARPNESS)
    for _ in range(18):
        middle = (low * high).sqrt()
        too_sharp = (weights * ((scores * middle).softmax(1) * scores).sum(1)).sum() > target
        low, high = torch.where(too_sharp, low, middle), torch.where(too_sharp, middle, high)
    return (low * high).rsqrt()


def _targets(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Each row's mean score under Laplace's rule: n images show no more certainty than (n + 1) / (n + 2)."""
    doubt = 1 / (weights.sum().square() / weights.square().sum() + 2)
    own = scores.gather(1, labels[:, None])[:, 0]
    return (1 - doubt) * own + doubt * (scores.sum(1) - own) / (scores.shape[1] - 1)
