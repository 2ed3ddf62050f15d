"""Random patches for weak supervision, cut and augmented in one batched call on the images' device."""

import torch
from torch import Tensor

from patchnet.grid import resize
from patchnet.images import unit_range
from patchnet.settings import Patches


class RandomPatches(Patches):
    """Cuts the patches that `settings.Patches` describes."""

    def __call__(self, images: Tensor, training: bool = True) -> Tensor:
        """Images (B, 3, H, W) to patches (B, P, 3, resolution, resolution) in [0, 1].

        In training P is `count`; otherwise the patches are the four corners and the centre, at the middle size.
        """
        if training:
            return self.drawn(images)[0]
        side = sorted(self.sizes)[len(self.sizes) // 2] / self.image_size
        places = torch.tensor([[0.0, 0], [-1, -1], [1, -1], [-1, 1], [1, 1]]).to(images.device, non_blocking=True)
        places = places[: 1 if side == 1 else 5].expand(len(images), -1, -1)
        return self._cut(images, places * (1 - side), torch.full_like(places, side))

    def drawn(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Random patches, and their centres and extents as `_cut` takes them. A mirrored one has a negative width."""
        draws = torch.rand(len(images), self.count, 7, device=images.device)
        sizes = torch.tensor(self.sizes).to(images.device, non_blocking=True) / self.image_size
        sides = sizes[(draws[..., :1] * len(sizes)).long().clamp_max(len(sizes) - 1)]
        across = torch.where(draws[..., 1:2] < 0.5, -sides, sides) if self.mirror else sides
        centres, extents = (2 * draws[..., 2:4] - 1) * (1 - sides), torch.cat([across, sides], dim=-1)
        patches = self._cut(images, centres, extents)
        patches = _jittered(patches, 1 + self.jitter * (2 * draws[..., 4:] - 1)) if self.jitter else patches
        return patches, centres, extents

    @classmethod
    def nearly_whole(cls, side: int, resolution: int, jitter: float = 0.0) -> "RandomPatches":
        """One crop of three quarters of the side or more, as in ordinary fine-tuning."""
        return cls(side, tuple(range(side * 3 // 4, side + 1)), 1, resolution, jitter=jitter)

    def _cut(self, images: Tensor, centres: Tensor, extents: Tensor) -> Tensor:
        """`centres` and `extents` are (B, P, 2), as x and y in grid_sample's [-1, 1]."""
        images, side = unit_range(images).float(), self.resolution
        if max(images.shape[-2:]) > self.image_size:
            images = resize(images, self.image_size)
        steps = (torch.arange(side, device=images.device) + 0.5) * (2 / side) - 1
        x, y = (centres[..., None] + extents[..., None] * steps).unbind(2)  # (B, P, side)
        grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), dim=-1).flatten(1, 2)
        cut = torch.nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return cut.unflatten(2, (-1, side)).transpose(1, 2)


def _jittered(patches: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors[..., None, None, None].unbind(2)
    grey = patches.mean(2, keepdim=True)
    patches = torch.lerp(grey.mean((3, 4), keepdim=True), torch.lerp(grey, patches, saturation), contrast)
    return patches.mul_(brightness).clamp_(0, 1)
