"""The moments Σq, Σq·x and Σq·x² that every encoding is a function of.

Both operations subtract `centre` from the descriptors before anything is squared, sum in float32 (float64 for float64
input) whatever autocast and TF32 allow, and ignore masked patches even if they hold NaN.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.ops import plain
from patchnet.ops.precision import exact, product, widest, working
from patchnet.ops.types import Moments, Order, Scores

Backend = Literal["auto", "matmul", "triton"]

__all__ = [
    "Backend",
    "Moments",
    "Order",
    "Scores",
    "exact",
    "mixture_moments",
    "moments",
    "product",
    "widest",
    "working",
]


def moments(
    descriptors: Tensor,
    assignments: Tensor,
    centre: Tensor,
    mask: Tensor | None = None,
    order: Order = 2,
    backend: Backend = "auto",
) -> Moments:
    """Moments of `descriptors` (B, N, D) about `centre` (D) under `assignments` (B, N, K); `mask` (B, N) is boolean."""
    with exact(descriptors.device):
        chosen = _chosen(backend, descriptors)
        return _unpacked(order, *chosen.moments(descriptors, assignments, centre.detach(), mask, order))


def mixture_moments(
    descriptors: Tensor,
    scores: Scores,
    centre: Tensor,
    mask: Tensor | None = None,
    order: Order = 2,
    backend: Backend = "auto",
    likelihood: bool = False,
) -> Moments:
    """As `moments`, with the softmax of `scores` as assignments; `likelihood` asks for their log-sum-exp too."""
    with exact(descriptors.device):
        terms = [term for term in (scores.bias[:, None], scores.linear, scores.quadratic) if term is not None]
        packed = torch.cat([term.to(working(descriptors)) for term in terms], dim=1)
        chosen = _chosen(backend, descriptors)
        return _unpacked(order, *chosen.mixture_moments(descriptors, packed, centre.detach(), mask, order, likelihood))


def _unpacked(order: Order, sums: Tensor, likelihood: Tensor | None = None) -> Moments:
    mass, *parts = sums.split([1] + [(sums.shape[-1] - 1) // order] * order, -1)
    return Moments(mass.squeeze(-1), parts[0], parts[1] if order == 2 else None, likelihood)


def _chosen(backend: Backend, descriptors: Tensor) -> Any:
    """The module that does the work. "auto" will take the kernels once benchmarks/gpu.py has shown them faster."""
    if backend not in ("auto", "matmul", "triton"):
        raise PatchNetError(f"backend must be 'auto', 'matmul' or 'triton', not {backend!r}.")
    if backend == "triton" and descriptors.dtype == torch.float64:
        raise PatchNetError("The Triton kernels sum in float32; use backend='matmul' for float64.")
    if backend != "triton" or torch.compiler.is_exporting():
        return plain
    from patchnet.ops import fused

    return fused
