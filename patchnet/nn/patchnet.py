"""A network applied to every box of a grid."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError
from patchnet.grid import MOST_PIXELS, PatchGrid, resize
from patchnet.images import unit_range
from patchnet.nn.zoo import load_backbone
from patchnet.settings import Network

# Input pixels in one call of the network: what suits a CPU's caches, and what fills a GPU.
CPU_PIXELS = 8 * 224**2
DEVICE_PIXELS = 256 * 224**2


class Bag(NamedTuple):
    descriptors: Tensor  # (B, N, D)
    logits: Tensor  # (B, N, S)
    boxes: Tensor  # (N, 4)


class View(NamedTuple):
    """One pass of the network over an image or, if `crop` gives their size, over each of its patches."""

    resolution: int
    mirrored: bool = False
    crop: int = 0


class Source(NamedTuple):
    """A set of descriptors that a network gives."""

    region: Literal["patches", "whole", "cells"]
    sizes: tuple[int, ...]
    block: int
    logits: bool = False


class PatchNet(nn.Module):
    """Descriptors and logits for the patches of RGB images in [0, 1]. It starts in eval mode.

    By default the image is resized once for each patch size, and each patch is a window pooled from that feature map.
    `settings.Network` describes the arguments; `backbone` may also be a module of your own.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] | nn.Module = Network.backbone,
        *,
        pretrained: bool = Network.pretrained,
        weights: str | os.PathLike[str] | None = None,
        resolution: int = Network.resolution,
        patch_resolution: int | None = Network.patch_resolution,
        crops: bool = Network.crops,
        depth: int = Network.depth,
    ) -> None:
        super().__init__()
        settings = Network("", False, None, resolution, patch_resolution, crops, depth)
        source = backbone if isinstance(backbone, nn.Module) else os.fspath(backbone)
        self.backbone = load_backbone(source, pretrained, None if weights is None else os.fspath(weights), resolution)
        self.settings = replace(settings, backbone=self.backbone.origin.architecture or "own")
        self.eval()

    def forward(self, images: Tensor, grid: PatchGrid | None = None) -> Bag:
        grid = grid or PatchGrid()
        reading = Reading(self, grid, square(images, grid))
        source = Source("patches", grid.sizes, self.last)
        return Bag(reading.read(source), reading.read(source._replace(logits=True)), grid.boxes.to(images.device))

    @property
    def last(self) -> int:
        return self.backbone.depth - 1

    def block_at(self, layer: float) -> int:
        return max(0, round(layer * self.backbone.depth) - 1)

    def width(self, source: Source) -> int:
        if source.logits:
            return self.backbone.classes
        if source.block != self.last or source.region == "cells":
            return self.backbone.block_width(source.block)
        return self.backbone.whole_width if source.region == "whole" else self.backbone.width

    def view(self, grid: PatchGrid, size: int | None = None, mirrored: bool = False) -> View:
        """The pass that serves patches of `size`, or the whole image."""
        wanted, patch = self.settings.resolution, self.settings.patch_resolution
        cropped = size is not None and self.settings.crops
        if size is not None and patch is not None:
            wanted = patch if cropped else round(grid.image_size * patch / size)
        if wanted > MOST_PIXELS:
            raise PatchNetError(f"Patches of {size} need the image at {wanted} pixels; lower patch_resolution.")
        # A whole number of cells makes the map cover the image evenly, so boxes agree between networks.
        stride = self.backbone.stride if self.backbone.tokens or (size is not None and patch and not cropped) else 1
        return View(max(1, round(wanted / stride)) * stride, mirrored, size if size and cropped else 0)

    def views(self, grid: PatchGrid, source: Source) -> list[tuple[int, View]]:
        """Each patch size of `source` with the pass that serves it, in the grid's order."""
        if source.region != "patches":
            return [(grid.image_size, self.view(grid))]
        return [(size, self.view(grid, size, flip)) for size in source.sizes for flip in grid.flips]


def square(images: Tensor, grid: PatchGrid) -> Tensor:
    """Bytes or floats (B, 3, H, W) as floats at the grid's size."""
    if images.ndim != 4:
        raise PatchNetError(f"Images must be a batch (B, 3, H, W), not {tuple(images.shape)}; add [None] for one.")
    return resize(unit_range(images), grid.image_size)


class Reading:
    """One network's work on one batch. Each pass runs once, from the deepest output that is `known` already.

    A pass gives each block's output; a pass over crops gives pooled descriptors (B, positions², D) instead.
    """

    def __init__(
        self,
        network: PatchNet,
        grid: PatchGrid,
        images: Tensor | None,
        known: dict[tuple[View, int], Tensor] | None = None,
        keep: tuple[int, ...] = (),
    ) -> None:
        self.network, self.backbone, self.grid, self.images, self.keep = network, network.backbone, grid, images, keep
        self.known = dict(known or {})
        self.sources: dict[Source, Tensor] = {}

    def read(self, source: Source) -> Tensor:
        """(B, n, D)"""
        if source not in self.sources:
            self.sources[source] = self._read(source)
        return self.sources[source]

    def output(self, view: View, block: int) -> Tensor:
        if (view, block) not in self.known:
            outputs = self._over_crops(view, block) if view.crop else self._over_image(view, block)
            self.known.update({(view, index): output for index, output in outputs.items()})
        return self.known[view, block]

    def _read(self, source: Source) -> Tensor:
        views = self.network.views(self.grid, source)
        if source.region == "patches":
            if source.logits:
                return self.backbone.classify(self.read(source._replace(logits=False)))
            return torch.cat([self._patches(size, view, source.block) for size, view in views], dim=1)
        features = self.output(views[0][1], source.block)
        if source.region == "cells":
            return self._map(features, source.block).flatten(1, 2)
        if source.block == self.network.last and not source.logits:
            return self.backbone.embed_whole(features)[:, None]
        pooled = self._pooled(features, source.block)
        return (self.backbone.classify(pooled) if source.logits else pooled)[:, None]

    def _map(self, features: Tensor, block: int) -> Tensor:
        cells = self.backbone.as_map(features)
        # A transformer's last block ends in a norm; without one, a few huge tokens would swamp every window.
        is_raw = block != self.network.last and (self.backbone.tokens or self.backbone.channels_last)
        return nn.functional.layer_norm(cells, cells.shape[-1:]) if is_raw else cells

    def _pooled(self, features: Tensor, block: int) -> Tensor:
        return self.backbone.embed(features) if block == self.network.last else self._map(features, block).mean((1, 2))

    def _patches(self, size: int, view: View, block: int) -> Tensor:
        if view.crop:
            return self.output(view, block)
        cells = self._map(self.output(view, block), block)  # (B, h, w, channels)
        _, height, width, channels = cells.shape
        side, bins = self.grid.positions, self.backbone.bins if block == self.network.last else 1
        rows = self.grid.window_weights(size, height, bins, False, cells) @ cells.flatten(2)
        windows = self.grid.window_weights(size, width, bins, view.mirrored, cells) @ rows.unflatten(2, (width, -1))
        if block != self.network.last:
            return windows.flatten(1, 2)
        windows = windows.reshape(-1, side, bins, side, bins, channels).transpose(2, 3).flatten(0, 2)
        return self.backbone.embed_windows(windows).unflatten(0, (-1, side * side))

    def _over_image(self, view: View, block: int) -> dict[int, Tensor]:
        start = max([0] + [index + 1 for seen, index in self.known if seen == view and index < block])

        def run(x: Tensor) -> dict[int, Tensor]:
            x = x if start else resize(x.flip(-1) if view.mirrored else x, view.resolution)
            return self.backbone.run(x, start, block + 1, self.keep)

        return _in_chunks(run, self.known[view, start - 1] if start else self._images(), view.resolution**2)

    def _over_crops(self, view: View, block: int) -> dict[int, Tensor]:
        offsets, size = self.grid.offsets(view.crop), view.crop

        def run(crops: Tensor) -> dict[int, Tensor]:
            crops = resize(crops.flip(-1) if view.mirrored else crops, view.resolution)
            outputs = self.backbone.run(crops, 0, max((block, *self.keep)) + 1, (block, *self.keep))
            return {index: self._pooled(output, index) for index, output in outputs.items()}

        def cut(images: Tensor) -> dict[int, Tensor]:
            crops = torch.stack([images[..., y : y + size, x : x + size] for y in offsets for x in offsets], dim=1)
            pooled = _in_chunks(run, crops.flatten(0, 1), view.resolution**2)
            return {index: output.unflatten(0, (-1, len(offsets) ** 2)) for index, output in pooled.items()}

        return _in_chunks(cut, self._images(), len(offsets) ** 2 * view.resolution**2 // 4)

    def _images(self) -> Tensor:
        assert self.images is not None, "an output that was not cached needs the images"
        return self.images


def _in_chunks(run: Callable[[Tensor], dict[int, Tensor]], batch: Tensor, pixels: int) -> dict[int, Tensor]:
    """`run` on as many items of `pixels` each as the device takes at once."""
    items = max(1, (CPU_PIXELS if batch.device.type == "cpu" else DEVICE_PIXELS) // pixels)
    if torch.compiler.is_compiling() or len(batch) <= items:
        return run(batch)
    parts = [run(chunk) for chunk in batch.split(items)]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
