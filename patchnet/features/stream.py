"""Rows of a fit as frozen features on the device. Only what is not kept already goes through the networks.

Features are rounded to half precision whether or not they are cached, so the cache never changes a result.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor

from patchnet.cache import DiskCache, digest
from patchnet.data.source import ImageSource, digests_of
from patchnet.features.runtime import Aside, Runtime
from patchnet.nn.encoder import IMAGES, Encoder, FeatureName, Features
from patchnet.nn.patchnet import Descriptors
from patchnet.ops.precision import exact
from patchnet.progress import progress
from patchnet.settings import Cache

VERSION = 2  # raise it when a pass comes to compute something else
HEADER = struct.Struct("<f3i")  # of a file: the scale, and the shape padded with zeros
MOST_KEPT = 3 * 2**29  # bytes of the sample's features that wait in memory for their turn


class Halves(NamedTuple):
    """A batch of one feature, with a scale for each image that keeps it within float16's range."""

    values: Tensor
    scales: Tensor  # (B)

    @classmethod
    def of(cls, batch: Tensor) -> "Halves":
        axes = tuple(range(1, batch.ndim))
        scales = torch.maximum(-batch.amin(axes), batch.amax(axes)).float().clamp_min(1e-20) / 2**15
        return cls((batch / _by_image(scales, batch)).half(), scales)

    def floats(self) -> Tensor:
        return self.values * _by_image(self.scales, self.values)


class Batch(NamedTuple):
    """Some rows, of which the first are `cached` and the others are `images`."""

    images: Tensor | None
    labels: Tensor
    cached: list[Halves]
    rows: np.ndarray  # stays on the host


@dataclass(frozen=True)
class Reader:
    """What a loader's workers do: read a row's cached features, or else decode its image."""

    source: ImageSource
    cache: DiskCache
    folders: list[str]
    keys: list[int]
    with_images: bool  # whether the images are needed even where all else is cached

    def __call__(self, rows: list[int], images: Tensor | None = None) -> Batch:
        found = {} if self.with_images else {place: self._files(row) for place, row in enumerate(rows)}
        hits = [place for place, contents in found.items() if contents]
        misses = sorted(set(range(len(rows))) - set(hits))
        if images is not None:
            images = images[misses] if hits else images
        elif misses:
            images = self.source.images(self.source.load([rows[place] for place in misses]))[0]
        ordered = [rows[place] for place in hits + misses]
        cached = [_from_files(contents) for contents in zip(*(found[place] for place in hits))]
        labels = torch.tensor([self.source.listing.labels[row] for row in ordered])
        return Batch(images if misses else None, labels, cached, np.array(ordered))

    def _files(self, row: int) -> list[Any]:
        contents = []
        for folder in self.folders:
            contents.append(self.cache.read(folder, self.keys[row]))
            if contents[-1] is None:
                return []
        return contents


class FeatureStream:
    """The features of one encoder that stay the same while the last `depths` layers of its networks train."""

    def __init__(
        self, encoder: Encoder, source: ImageSource, cache: Cache, runtime: Runtime, depths: Mapping[str, int] = {}
    ) -> None:
        self.encoder, self.source, self.runtime = encoder.to(runtime.device), source, runtime
        self.names, self.aside = encoder.frozen_features(depths), Aside(runtime.device)
        with runtime.inference():
            folders = [_fingerprint(encoder, name, runtime.device) for name in self.names if name != IMAGES]
        usable = source.cacheable and IMAGES not in self.names
        disk = DiskCache(cache if usable else replace(cache, max_gb=0))
        self.read = Reader(source, disk, folders, source.listing.digests.tolist(), not usable)
        self.rows_by_digest = {key: row for row, key in enumerate(self.read.keys)}
        self.kept: list[tuple[np.ndarray, list[Halves]]] = []

    def batches(self, rows: Tensor, title: str, keep: bool = False) -> Iterator[tuple[np.ndarray, Features]]:
        """Features of these rows, in any order, with the rows that they are of.

        With `keep`, those that were computed also stay in memory for the next call, as far as there is room.
        """
        wanted, size = set(rows.tolist()), self.source.batch_size(self.runtime.batch_size(len(self.encoder.grid)))
        with progress(None, title, len(rows), "image") as bar:
            while self.kept:
                found, halves = self.kept.pop()
                if wanted.issuperset(found.tolist()):
                    wanted.difference_update(found.tolist())
                    yield found, self._features(halves)
                    bar.update(len(found))
            # Cached rows go first, so that batches are not mixed, and so that new files cannot push those out.
            cached = {
                row for row in wanted if all(self.read.cache.has(f, self.read.keys[row]) for f in self.read.folders)
            }
            lists, room = (
                [*self.source.batched(sorted(cached), size), *self.source.batched(sorted(wanted - cached), size)],
                MOST_KEPT,
            )
            for batch in self._loaded(lists):
                with self.runtime.inference():
                    halves = self._halves(batch)
                if keep and batch.images is not None and (room := room - sum(x.values.nbytes for x in halves)) > 0:
                    self.kept.append((batch.rows, halves))
                yield batch.rows, self._features(halves)
                bar.update(len(batch.rows))
        self.aside.finish()

    def features(self, batch: Batch) -> Features:
        """Of a batch that is on the device."""
        with torch.no_grad():
            return self._features(self._halves(batch))

    def looked_up(self, images: Tensor, labels: Tensor) -> Batch | None:
        """For a loader that is not ours: the batch of these images, if the cache could have them."""
        rows = [] if self.read.with_images else [self.rows_by_digest.get(key, -1) for key in digests_of(images)]
        known = rows and min(rows) >= 0 and [self.source.listing.labels[row] for row in rows] == labels.tolist()
        return self.read(rows, images) if known else None

    def _loaded(self, lists: list[list[int]]) -> Iterator[Batch]:
        if not self.source.hooks:
            return self.runtime.ahead(self.source.loader(lists, self.read))
        loaded = map(self.source.images, self.source.loader(lists, self.source.load))
        return (Batch(images, labels, [], np.array(rows)) for rows, (images, labels) in zip(lists, loaded))

    def _halves(self, batch: Batch) -> list[Halves]:
        if batch.images is None:
            return batch.cached
        computed = self.encoder.compute(batch.images, self.names)
        fresh = [Halves.of(computed[name]) for name in self.names]
        # A device must not wait for a slow disk; what is skipped is computed again if it is ever needed.
        if self.read.cache.writable and not (self.aside.is_behind and self.runtime.device.type != "cpu"):
            self.aside.submit(partial(self._write, batch.rows[-len(batch.images) :]), fresh)
        with exact(self.runtime.device):  # autocast to bfloat16 refuses to join float16
            return [Halves(*map(torch.cat, zip(*pair))) for pair in zip(batch.cached, fresh)] or fresh

    def _features(self, halves: list[Halves]) -> Features:
        return {name: half.floats() for name, half in zip(self.names, halves)}

    def _write(self, rows: np.ndarray, batches: list[Halves]) -> None:
        for folder, (values, scales) in zip(self.read.folders, batches):
            shape = (*values.shape[1:], 0, 0)[:3]
            for row, one, scale in zip(rows, values.numpy(), scales.tolist()):
                self.read.cache.write(folder, self.read.keys[row], HEADER.pack(scale, *shape) + one.tobytes())


def _by_image(scales: Tensor, like: Tensor) -> Tensor:
    return scales.view(-1, *[1] * (like.ndim - 1))


def _from_files(contents: tuple[memoryview, ...]) -> Halves:
    values = np.stack([np.frombuffer(content, np.float16, offset=HEADER.size) for content in contents])
    headers = [HEADER.unpack_from(content) for content in contents]
    shape = [side for side in headers[0][1:] if side]
    return Halves(torch.from_numpy(values).view(-1, *shape), torch.tensor([header[0] for header in headers]))


def _fingerprint(encoder: Encoder, name: FeatureName, device: torch.device) -> str:
    """A digest of all that decides a feature, apart from the image."""
    network, feature = encoder.networks[name[0]], name[1]
    backbone = network.backbone
    precision = torch.ones(1, 1, device=device).matmul(torch.ones(1, 1, device=device)).dtype  # under autocast
    parts = [VERSION, timm.__version__, precision, encoder.image_size, feature, replace(backbone.origin, classes=[])]
    if isinstance(feature, Descriptors):
        parts += [encoder.grid, replace(network.settings, depth=0)]
    later = set(backbone.weights_after(feature.layer) if backbone.resumable else ())
    parts += [*backbone.buffers(), *(weight for weight in backbone.weights_after(-1) if weight not in later)]
    if backbone.origin.architecture is None:  # a user's code can change under the same weights
        side = backbone.origin.resolution
        ramp = torch.linspace(0, 99, 3 * side * side, device=device).sin().abs().view(1, 3, side, side)
        parts.append(backbone.run(ramp, [feature.layer])[feature.layer])
    return digest(*parts)
