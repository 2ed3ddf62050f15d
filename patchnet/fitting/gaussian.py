"""EM for a mixture of Gaussians with diagonal covariances."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchnet.fitting.em import EMPTY, expect, iterate
from patchnet.fitting.kmeans import cluster_moments, fit_kmeans
from patchnet.fitting.points import Points, Spread, spread
from patchnet.functional import LEAST_PRIOR, gaussian_scores
from patchnet.ops import Backend, Moments, mixture_moments

VARIANCE_FLOOR = 1e-3  # as a share of the column's variance over all points
PRIOR_IMAGES = 30  # the weight of the overall mean and spread in `regularised`
TOLERANCE = 1e-4  # of the mean log-likelihood, per dimension


class Gaussians(NamedTuple):
    priors: Tensor  # (K)
    means: Tensor  # (K, D)
    stds: Tensor  # (K, D)


def fit_gaussian_mixture(
    points: Points,
    components: int,
    iterations: int = 50,
    tolerance: float = TOLERANCE,
    seed: int = 0,
    backend: Backend = "auto",
) -> tuple[Gaussians, list[float]]:
    """The mixture, started from k-means, and the mean log-likelihood before each step."""
    data = spread(points)
    centres = fit_kmeans(points, components, iterations=5, seed=seed)
    start = maximise(cluster_moments(points, centres - data.mean, data.mean, second=True), data, centres)
    enough = tolerance * len(data.mean)
    return iterate(lambda old: gaussian_step(points, old, data, backend), start, iterations, enough, "Gaussian EM")


def gaussian_step(points: Points, old: Gaussians, data: Spread, backend: Backend = "auto") -> tuple[Gaussians, float]:
    """One EM step: the next mixture, and the mean log-likelihood of the old one."""
    scores = gaussian_scores(old.priors, old.means - data.mean, old.stds)
    sums, likelihood = expect(points, scores, data.mean, 2, backend)
    return maximise(sums, data, old.means), likelihood / data.size


def regularised(fitted: Gaussians, bags: Tensor, backend: Backend = "auto") -> Gaussians:
    """Each Gaussian drawn toward the overall mean and spread, the more the fewer of these images (B, N, D) use it.

    A Gaussian that one image owns has that image's own mean. The image's Fisher vector is then zero there, while a
    new image's is large, so a classifier learns nothing that carries over. The same holds for one that a class owns.
    """
    _, mean, variance = spread(bags)
    scores = gaussian_scores(fitted.priors, fitted.means - mean, fitted.stds)
    mass = torch.cat([mixture_moments(part, scores, mean, None, 1, backend).mass for part in bags.split(64)])
    images = mass.sum(0).square() / mass.square().sum(0).clamp_min(EMPTY)
    trust = (images / (images + PRIOR_IMAGES))[:, None]
    variances = torch.lerp((variance + variance.mean()) / 2, fitted.stds.square(), trust)
    return Gaussians(
        fitted.priors, torch.lerp(mean, fitted.means, trust), variances.sqrt().maximum(fitted.stds.amin(0))
    )


def maximise(sums: Moments, data: Spread, fallback: Tensor, floor: float = VARIANCE_FLOOR) -> Gaussians:
    """The M-step from moments about `data.mean`. An empty component gets its `fallback` mean and the data's spread."""
    assert sums.second is not None
    used, mass = sums.mass[:, None] > EMPTY, sums.mass[:, None].clamp_min(EMPTY)
    offsets = sums.first / mass
    variances = torch.where(used, sums.second / mass - offsets.square(), data.variance)
    dtype = data.mean.dtype
    return Gaussians(
        (sums.mass / data.size).clamp_min(LEAST_PRIOR).to(dtype),
        torch.where(used, offsets + data.mean, fallback).to(dtype),
        torch.maximum(variances.to(dtype), data.floor(floor)).sqrt(),
    )
