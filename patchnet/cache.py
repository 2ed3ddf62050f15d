"""Results that are costly to compute, on disk. It only saves time: a file that is missing or wrong counts as absent.

A file's name is an image's digest, and its folder's a digest of all else that decides its content. So nothing can go
stale, and runs can share the cache.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
import xxhash
from torch import Tensor

from patchnet import files
from patchnet.progress import log
from patchnet.settings import Cache

GB = 10**9
HEADROOM = GB  # left free on the disk
OURS = re.compile(rf"[0-9a-f]{{16,32}}|\.[0-9a-f]+\{files.PARTIAL}")


def cache_folder(settings: Cache) -> Path:
    return Path(
        settings.dir or os.environ.get("PATCHNET_CACHE") or platformdirs.user_cache_dir("patchnet")
    ).expanduser()


def digest(*parts: object) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr((part.shape, part.dtype)).encode())
            state.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()


class DiskCache:
    """Bytes by folder and key. Files from before this run make room, those used longest ago first."""

    def __init__(self, settings: Cache) -> None:
        self.root, self.limit, self.started = f"{cache_folder(settings)}/features", settings.max_gb * GB, time.time()
        self.evictable: list[tuple[float, str, int]] | None = None
        self.room, self.writable = 0.0, self.limit > 0

    def has(self, folder: str, key: int) -> bool:
        """It then counts as just used, and stays."""
        try:
            os.utime(f"{self.root}/{folder}/{key:016x}")
        except OSError as error:
            return self.limit > 0 and isinstance(error, PermissionError)
        return self.limit > 0

    def read(self, folder: str, key: int) -> memoryview | None:
        if self.limit <= 0:
            return None
        try:
            with open(f"{self.root}/{folder}/{key:016x}", "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow)
                content = memoryview(file.read())
        except OSError:
            return None
        return content[8:] if content[:8] == _checksum(content[8:], folder, key) else None

    def write(self, folder: str, key: int, content: bytes) -> None:
        """A half-written file fails its checksum, so none needs to be renamed into place."""
        try:
            if self.writable and self._make_room(len(content)):
                path = f"{self.root}/{folder}/{key:016x}"
                if not os.path.isdir(f"{self.root}/{folder}"):  # noqa: PTH112
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "wb") as file:  # noqa: PTH123
                    file.writelines([_checksum(content, folder, key), content])
        except FileNotFoundError:  # someone is deleting the cache
            pass
        except OSError as error:
            self.writable = False
            log.warning("Going on without writing the cache in %s: %s.", self.root, error.strerror)

    def _make_room(self, size: int) -> bool:
        if self.evictable is None:
            Path(self.root).mkdir(parents=True, exist_ok=True)
            self.evictable = sorted(self._scan(), reverse=True)
            held = sum(size for *_, size in self.evictable)
            self.room = min(self.limit - held, shutil.disk_usage(self.root).free - HEADROOM)
        while self.room < size and self.evictable:
            _, name, freed = self.evictable.pop()
            with suppress(FileNotFoundError):
                if Path(name).stat().st_mtime < self.started - 0.05:  # a file's clock ticks coarsely
                    Path(name).unlink()
                    self.room += freed
        self.writable, self.room = self.room >= size, self.room - size - 8
        return self.writable

    def _scan(self) -> Iterator[tuple[float, str, int]]:
        """Our own files and no others, each with its last use, path and size."""
        for folder in Path(self.root).glob("*/"):
            for file in os.scandir(folder) if OURS.fullmatch(folder.name) else ():
                with suppress(FileNotFoundError):
                    if OURS.fullmatch(file.name):
                        yield file.stat().st_mtime, file.path, file.stat().st_size


def _checksum(content: bytes | memoryview, folder: str, key: int) -> bytes:
    return xxhash.xxh3_64_digest(content, seed=key ^ int(folder[:15], 16))
