"""One quick decode of each file before the long work: what is damaged, and what it shows."""

from itertools import chain
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.workers import mapped, worker_count
from patchnet import ranks
from patchnet.cache import DiskCache, digest
from patchnet.errors import PatchNetError, some
from patchnet.images import UnreadableImage, read_image, twins
from patchnet.progress import progress
from patchnet.settings import Cache

CHUNK = 64
CACHED_FROM = 200_000  # bytes; a smaller file decodes about as fast as its signature would be read
FOLDER = digest("signatures", 1)


class Files(Dataset[Any]):
    """Each file's digest, its signature and whether that is worth caching; or else what is wrong with it."""

    def __init__(self, paths: list[Path], cache: DiskCache) -> None:
        self.paths, self.cache = paths, cache

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[int, bytes, bool] | str:
        path = self.paths[row]
        try:
            content = path.read_bytes()
            key, is_large = xxhash.xxh3_64_intdigest(content) >> 1, len(content) >= CACHED_FROM
            if is_large and self.cache.has(FOLDER, key) and (known := self.cache.read(FOLDER, key)):
                return key, bytes(known), False
            return key, twins.signature(read_image(path, twins.SIDE).numpy()), is_large
        except (UnreadableImage, OSError) as error:
            return f"{path} ({error.strerror})" if isinstance(error, OSError) else str(error)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return mapped(self.__getitem__, rows)


def check_files(paths: list[Path], settings: Cache, workers: int | None) -> tuple[Tensor, Tensor]:
    """Each file's digest and signature. The processes of a distributed run share the work."""
    files, looks = Files(paths[ranks.index() :: ranks.count()], DiskCache(settings)), list[Any]()
    workers = worker_count(workers, len(files) // CHUNK)
    chunks = DataLoader(files, CHUNK, num_workers=workers, collate_fn=list, generator=torch.Generator())
    for look in progress(chain.from_iterable(chunks), "checking", len(files), "image"):
        if not isinstance(look, str) and look[2]:
            files.cache.write(FOLDER, *look[:2])
        looks.append(look)
    looks = ranks.interleaved(looks)
    if damaged := [found for found in looks if isinstance(found, str)]:
        raise PatchNetError(f"Mend or remove {len(damaged)} unreadable images: {some(damaged, len(damaged))}.")
    return torch.tensor([look[0] for look in looks], dtype=torch.long), twins.stacked(look[1] for look in looks)
