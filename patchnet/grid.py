"""Patch geometry: where the boxes lie, and resizing and window pooling as two small matrix products."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchnet.errors import PatchNetError

MOST_PATCHES = 100_000
MOST_PIXELS = 4096


@dataclass(frozen=True)
class PatchGrid:
    """Square patches of an image that is squashed to a square.

    Patches are ordered by size, then plain before mirrored, then by row and column.

    Args:
        image_size: Side of the squashed image, in pixels.
        sizes: Sides of the patches.
        positions: Patches of each size along each side, from edge to edge.
        mirror: Add each patch's mirror image.
    """

    image_size: int = 256
    sizes: tuple[int, ...] = (64, 128, 192)
    positions: int = 10
    mirror: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(self.sizes))
        if not 8 <= self.image_size <= MOST_PIXELS:
            raise PatchNetError(f"image_size must be 8 to {MOST_PIXELS}, not {self.image_size}.")
        if len(set(self.sizes)) != len(self.sizes) or not self.sizes:
            raise PatchNetError(f"Give one or more patch sizes, each once, not {self.sizes}.")
        if min(self.sizes) < 1 or max(self.sizes) > self.image_size:
            raise PatchNetError(f"Patch sizes must be 1 to image_size ({self.image_size}), not {self.sizes}.")
        if self.positions < 1 or len(self) > MOST_PATCHES:
            raise PatchNetError(f"positions must give 1 to {MOST_PATCHES} patches an image, not {self.positions}.")

    def __len__(self) -> int:
        return len(self.sizes) * len(self.flips) * self.positions**2

    @property
    def flips(self) -> tuple[bool, ...]:
        return (False, True) if self.mirror else (False,)

    def offsets(self, size: int) -> list[int]:
        """Where the patches of one size start along a side."""
        room = self.image_size - size
        return (
            [round(i * room / (self.positions - 1)) for i in range(self.positions)]
            if self.positions > 1
            else [room // 2]
        )

    @property
    def boxes(self) -> Tensor:
        """(N, 4): left, top, right, bottom. A mirrored patch has the box of its plain twin."""
        return torch.tensor(
            [
                (left, top, left + size, top + size)
                for size in self.sizes
                for _ in self.flips
                for top in self.offsets(size)
                for left in self.offsets(size)
            ]
        )

    def window_weights(self, size: int, cells: int, bins: int, mirrored: bool, like: Tensor) -> Tensor:
        """(positions·bins, cells): the share of each of a map's cells in each of `bins` parts of each window."""
        offsets = [self.image_size - size - start if mirrored else start for start in self.offsets(size)]
        scale = cells / self.image_size
        starts = [(start + part * size / bins) * scale for start in offsets for part in range(bins)]
        low = torch.tensor(starts, device=like.device, dtype=torch.float32)[:, None]
        edges = torch.arange(cells, device=like.device, dtype=torch.float32)
        overlap = (torch.minimum(low + size / bins * scale, edges + 1) - torch.maximum(low, edges)).clamp_min(0)
        return (overlap / overlap.sum(1, keepdim=True)).to(like.dtype)


def resize(images: Tensor, size: int) -> Tensor:
    """Antialiased bilinear resizing of (..., H, W) to (..., size, size), in a form that every exporter takes."""
    if images.shape[-2:] == (size, size):
        return images
    return _triangle(images.shape[-2], size, images) @ images @ _triangle(images.shape[-1], size, images).T


def _triangle(source: int, target: int, like: Tensor) -> Tensor:
    scale = source / target
    centres = (torch.arange(target, device=like.device, dtype=torch.float32)[:, None] + 0.5) * scale
    pixels = torch.arange(source, device=like.device, dtype=torch.float32) + 0.5
    weights = (1 - (pixels - centres).abs() / max(scale, 1.0)).clamp_min(0)
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)
