"""A network applied to every box of a grid."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from patchnet.backbones import load_backbone
from patchnet.backbones.image_text import ImageTextBackbone
from patchnet.backbones.open_clip_models import embed_texts
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid, resize
from patchnet.images import unit_range
from patchnet.settings import Cache, Network
from patchnet.settings.model import MOST_PIXELS
from patchnet.words import Words, vocabulary

# Input pixels in one call of the network: what suits a CPU's caches, and what fills a GPU.
CPU_PIXELS = 8 * 224**2
DEVICE_PIXELS = 256 * 224**2


class Bag(NamedTuple):
    descriptors: Tensor  # (B, N, D)
    logits: Tensor  # (B, N, S)
    boxes: Tensor  # (N, 4)


class Descriptors(NamedTuple):
    """Names a set of descriptors or logits (B, n, D) that a network gives."""

    region: Literal["patches", "whole", "cells"]
    sizes: tuple[int, ...]
    layer: int
    logits: bool = False


class LayerOutput(NamedTuple):
    """Names a layer's output in one pass over the whole image."""

    resolution: int
    mirrored: bool
    layer: int


Feature = Descriptors | LayerOutput


class PatchNet(nn.Module):
    """Descriptors and logits for the patches of RGB images in [0, 1]. It starts in eval mode.

    By default the image is resized once for each patch size, and each patch is a window pooled from that feature map.
    `settings.Network` describes the arguments; `backbone` may also be a module of your own. An image-text network
    has logits for `words`, whose vectors are kept in the `cache`.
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
        words: Words = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__()
        settings = Network("", False, None, resolution, patch_resolution, crops, depth)
        source = backbone if isinstance(backbone, nn.Module) else os.fspath(backbone)
        self.backbone = load_backbone(source, pretrained, None if weights is None else os.fspath(weights), resolution)
        origin = self.backbone.origin
        self.settings = replace(settings, backbone=origin.text.get("name") or origin.architecture or "own")
        if isinstance(self.backbone, ImageTextBackbone) and (words is not None or not origin.classes):
            found = vocabulary(words)
            self.backbone.set_words(found, embed_texts(self.backbone, found, cache or Cache()))
        self.eval()

    def forward(self, images: Tensor, grid: PatchGrid | None = None) -> Bag:
        grid = grid or PatchGrid()
        wanted = [Descriptors("patches", grid.sizes, self.backbone.last, logits) for logits in (False, True)]
        found = self.compute(wanted, grid, square(images, grid.image_size))
        return Bag(found[wanted[0]], found[wanted[1]], grid.boxes.to(images.device))

    def layer_at(self, share: float) -> int:
        return max(0, round(share * len(self.backbone.channels)) - 1)

    def width(self, wanted: Descriptors) -> int:
        backbone = self.backbone
        if wanted.logits:
            return backbone.classes
        if wanted.layer != backbone.last or wanted.region == "cells":
            return backbone.channels[wanted.layer]
        if wanted.region == "whole":
            return backbone.width + backbone.class_token * backbone.channels[-1]
        return backbone.width if self.settings.crops else backbone.window_width

    def resolution(self, grid: PatchGrid, size: int | None = None) -> int:
        """Of the pass that serves patches of `size`, or the whole image."""
        wanted, patch, crops = self.settings.resolution, self.settings.patch_resolution, self.settings.crops
        if size is not None and patch is not None:
            wanted = patch if crops else round(grid.image_size * patch / size)
        if wanted > MOST_PIXELS:
            raise PatchNetError(f"Patches of {size} need the image at {wanted} pixels; lower patch_resolution.")
        # A whole number of cells makes the map cover the image evenly, so boxes agree between networks.
        return self.backbone.nearest_resolution(wanted, bool(size is not None and patch and not crops))

    def outputs_for(self, wanted: Descriptors, grid: PatchGrid) -> list[LayerOutput]:
        """The layers' outputs that these descriptors are made from, in the grid's order. Crops have none."""
        last, whole = self.backbone.last, self.resolution(grid)
        if wanted.region == "patches":
            passes = [(self.resolution(grid, size), flip) for size in wanted.sizes for flip in grid.flips]
            return [] if self.settings.crops else [LayerOutput(*one, wanted.layer) for one in passes]
        if wanted.region == "cells" or wanted.layer != last:
            return [LayerOutput(whole, False, wanted.layer)]
        with_tokens = self.backbone.class_token and not wanted.logits
        return [LayerOutput(whole, False, layer) for layer in [last + 1, last][: 1 + with_tokens]]

    def frozen(self, wanted: Descriptors, grid: PatchGrid, depth: int) -> list[Feature] | None:
        """What to cache for these descriptors while the last `depth` layers train; None if they need the images."""
        backbone, outputs = self.backbone, self.outputs_for(wanted, grid)
        deepest = backbone.last - depth
        if not outputs:
            is_frozen = not depth or (backbone.resumable and wanted.layer <= deepest)
            return [Descriptors("patches", (size,), wanted.layer) for size in wanted.sizes] if is_frozen else None
        if not depth:
            pooled = backbone.pools_slowly and wanted.region == "patches" and wanted.layer == backbone.last
            return [_of_features(wanted)] if pooled else list(outputs)
        can_resume = backbone.resumable and deepest >= 0
        return [output._replace(layer=min(output.layer, deepest)) for output in outputs] if can_resume else None

    def compute(
        self, wanted: Iterable[Feature], grid: PatchGrid, images: Tensor | None, known: Mapping[Feature, Tensor] = {}
    ) -> dict[Feature, Tensor]:
        """These features of square images. Each pass runs once, from the deepest output that is `known` already."""
        found, wanted = dict(known), list(wanted)
        missing = [one for one in wanted if one not in found and _of_features(one) not in found]
        needed = {
            out for one in missing for out in ([one] if isinstance(one, LayerOutput) else self.outputs_for(one, grid))
        }
        for resolution, mirrored in sorted({output[:2] for output in needed - found.keys()}):
            layers = [output.layer for output in needed - found.keys() if output[:2] == (resolution, mirrored)]
            found.update(self._over_image(resolution, mirrored, layers, images, found))
        if self.settings.crops:
            patches = [one for one in missing if isinstance(one, Descriptors) and one.region == "patches"]
            singles = {
                Descriptors("patches", (size,), one.layer) for one in patches for size in one.sizes
            } - found.keys()
            for size in sorted({single.sizes[0] for single in singles}):
                found.update(self._over_crops(size, [s.layer for s in singles if s.sizes == (size,)], grid, images))
        return {one: self._descriptors(one, grid, found) for one in wanted}

    def _descriptors(self, wanted: Feature, grid: PatchGrid, found: dict[Feature, Tensor]) -> Tensor:
        if wanted in found or isinstance(wanted, LayerOutput):
            return found[wanted]
        backbone, names = self.backbone, self.outputs_for(wanted, grid)
        if wanted.region == "patches" and wanted.logits:
            result = backbone.classify(self._descriptors(_of_features(wanted), grid, found))
        elif wanted.region == "patches":
            singles = [found[wanted._replace(sizes=(size,))] for size in wanted.sizes] if not names else []
            result = torch.cat(singles or self._windows(wanted, grid, names, found), dim=1)
        else:
            parts = [found[n] if n.layer > backbone.last else backbone.feature_map(found[n], n.layer) for n in names]
            if wanted.region == "cells":
                return parts[0].flatten(1, 2)
            # What a linear probe reads: the embedding and, beside a class token, the mean token.
            result = torch.cat([part if part.ndim == 2 else part.mean((1, 2)) for part in parts], dim=1)[:, None]
            result = backbone.classify(result) if wanted.logits else result
        return found.setdefault(wanted, result)

    def _windows(
        self, wanted: Descriptors, grid: PatchGrid, names: list[LayerOutput], found: dict[Feature, Tensor]
    ) -> list[Tensor]:
        backbone, side, is_last, parts = self.backbone, grid.positions, wanted.layer == self.backbone.last, []
        maps = {
            n: backbone.poolable(found[n]) if is_last else backbone.feature_map(found[n], n.layer) for n in set(names)
        }
        for size, name in zip((size for size in wanted.sizes for _ in grid.flips), names):
            cells, bins = maps[name], backbone.bins if is_last else 1
            _, height, width, channels = cells.shape
            rows = grid.window_weights(size, height, bins, False, cells) @ cells.flatten(2)
            windows = grid.window_weights(size, width, bins, name.mirrored, cells) @ rows.unflatten(2, (width, -1))
            if is_last:
                windows = windows.reshape(-1, side, bins, side, bins, channels).transpose(2, 3).flatten(0, 2)
                windows = backbone.embed_windows(windows).unflatten(0, (-1, side, side))
            parts.append(windows.flatten(1, 2))
        return parts

    def _over_image(
        self, resolution: int, mirrored: bool, layers: list[int], images: Tensor | None, found: dict[Feature, Tensor]
    ) -> dict[Feature, Tensor]:
        earlier = [layer for layer in range(min(layers)) if LayerOutput(resolution, mirrored, layer) in found]
        start = earlier[-1] + 1 if earlier and self.backbone.resumable else 0

        def run(x: Tensor) -> dict[int, Tensor]:
            return self.backbone.run(x if start else resize(x.flip(-1) if mirrored else x, resolution), layers, start)

        outputs = _in_chunks(
            run, found[LayerOutput(resolution, mirrored, start - 1)] if start else images, resolution**2
        )
        return {LayerOutput(resolution, mirrored, layer): output for layer, output in outputs.items()}

    def _over_crops(
        self, size: int, layers: list[int], grid: PatchGrid, images: Tensor | None
    ) -> dict[Feature, Tensor]:
        backbone, offsets, resolution = self.backbone, grid.offsets(size), self.resolution(grid, size)
        count = len(grid.flips) * len(offsets) ** 2

        def run(crops: Tensor) -> dict[int, Tensor]:
            outputs = backbone.run(resize(crops, resolution), [layer + (layer == backbone.last) for layer in layers])
            return {
                min(layer, backbone.last): x if layer > backbone.last else backbone.feature_map(x, layer).mean((1, 2))
                for layer, x in outputs.items()
            }

        def cut(images: Tensor) -> dict[int, Tensor]:
            images = resize(images, grid.image_size)
            crops = torch.stack([images[..., y : y + size, x : x + size] for y in offsets for x in offsets], dim=1)
            crops = torch.cat([crops, crops.flip(-1)], dim=1) if grid.mirror else crops
            pooled = _in_chunks(run, crops.flatten(0, 1), resolution**2)
            return {layer: output.unflatten(0, (-1, count)) for layer, output in pooled.items()}

        pooled = _in_chunks(cut, images, count * resolution**2 // 4)
        return {Descriptors("patches", (size,), layer): output for layer, output in pooled.items()}


def square(images: Tensor, side: int) -> Tensor:
    """Bytes or floats (B, 3, H, W) as floats (B, 3, side, side)."""
    if images.ndim != 4:
        raise PatchNetError(f"Images must be a batch (B, 3, H, W), not {tuple(images.shape)}; add [None] for one.")
    return resize(unit_range(images), side)


def _of_features(wanted: Feature) -> Feature:
    """The descriptors that a patch's logits are computed from."""
    return wanted._replace(logits=False) if isinstance(wanted, Descriptors) and wanted.region == "patches" else wanted


def _in_chunks(run: Callable[[Tensor], dict[int, Tensor]], batch: Tensor | None, pixels: int) -> dict[int, Tensor]:
    """`run` on as many items of `pixels` each as the device takes at once."""
    assert batch is not None, "an output that was not cached needs the images"
    items = max(1, (CPU_PIXELS if batch.device.type == "cpu" else DEVICE_PIXELS) // pixels)
    if torch.compiler.is_compiling() or len(batch) <= items:
        return run(batch)
    parts = [run(chunk) for chunk in batch.split(items)]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
