"""The Triton kernels as differentiable `torch.library` operations, which take and give what `plain` does.

An operation cannot return None, so a result that was not asked for is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from patchnet.ops import plain
from patchnet.ops.launch import BACKWARD, FORWARD, Launcher
from patchnet.ops.precision import exact
from patchnet.ops.types import Order


def moments(
    descriptors: Tensor, assignments: Tensor, centre: Tensor, mask: Tensor | None, order: Order
) -> list[Tensor]:
    return [given(descriptors, assignments, centre.float(), mask, order)]


def mixture_moments(
    descriptors: Tensor, scores: Tensor, centre: Tensor, mask: Tensor | None, order: Order, likelihood: bool
) -> list[Tensor]:
    return list(mixture(descriptors, scores, centre.float(), mask, order)[: 1 + likelihood])


@torch.library.custom_op("patchnet::moments", mutates_args=())
def given(x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, order: int) -> Tensor:
    return Launcher(x, centre, mask, q.shape[-1], order, FORWARD).per_codeword(order, Q=q).sum(1)


@torch.library.custom_op("patchnet::moments_backward", mutates_args=())
def given_backward(
    x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, gradients: Tensor, for_x: bool, for_q: bool
) -> tuple[Tensor, Tensor]:
    launcher = Launcher(x, centre, mask, q.shape[-1], _order(x, gradients), BACKWARD)
    split = launcher.split(gradients)
    return (
        launcher.per_descriptor(split, None, Q=q) if for_x else x.new_empty(0),
        launcher.per_patch(gradients, split, q.new_empty(q.shape)) if for_q else q.new_empty(0),
    )


@torch.library.custom_op("patchnet::mixture_moments", mutates_args=())
def mixture(
    x: Tensor, scores: Tensor, centre: Tensor, mask: Tensor | None, order: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The moments and the likelihood; and, for the backward pass, each patch's scores and their log-sum-exp."""
    launcher = Launcher(x, centre, mask, len(scores), max(order, _order(x, scores)), FORWARD)
    joint, evidence = launcher.empty(*x.shape[:2], len(scores)), launcher.empty(*x.shape[:2])
    launcher.per_patch(scores, launcher.split(scores), joint, TOTAL=evidence)
    return launcher.per_codeword(order, Q=joint, EVIDENCE=evidence).sum(1), evidence.sum(1), joint, evidence


@torch.library.custom_op("patchnet::mixture_moments_backward", mutates_args=())
def mixture_backward(
    x: Tensor, scores: Tensor, centre: Tensor, mask: Tensor | None, joint: Tensor, evidence: Tensor,
    gradients: Tensor, of_likelihood: Tensor | None, for_x: bool, for_scores: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    launcher = Launcher(x, centre, mask, len(scores), max(_order(x, gradients), _order(x, scores)), BACKWARD)
    split, slopes, baseline = launcher.split(gradients), torch.empty_like(joint), torch.empty_like(evidence)
    # A score's gradient is q·(dq − Σq·dq + d likelihood): all but the slope dq is one number per patch.
    launcher.per_patch(gradients, split, slopes, Q=joint, EVIDENCE=evidence, TOTAL=baseline)
    if of_likelihood is not None:
        baseline -= of_likelihood[:, None]
    weights = {"Q": joint, "EVIDENCE": evidence, "SLOPES": slopes, "BASELINE": baseline}
    return (
        launcher.per_descriptor(split, launcher.split(scores), **weights) if for_x else x.new_empty(0),
        launcher.per_codeword(_order(x, scores), **weights).sum((0, 1)) if for_scores else scores.new_empty(0),
    )


def _order(x: Tensor, polynomial: Tensor) -> int:
    return (polynomial.shape[-1] - 1) // x.shape[-1]


@given.register_fake
def _(x: Tensor, q: Tensor, centre: Tensor, mask: Tensor | None, order: int) -> Tensor:
    return centre.new_empty(x.shape[0], q.shape[-1], 1 + order * x.shape[-1])


@mixture.register_fake
def _(x: Tensor, scores: Tensor, centre: Tensor, mask: Tensor | None, order: int) -> tuple[Tensor, ...]:
    (bags, patches, width), codewords = x.shape, scores.shape[0]
    shapes = (bags, codewords, 1 + order * width), (bags,), (bags, patches, codewords), (bags, patches)
    return tuple(map(centre.new_empty, shapes))


@given_backward.register_fake
@mixture_backward.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape if needed else 0) for x, needed in zip(inputs[:2], inputs[-2:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    *tensors, ctx.order = inputs
    kept = () if isinstance(output, Tensor) else output[2:]
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *kept)


def _gradients(ctx: Any, of_sums: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:2]
    if of_sums is None:
        of_sums = saved[2].new_zeros(len(saved[0]), len(saved[1]), 1 + ctx.order * len(saved[2]))
    if torch.is_grad_enabled():
        found = _differentiable(saved[:4], ctx.order, needed, of_sums, *others[:1])
    else:
        found = (mixture_backward if others else given_backward)(*saved, of_sums, *others[:1], *needed)
    return *(gradient if need else None for gradient, need in zip(found, needed)), None, None, None


def _differentiable(inputs: Any, order: Order, needed: tuple[bool, ...], *slopes: Tensor | None) -> list[Tensor | None]:
    """Gradients that can be differentiated again, by way of the matrix products."""
    # Views keep apart the two inputs' gradients, should one input have been computed from the other.
    x, other = (one.view_as(one) for one in inputs[:2])
    with exact(x.device):
        arguments = x, other, inputs[2], inputs[3], order
        outputs = plain.mixture_moments(*arguments, True) if slopes[1:] else plain.moments(*arguments)
    used = {output: slope for output, slope in zip(outputs, slopes) if slope is not None}
    wanted = [one for one, need in zip((x, other), needed) if need]
    found = iter(torch.autograd.grad(list(used), wanted, list(used.values()), create_graph=True))
    return [next(found) if need else None for need in needed]


given.register_autograd(_gradients, setup_context=_save)
mixture.register_autograd(_gradients, setup_context=_save)
