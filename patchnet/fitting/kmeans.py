"""Lloyd's k-means from a k-means++ start."""

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.fitting.points import Points, blocks, draw, spread
from patchnet.functional import nearest
from patchnet.ops import Moments, widest
from patchnet.progress import progress

SEEDING_POINTS = 16  # per centre
DISTANCES = 1 << 20  # computed at a time


def fit_kmeans(points: Points, clusters: int, iterations: int = 25, tolerance: float = 1e-3, seed: int = 0) -> Tensor:
    """Centres (K, D). With fewer distinct points than clusters, some centres repeat and stay empty."""
    size, mean, variance = spread(points)
    if not 1 <= clusters <= size:
        raise PatchNetError(f"Cannot fit {clusters} codewords to {size} descriptors; use 1 to {size}, or more data.")
    generator = torch.Generator().manual_seed(seed)
    offsets = _spread_out(draw(points, size, SEEDING_POINTS * clusters, generator) - mean, clusters, generator)
    for _ in progress(range(iterations), "k-means"):
        sums = cluster_moments(points, offsets, mean, second=False)
        mass = sums.mass[:, None]
        moved = torch.where(mass > 0, sums.first / mass.clamp_min(1), offsets).to(offsets.dtype)
        shift, offsets = (moved - offsets).square().mean(), moved
        if shift <= tolerance * variance.mean():
            break
    return offsets + mean


def cluster_moments(points: Points, offsets: Tensor, centre: Tensor, second: bool) -> Moments:
    """Moments, without a batch axis, of the points nearest to each of `centre + offsets`."""
    clusters, width = offsets.shape
    mass = offsets.new_zeros(clusters, dtype=widest(offsets.device))
    sums = mass.new_zeros(1 + second, clusters, width)
    for block in blocks(points):
        for piece in block.split(max(256, DISTANCES // max(clusters, width))):
            x = piece - centre
            closest = nearest(x, offsets)
            mass += closest.bincount(minlength=clusters)
            # On CUDA, index_put_ adds in a fixed order where index_add_ does not.
            for total, power in zip(sums, (x, x * x) if second else (x,)):
                zeros = torch.zeros_like(offsets)
                total += zeros.index_put_((closest,), power, True) if x.is_cuda else zeros.index_add_(0, closest, power)
    return Moments(mass, sums[0], sums[1] if second else None)


def _spread_out(candidates: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few points drawn by their squared distance, take the one that lowers it most."""
    draws = torch.rand(clusters, 4, generator=generator).to(candidates)
    norms = candidates.square().sum(1)
    distances = torch.ones_like(norms)
    chosen = []
    for step, uniform in enumerate(draws):
        cumulative = distances.cumsum(0)
        tries = torch.searchsorted(cumulative, uniform * cumulative[-1]).clamp_max(len(norms) - 1)
        options = (norms + norms[tries, None] - 2 * candidates[tries] @ candidates.T).clamp_min(0)
        options = torch.minimum(options, distances) if step else options
        best = options.sum(1).argmin()
        distances = options[best]
        chosen.append(tries[best])
    return candidates[torch.stack(chosen)]
