"""Principal components of streamed points."""

from collections.abc import Callable

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.fitting.points import Points, blocks, spread
from patchnet.ops import exact, product, widest


def fit_pca(points: Points, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean (D), the leading directions (D, width) and the variances along them (width)."""
    size, mean, _ = spread(points)
    if not 1 <= width <= len(mean):
        raise PatchNetError(f"PCA cannot give {width} dimensions from {len(mean)}; choose 1 to {len(mean)}.")
    scatter = mean.new_zeros(len(mean), len(mean), dtype=widest(mean.device))
    with exact(mean.device):
        for block in blocks(points):
            centred = block - mean
            scatter += product(centred.T, centred)
    variances, directions = _leading(scatter / size, width)
    # An eigenvector's sign is arbitrary; fixing it makes devices and process counts agree.
    directions *= directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    return mean, directions.to(mean), variances.to(mean)


def sketch_scatter(
    scatter: Callable[[Tensor], Tensor], like: Tensor, rank: int, passes: int = 2
) -> tuple[Tensor, Tensor]:
    """Leading eigenvectors (W, ≤ rank) and eigenvalues of XᵀX, which `scatter` multiplies by; `like` is a row of X.

    This is the randomised Nyström approximation, exact when X has no more than `rank` independent rows.
    """
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(len(like), min(rank, len(like)), generator=generator).to(like)
    for _ in range(passes):
        probe = torch.linalg.qr(image).Q
        image = scatter(probe)
    values, vectors = _leading(product(probe.T, image), probe.shape[1])
    kept = values > 1e-6 * values[0]
    factor = product(image, (vectors[:, kept] * values[kept].rsqrt()).to(like))  # XᵀX ≈ factor factorᵀ
    values, vectors = _leading(product(factor.T, factor), factor.shape[1])
    return product(factor, (vectors * values.clamp_min(1e-30).rsqrt()).to(like)), values.to(like)


def _leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # On the CPU, where every machine has float64 and an eigensolver.
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.flip(0)[:count].clamp_min(0), vectors.flip(1)[:, :count]
