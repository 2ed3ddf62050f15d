"""From a linear head's outputs to logits: a link that is nearly a logarithm, and a temperature."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

SHARPNESS = (1e-2, 1e3)  # the range of 1 / temperature
KNEE = 1 / 6


def knee_of(outputs: Tensor) -> Tensor:
    """Where `link` bends for held-out `outputs` (n, C): at a share of the winning class's usual lead over the mean."""
    return (KNEE * (outputs.amax(1) - outputs.mean(1)).mean()).clamp_min(1e-12)


def link(outputs: Tensor, knee: Tensor) -> Tensor:
    """Least squares estimates probabilities, not their logarithms. Under a bare softmax, large outputs would be far
    too sure and small ones too unsure, whatever the temperature."""
    return torch.asinh((outputs - outputs.mean(-1, keepdim=True)) / knee)


def smoothed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy with Laplace's rule of succession: n images show no more certainty than (n + 1) / (n + 2)."""
    classes = logits.shape[1]
    return cross_entropy(logits, labels, label_smoothing=min(1.0, classes / (classes - 1) / (len(labels) + 2)))


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """The minimiser of `smoothed_loss` for held-out `scores` (n, C), by bisection on its convex slope."""
    scores = scores.detach().float()
    doubt = 1 / (len(labels) + 2)
    own = scores.gather(1, labels[:, None])[:, 0]
    target = ((1 - doubt) * own + doubt * (scores.sum(1) - own) / (scores.shape[1] - 1)).sum()
    low, high = torch.tensor(SHARPNESS, device=scores.device)
    for _ in range(18):
        middle = (low * high).sqrt()
        too_sharp = ((scores * middle).softmax(1) * scores).sum() > target
        low, high = torch.where(too_sharp, low, middle), torch.where(too_sharp, middle, high)
    return float((low * high).rsqrt())
