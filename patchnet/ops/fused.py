"""The Triton kernels as differentiable `torch.library` operations.

An operation cannot return None, so a result that was not asked for is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from patchnet.ops.launch import Launcher
from patchnet.ops.types import Moments, Order, Scores


def moments(descriptors: Tensor, assignments: Tensor, centre: Tensor, mask: Tensor | None, order: Order) -> Moments:
    mass, first, second = given(descriptors, assignments, centre.float(), mask, order)
    return Moments(mass, first, second if order == 2 else None)


def mixture_moments(descriptors: Tensor, scores: Scores, centre: Tensor, mask: Tensor | None, order: Order) -> Moments:
    quadratic = None if scores.quadratic is None else scores.quadratic.float()
    mass, first, second, evidence = mixture(
        descriptors, scores.bias.float(), scores.linear.float(), quadratic, centre.float(), mask, order
    )
    return Moments(mass, first, second if order == 2 else None, evidence.sum(1))


@torch.library.custom_op("patchnet::moments", mutates_args=())
def given(x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, order: int) -> tuple[Tensor, Tensor, Tensor]:
    return Launcher(x, q.shape[-1], Q=q, CENTRE=centre, MASK=mask).per_codeword(order == 2)


@torch.library.custom_op("patchnet::moments_backward", mutates_args=())
def given_backward(
    x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, g0: Tensor, g1: Tensor, g2: Tensor | None, for_q: bool
) -> tuple[Tensor, Tensor]:
    dq = q.new_empty(q.shape if for_q else 0)
    launcher = Launcher(x, q.shape[-1], Q=q, CENTRE=centre, MASK=mask, G0=g0, G1=g1, G2=g2)
    return launcher.input_gradients(dq if for_q else None), dq


@torch.library.custom_op("patchnet::mixture_moments", mutates_args=())
def mixture(
    x: Tensor, w0: Tensor, w1: Tensor, w2: Tensor | None, centre: Tensor, mask: Tensor | None, order: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    launcher = Launcher(x, len(w0), W0=w0, W1=w1, W2=w2, CENTRE=centre, MASK=mask)
    evidence = launcher.inputs["EVIDENCE"] = launcher.per_patch()
    return *launcher.per_codeword(order == 2), evidence


@torch.library.custom_op("patchnet::mixture_moments_backward", mutates_args=())
def mixture_backward(
    x: Tensor, w0: Tensor, w1: Tensor, w2: Tensor | None, centre: Tensor, mask: Tensor | None, evidence: Tensor,
    g0: Tensor, g1: Tensor, g2: Tensor | None, g_evidence: Tensor, for_x: bool, for_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    launcher = Launcher(
        x, len(w0), W0=w0, W1=w1, W2=w2, CENTRE=centre, MASK=mask, EVIDENCE=evidence, G0=g0, G1=g1, G2=g2
    )
    # A score's gradient is q·(dq − Σq·dq + d evidence): all but dq is one number per patch.
    launcher.inputs["BASELINE"] = launcher.per_patch().sub_(g_evidence)
    dx = launcher.input_gradients() if for_x else x.new_empty(0)
    if not for_scores:
        return dx, w0.new_empty(0), w0.new_empty(0), w0.new_empty(0)
    d0, d1, d2 = launcher.per_codeword(w2 is not None)
    return dx, d0.sum(0), d1.sum(0), d2.sum(0)


def _floats(like: Tensor, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _moment_shapes(x: Tensor, codewords: int, order: int) -> list[tuple[int, ...]]:
    bags, _, width = x.shape
    return [(bags, codewords), (bags, codewords, width), (bags, codewords, width * (order - 1))]


@given.register_fake
def _(x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, order: int) -> tuple[Tensor, ...]:
    return _floats(x, *_moment_shapes(x, q.shape[-1], order))


@given_backward.register_fake
def _(x: Tensor, q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), q.new_empty(q.shape if rest[-1] else 0)


@mixture.register_fake
def _(x: Tensor, w0: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _floats(x, *_moment_shapes(x, w0.shape[0], rest[-1]), tuple(x.shape[:2]))


@mixture_backward.register_fake
def _(x: Tensor, w0: Tensor, w1: Tensor, w2: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    for_x, for_scores = rest[-2:]
    shapes = [shape[1:] if for_scores else (0,) for shape in _moment_shapes(x, w0.shape[0], 1 if w2 is None else 2)]
    return x.new_empty(x.shape if for_x else 0), *_floats(x, *shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.order = inputs
    ctx.save_for_backward(*tensors, *output[3:])


def _given_gradients(ctx: Any, g0: Tensor, g1: Tensor, g2: Tensor) -> tuple[Tensor | None, ...]:
    for_q = ctx.needs_input_grad[1]
    dx, dq = given_backward(*ctx.saved_tensors, g0, g1, g2 if ctx.order == 2 else None, for_q)
    return dx, dq if for_q else None, None, None, None


def _mixture_gradients(ctx: Any, g0: Tensor, g1: Tensor, g2: Tensor, g_evidence: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad[:4]
    gradients = mixture_backward(
        *ctx.saved_tensors, g0, g1, g2 if ctx.order == 2 else None, g_evidence, needed[0], any(needed[1:])
    )
    return *(gradient if need else None for gradient, need in zip(gradients, needed)), None, None, None


given.register_autograd(_given_gradients, setup_context=_save)
mixture.register_autograd(_mixture_gradients, setup_context=_save)
