"""Patch geometry: where the boxes lie, and resizing and window pooling as two small matrix products."""

import torch
from torch import Tensor

from patchnet.settings import Grid


class PatchGrid(Grid):
    """The patches that `settings.Grid` describes, ordered by size, then plain before mirrored, then row and column."""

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
        # Computed on the device, as copying a list there would make the host wait.
        steps = torch.arange(self.positions, device=like.device, dtype=torch.float32)
        room, scale = self.image_size - size, cells / self.image_size
        offsets = (steps * room / (self.positions - 1)).round() if self.positions > 1 else steps + room // 2
        parts = torch.arange(bins, device=like.device, dtype=torch.float32) * (size / bins)
        low = (((room - offsets if mirrored else offsets)[:, None] + parts) * scale).view(-1, 1)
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
