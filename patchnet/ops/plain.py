"""The moments as matrix products with the powers [1, x, x²], for every device and for export.

Scores are (K, 1 + D or 1 + 2D), and the results are the moments (B, K, 1 + order·D) and, if asked for, the likelihood.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from patchnet.ops.precision import product, working
from patchnet.ops.types import Order

# Elements of one N x K block. On a CPU a block should stay in cache; elsewhere this only bounds memory.
CPU_BLOCK = 1 << 19
DEVICE_BLOCK = 1 << 27
# Smaller posteriors count as zero on a CPU: they could be skipped, or else would make slow subnormal products.
NEGLIGIBLE = 1e-16
# With at most this share of the assignments above zero, and rows this wide, adding rows beats a matrix product.
SPARSE_SHARE, SPARSE_WIDTH = 0.08, 96


def moments(
    descriptors: Tensor, assignments: Tensor, centre: Tensor, mask: Tensor | None, order: Order
) -> list[Tensor]:
    def block(x: Tensor, keep: Tensor | None, q: Tensor) -> list[Tensor]:
        powers = _powers(x, centre, keep, order)
        return [_weighted_sums(_masked(q.to(powers.dtype), keep).mT, powers)]

    return _in_blocks(block, assignments.shape[-1], descriptors, mask, assignments)


def mixture_moments(
    descriptors: Tensor, scores: Tensor, centre: Tensor, mask: Tensor | None, order: Order, likelihood: bool
) -> list[Tensor]:
    summed = 1 + order * descriptors.shape[-1]

    def block(x: Tensor, keep: Tensor | None) -> list[Tensor]:
        powers = _powers(x, centre, keep, 2 if scores.shape[1] > summed else order)
        scored = powers[..., : scores.shape[1]]
        # A CPU gets (B, K, N), which the second product reads without a copy; a GPU's softmax likes (B, N, K).
        axis = 1 if x.is_cpu else 2
        joint = product(scores.expand(x.shape[0], -1, -1), scored.mT) if x.is_cpu else product(scored, scores.mT)
        peaks = joint.amax(axis) if likelihood else joint
        in_place = x.is_cpu and not (joint.requires_grad or torch.compiler.is_compiling())
        posteriors = torch.softmax(joint, axis, out=joint) if in_place else joint.softmax(axis)
        if x.is_cpu:
            posteriors = torch.nn.functional.threshold(posteriors, NEGLIGIBLE, 0.0, in_place)
        sums = _weighted_sums(posteriors.movedim(axis, 1), powers[..., :summed])  # a masked patch's powers are zero
        if not likelihood:
            return [sums]
        # The log-sum-exp, read off the largest posterior instead of paying for a second round of exponentials.
        evidence = peaks - posteriors.amax(axis).log()
        return [sums, _masked(evidence[..., None], keep).sum((1, 2))]

    return _in_blocks(block, len(scores), descriptors, mask)


def _weighted_sums(assignments: Tensor, powers: Tensor) -> Tensor:
    """(B, K, N) by (B, N, W). Among wide descriptors, each patch tends to fall to one or two codewords."""
    (bags, codewords, patches), width = assignments.shape, powers.shape[2]
    recorded = torch.compiler.is_compiling() or assignments.requires_grad or powers.requires_grad
    if recorded or not powers.is_cpu or width < SPARSE_WIDTH:
        return product(assignments, powers)
    sample = assignments[..., :16]
    if sample.count_nonzero() >= SPARSE_SHARE * sample.numel():
        return product(assignments, powers)
    bag, codeword, patch = assignments.nonzero(as_tuple=True)
    starts = torch.searchsorted(bag * codewords + codeword, torch.arange(bags * codewords))
    sums = torch.nn.functional.embedding_bag(
        bag * patches + patch,
        powers.flatten(0, 1),
        starts,
        mode="sum",
        per_sample_weights=assignments[bag, codeword, patch],
    )
    return sums.view(bags, codewords, width)


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask[..., None], values, 0)


def _powers(descriptors: Tensor, centre: Tensor, mask: Tensor | None, order: Order) -> Tensor:
    dtype, width = working(descriptors), descriptors.shape[-1]
    if mask is None and not (torch.compiler.is_compiling() or (torch.is_grad_enabled() and descriptors.requires_grad)):
        powers = descriptors.new_empty(*descriptors.shape[:-1], 1 + order * width, dtype=dtype)  # filled without a copy
        powers[..., 0] = 1
        x = torch.sub(descriptors.detach(), centre.to(dtype), out=powers[..., 1 : 1 + width])
        if order == 2:
            torch.mul(x, x, out=powers[..., 1 + width :])
        return powers
    x = _masked(descriptors.to(dtype) - centre.to(dtype), mask)
    ones = _masked(torch.ones_like(x[..., :1]), mask)
    return torch.cat([ones, x, x * x] if order == 2 else [ones, x], dim=-1)


def _in_blocks(block: Callable[..., list[Tensor]], codewords: int, x: Tensor, *others: Tensor | None) -> list[Tensor]:
    """Run `block` on pieces of (B, N, ...) tensors; its results are added over patches and joined over images."""
    if torch.compiler.is_compiling():
        return block(x, *others)
    rows = max(512, (CPU_BLOCK if x.device.type == "cpu" else DEVICE_BLOCK) // max(codewords, x.shape[-1]))
    rows = rows // 32 * 32 + 16  # with a power of two, a column's elements would compete for one cache set
    if x.shape[0] * x.shape[1] <= rows:
        return block(x, *others)

    def pieces(tensors: tuple[Tensor | None, ...], size: int, dim: int) -> list[tuple[Tensor | None, ...]]:
        count = -(-x.shape[dim] // size)
        return list(zip(*([None] * count if t is None else t.split(size, dim) for t in tensors)))

    groups = []
    for images in pieces((x, *others), max(1, rows // x.shape[1]), 0):
        first, *rest = pieces(images, rows, 1)
        sums = block(*first)
        for patches in rest:
            sums = [old + new for old, new in zip(sums, block(*patches))]
        groups.append(sums)
    return [torch.cat(parts) for parts in zip(*groups)] if len(groups) > 1 else groups[0]
