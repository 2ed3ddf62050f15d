"""Float32 accuracy whatever the user's precision settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from patchnet.ops import onednn


def working(tensor: Tensor) -> torch.dtype:
    """The type that sums of `tensor` are kept in."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widest(device: torch.device) -> torch.dtype:
    """Float64 for small, delicate terms, where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def exact(device: torch.device) -> AbstractContextManager[Any]:
    """A context without autocast."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` at float32 accuracy, forward and backward, even where TF32 products are allowed."""
    if left.dtype != torch.float32 or torch.compiler.is_exporting():
        return left @ right
    if torch.compiler.is_compiling():
        # A graph cannot read the setting, so it calls the operation that reads it at run time.
        return _traced_product(left, right) if left.is_cuda else left @ right
    # Autograd's own backward would follow whatever autocast is on when it runs.
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    return _Product.apply(left, right) if needs_gradient else _product(left, right)


def split_product(left: Tensor, right: Tensor) -> Tensor:
    """Three TF32 products that add up to a float32 one: each factor is a high part, exact in TF32, plus a rest."""
    left_high, right_high = _high_part(left), _high_part(right)
    return (left - left_high) @ right_high + left_high @ (right - right_high) + left_high @ right_high


def _high_part(tensor: Tensor) -> Tensor:
    # Round away the 13 mantissa bits that TF32 lacks.
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _is_reduced(device: torch.device) -> bool:
    backends: Any = torch.backends
    if device.type == "cpu":
        return backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")
    return device.type == "cuda" and backends.cuda.matmul.fp32_precision == "tf32"


def _product(left: Tensor, right: Tensor) -> Tensor:
    if _is_reduced(left.device):
        return split_product(left, right) if left.is_cuda else (left.double() @ right.double()).float()
    return onednn.matmul(left, right) if onednn.suits(left, right) else left @ right


class _Product(torch.autograd.Function):
    """For eager calls. Calling the operation below instead would import the compiler, which takes seconds."""

    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        with exact(left.device):
            return _product(left, right)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return _gradients(ctx, grad, _Product.apply)


@torch.library.custom_op("patchnet::product", mutates_args=())
def _traced_product(left: Tensor, right: Tensor) -> Tensor:
    return _Product.forward(left, right).contiguous()


def _gradients(ctx: Any, grad: Tensor, multiply: Callable[..., Tensor]) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    for_left, for_right = ctx.needs_input_grad
    return (
        multiply(grad, right.mT).sum_to_size(left.shape) if for_left else None,
        multiply(left.mT, grad).sum_to_size(right.shape) if for_right else None,
    )


_traced_product.register_fake(lambda left, right: (left @ right).contiguous())
_traced_product.register_autograd(partial(_gradients, multiply=_traced_product), setup_context=_Product.setup_context)
