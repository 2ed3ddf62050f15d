"""One quick decode of each file before the long work: what is damaged, and what it shows."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import xxhash
from torch import Tensor

from patchnet import ranks
from patchnet.cache import DiskCache, digest
from patchnet.errors import PatchNetError, some
from patchnet.images import UnreadableImage, read_image, twins
from patchnet.progress import progress
from patchnet.settings import Cache

CHUNK = 256
CACHED_FROM = 200_000  # bytes; a smaller file decodes about as fast as its signature would be read
FOLDER = digest("signatures", 1)


def check_files(paths: list[Path], settings: Cache) -> tuple[Tensor, Tensor]:
    """Each file's digest and signature. The processes of a distributed run share the work."""
    cache, writing, own, looks = DiskCache(settings), Lock(), paths[ranks.index() :: ranks.count()], list[Any]()

    def look(path: Path) -> tuple[int, bytes] | str:
        try:
            content = path.read_bytes()
            key, is_large = xxhash.xxh3_64_intdigest(content) >> 1, len(content) >= CACHED_FROM
            if is_large and cache.has(FOLDER, key) and (known := cache.read(FOLDER, key)):
                return key, bytes(known)
            signature = twins.signature(read_image(path, twins.SIDE).numpy())
        except (UnreadableImage, OSError) as error:
            return f"{path} ({error.strerror})" if isinstance(error, OSError) else str(error)
        if is_large:
            with writing:
                cache.write(FOLDER, key, signature)
        return key, signature

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool, progress(None, "checking", len(own), "image") as bar:
        for start in range(0, len(own), CHUNK):
            looks += pool.map(look, own[start : start + CHUNK])
            bar.update(len(looks) - start)
    looks = ranks.interleaved(looks)
    if damaged := [found for found in looks if isinstance(found, str)]:
        raise PatchNetError(f"Mend or remove {len(damaged)} unreadable images: {some(damaged, len(damaged))}.")
    return torch.tensor([key for key, _ in looks], dtype=torch.long), twins.stacked(mark for _, mark in looks)
