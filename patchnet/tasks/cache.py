"""Frozen features on disk, one file for each image and entry.

A file's name is a digest of the image's pixels, and its folder's a digest of all else that decides the tensor: the
architecture, the weights, the pass and the precision. So nothing can go stale, and runs can share the cache.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import platformdirs
import timm
import torch
import xxhash
from torch import Tensor

from patchnet import files
from patchnet.errors import PatchNetError
from patchnet.nn.encoder import PIXELS, Encoder, Entry, Frozen
from patchnet.settings import Cache

VERSION = 1  # raise it when a pass comes to compute something else
GB = 10**9
HEADROOM = GB // 4  # left free on the disk
DIGEST = re.compile("[0-9a-f]{32}")


def cache_folder(settings: Cache) -> Path:
    chosen = settings.dir or os.environ.get("PATCHNET_CACHE") or platformdirs.user_cache_dir("patchnet")
    folder = Path(chosen).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PatchNetError(f"Cannot make the cache {folder}: {error.strerror}. Set --model.cache.dir.") from error
    return folder


def digest(*parts: object) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr((part.shape, part.dtype)).encode())
            state.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()


class FeatureCache:
    """The cached `entries` of one encoder, for its present frozen weights and the autocast state that it is made in."""

    def __init__(self, settings: Cache, encoder: Encoder, device: torch.device) -> None:
        self.settings, self.entries = settings, encoder.entries()
        self.root = cache_folder(settings) / "features"
        self.shapes = _shapes(encoder, self.entries, device)
        self.folders = {entry: self.root / _fingerprint(encoder, entry, device) for entry in self.entries}
        self.image_bytes = sum(4 * shape.numel() for shape in self.shapes.values())
        self.room = 0
        self.evictable: list[tuple[bool, float, str, int]] = []

    def reserve(self, images: int, scratch: int = 0) -> None:
        """Check that this many images and `scratch` further bytes will fit, and line up the old files that may go."""
        self.evictable = sorted(self._scan(), reverse=True)
        held, needed = sum(size for *_, size in self.evictable), images * self.image_bytes
        limit, free = int(self.settings.max_gb * GB), shutil.disk_usage(self.root.parent).free - HEADROOM - scratch
        if needed > limit:
            raise PatchNetError(
                f"The features of {images} images take {needed / GB:.3g} GB, over the cache's limit of"
                f" {self.settings.max_gb:g} GB; raise --model.cache.max_gb."
            )
        if needed > held + free:
            raise PatchNetError(
                f"The cache in {self.root.parent} needs {(needed - held - free) / GB:.3g} GB more disk space;"
                " free some, or set --model.cache.dir to another disk."
            )
        self.room = min(limit - held, free)

    def missing(self, key: str) -> list[Entry]:
        """The entries that an image lacks. Those that it has count as just used."""
        lacking = []
        for entry, folder in self.folders.items():
            path = f"{folder}/{key}"
            try:
                # A power cut can leave a short file; a kill cannot, as files appear by renaming.
                whole = os.stat(path).st_size == 4 * self.shapes[entry].numel()  # noqa: PTH116
                os.utime(path)
            except FileNotFoundError:
                whole = False
            if not whole:
                lacking.append(entry)
        return lacking

    def write(self, keys: list[str], frozen: Frozen) -> None:
        for entry, batch in frozen.items():
            self._make_room(4 * batch.numel())
            for key, tensor in zip(keys, batch.float().cpu().contiguous()):
                files.write(self.folders[entry] / key, tensor.numpy().data, durable=False)

    def read(self, keys: list[str]) -> Frozen | None:
        """The batch on the CPU, or None if any of it is not there."""
        frozen = {entry: torch.empty(len(keys), *shape, dtype=torch.float32) for entry, shape in self.shapes.items()}
        try:
            for entry, batch in frozen.items():
                for key, row in zip(keys, batch.numpy()):
                    with (self.folders[entry] / key).open("rb") as file:
                        if file.readinto(row.data) != row.nbytes:
                            return None
        except FileNotFoundError:
            return None
        return frozen

    def _scan(self) -> Iterable[tuple[bool, float, str, int]]:
        """Our own files and no others: whether this encoder could use each, its last use, path and size."""
        for folder in self.root.glob("*/"):
            if DIGEST.fullmatch(folder.name):
                useful = folder in self.folders.values()
                for file in os.scandir(folder):
                    with suppress(FileNotFoundError):
                        if DIGEST.fullmatch(file.name) or file.name.endswith(files.PARTIAL):
                            yield useful, file.stat().st_mtime, file.path, file.stat().st_size

    def _make_room(self, size: int) -> None:
        while self.room < size and self.evictable:
            _, last_use, name, freed = self.evictable.pop()
            with suppress(FileNotFoundError):
                if Path(name).stat().st_mtime == last_use:
                    Path(name).unlink()
                    self.room += freed
        self.room -= size


@torch.no_grad()
def _shapes(encoder: Encoder, entries: list[Entry], device: torch.device) -> dict[Entry, torch.Size]:
    side, shapes = encoder.grid.image_size, {}
    # A mirrored pass has the shapes of the plain one.
    plain = {
        entry: entry._replace(view=entry.view._replace(mirrored=False)) for entry in entries if not entry.view.crop
    }
    trial = encoder.extract(torch.zeros(1, 3, side, side, device=device), list(dict.fromkeys(plain.values())))
    for entry in entries:
        if entry.view.crop:
            network = encoder.networks[entry.network]
            width = network.backbone.width if entry.block == network.last else network.backbone.block_width(entry.block)
            shapes[entry] = torch.Size((encoder.grid.positions**2, width))
        else:
            shapes[entry] = trial[plain[entry]].shape[1:]
    return shapes


@torch.no_grad()
def _fingerprint(encoder: Encoder, entry: Entry, device: torch.device) -> str:
    precision = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    parts: list[object] = [VERSION, device.type, precision, encoder.grid.image_size, entry.view, entry.block]
    if entry.view.crop:
        parts.append(encoder.grid.positions)
    if entry != PIXELS:
        backbone = encoder.networks[entry.network].backbone
        parts += [replace(backbone.origin, classes=[]), timm.__version__, *backbone.buffers()]
        parts += [weight for block in range(entry.block + 1) for weight in backbone.block_parameters(block)]
        if backbone.origin.architecture is None:  # a user's code can change under the same weights
            side = backbone.origin.resolution
            ramp = torch.linspace(0, 99, 3 * side * side, device=device).sin().abs().view(1, 3, side, side)
            parts.append(backbone.run(ramp, 0, entry.block + 1)[entry.block])
    return digest(*parts)
