"""EM for a mixture of Dirichlet distributions, on log probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.fitting.em import EMPTY, expect, iterate
from patchnet.fitting.gaussian import TOLERANCE
from patchnet.fitting.kmeans import cluster_moments, fit_kmeans
from patchnet.fitting.points import Points, Spread, blocks, spread
from patchnet.functional import LEAST_PRIOR, dirichlet_mixture_scores
from patchnet.ops import Backend, Moments, widest

LEAST_ALPHA, MOST_ALPHA = 1e-3, 1e4  # identical points would drive α to infinity
NEWTON_STEPS = 30


class Dirichlets(NamedTuple):
    priors: Tensor  # (K)
    alphas: Tensor  # (K, D)


def fit_dirichlet_mixture(
    log_probabilities: Points,
    components: int,
    iterations: int = 50,
    tolerance: float = TOLERANCE,
    seed: int = 0,
    backend: Backend = "auto",
) -> tuple[Dirichlets, list[float]]:
    """The mixture, started from k-means, and the mean log-likelihood before each step."""
    data = spread(log_probabilities)
    if len(data.mean) < 2 or next(blocks(log_probabilities)).logsumexp(1).abs().max() > 0.1:
        raise PatchNetError("A Dirichlet mixture takes log probabilities of two or more classes: use log_softmax.")
    wide = widest(data.mean.device)

    def step(old: Dirichlets) -> tuple[Dirichlets, float]:
        scores, shared = dirichlet_mixture_scores(old.priors, old.alphas, data.mean)
        sums, likelihood = expect(log_probabilities, scores, data.mean, 1, backend)
        # The shared linear term sums to zero over points centred on their mean.
        return _maximise(sums, data, old.alphas), likelihood / data.size + float(shared.bias)

    centres = fit_kmeans(log_probabilities, components, iterations=5, seed=seed)
    sums = cluster_moments(log_probabilities, centres - data.mean, data.mean, second=False)
    start = _maximise(sums, data, torch.ones_like(centres, dtype=wide))
    found, history = iterate(step, start, iterations, tolerance * len(data.mean), "Dirichlet EM")
    return Dirichlets(found.priors.to(data.mean), found.alphas.to(data.mean)), history


def _maximise(sums: Moments, data: Spread, alphas: Tensor) -> Dirichlets:
    """Newton's method for each component (Minka 2000), taking only steps that raise the likelihood."""
    mean_logs = sums.first / sums.mass[:, None].clamp_min(EMPTY) + data.mean

    def objective(a: Tensor) -> Tensor:
        return a.sum(1).lgamma() - a.lgamma().sum(1) + (a * mean_logs).sum(1)

    best, length = objective(alphas), torch.ones_like(alphas[:, :1])
    for _ in range(NEWTON_STEPS):
        total = alphas.sum(1, keepdim=True)
        gradient, inverse = total.digamma() - alphas.digamma() + mean_logs, alphas.polygamma(1).reciprocal()
        slack = (total.polygamma(1).reciprocal() - inverse.sum(1, keepdim=True)).clamp_min(1e-9)
        direction = inverse * (gradient + (gradient * inverse).sum(1, keepdim=True) / slack)
        # Taken in log α, which stays positive, and shortened so that no entry changes more than e²-fold.
        change = direction / alphas
        change = length * change / (0.5 * change.abs().amax(1, keepdim=True)).clamp_min(1)
        if change.abs().max() < 1e-4:
            break
        tried = (alphas * change.exp()).clamp(LEAST_ALPHA, MOST_ALPHA)
        value = objective(tried)
        better = (value > best) & (sums.mass > EMPTY)
        alphas, best = torch.where(better[:, None], tried, alphas), torch.where(better, value, best)
        length = torch.where(better[:, None], (2 * length).clamp_max(1), length / 8)
    return Dirichlets((sums.mass / data.size).clamp_min(LEAST_PRIOR), alphas)
