"""Float32 products on an x86 CPU through oneDNN.

PyTorch sends them to MKL, which runs at half of oneDNN's rate on AMD processors. The operator used here is the one that
TorchInductor emits for a linear layer. It has no gradient of its own.
"""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

AVAILABLE = platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
LEAST_WORK = 1 << 22  # multiplications; below this the call costs more than it saves


def suits(left: Tensor, right: Tensor) -> bool:
    """Whether `matmul` takes these: (..., M, K) by (K, N), or equal batches of matrices."""
    if not (AVAILABLE and left.is_cpu and left.dtype == right.dtype == torch.float32 and left.ndim >= 2):
        return False
    if right.ndim == 2:
        return left.numel() * right.shape[1] >= LEAST_WORK
    paired = left.ndim == right.ndim == 3 and len(left) == len(right) > 0
    return paired and left.shape[1] * right[0].numel() >= LEAST_WORK


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.ndim == 3:
        products = [matmul(*pair) for pair in zip(left, right)]
        return products[0][None] if len(products) == 1 else torch.stack(products)
    # The operator copies a transposed left factor, but reads a right one in either order.
    if left.ndim == 2 and not left.is_contiguous() and left.T.is_contiguous() and right.numel() < left.numel() // 2:
        return _linear(right.T, left, None).T
    return _linear(left, right.T, None)


def linear_layers(like: Tensor) -> AbstractContextManager[Any]:
    """A context in which a network's linear layers take this way, if it runs on `like` without gradients."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return nullcontext()
    return _LinearLayers() if AVAILABLE and like.is_cpu and not torch.is_autocast_enabled("cpu") else nullcontext()


class _LinearLayers(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and suits(args[0], args[1].T):
            return _linear(*args)
        return func(*args, **(kwargs or {}))


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
