"""One quick decode of every image before the long work: what is damaged, and what repeats."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from datamodules.items import Item
from patchnet import ranks
from patchnet.errors import PatchNetError, some
from patchnet.images import UnreadableImage, read_image
from patchnet.progress import progress

SIDE = 48  # decoded, for the digest of the pixels
CELLS = 12  # of the thumbnail that likeness is measured on
BURST = 0.8  # likeness from which two images count as shots of one view
COPY = 0.995  # and as one photograph, saved twice
COMPARED = 20_000  # each image is compared with at most this many later ones of its class
CHUNK = 256


class Survey:
    """Digests and thumbnails of `items`, in their order. The processes of a distributed run share the work."""

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        own = [item.path for item in items[ranks.index() :: ranks.count()]]
        looks: list[tuple[int, int, bytes] | str] = []
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            progress(None, "checking", len(own), "image") as bar,
        ):
            for start in range(0, len(own), CHUNK):
                looks += pool.map(_look, own[start : start + CHUNK])
                bar.update(len(looks) - start)
        shares = ranks.gather(looks)
        looks = [shares[row % len(shares)][row // len(shares)] for row in range(len(items))]
        if damaged := [look for look in looks if isinstance(look, str)]:
            raise PatchNetError(f"Mend or remove {len(damaged)} unreadable images: {some(damaged, len(damaged))}.")
        self.files, self.pixels, thumbnails = zip(*looks)
        self.thumbnails = torch.frombuffer(bytearray().join(thumbnails), dtype=torch.uint8).view(-1, CELLS, CELLS)

    def identical(self) -> list[tuple[int, int]]:
        """Pairs of rows that link all images with the same pixels, in any classes."""
        first: dict[int, int] = {}
        return [(first[key], row) for row, key in enumerate(self.pixels) if first.setdefault(key, row) != row]

    def alike(self, least: float) -> list[tuple[int, int]]:
        """Pairs of rows of one class whose thumbnails' slopes correlate this well, both across and down."""
        by_class = defaultdict(list)
        pairs: list[tuple[int, int]] = []
        for row, item in enumerate(self.items):
            by_class[item.label].append(row)
        for listed in by_class.values():
            rows = torch.tensor(listed)
            across, down = (_slopes(self.thumbnails[rows], axis) for axis in (1, 2))
            for start in range(0, len(rows), CHUNK):
                block, later = slice(start, start + CHUNK), slice(start, start + COMPARED)
                likeness = torch.minimum(across[block] @ across[later].T, down[block] @ down[later].T).triu(1)
                # A few links each keep a group connected, and keep their number linear.
                values, places = likeness.topk(min(8, likeness.shape[1]))
                firsts, ranked = (values >= least).nonzero().T
                pairs += zip(rows[start + firsts].tolist(), rows[start + places[firsts, ranked]].tolist())
        return pairs


def _look(path: Path) -> tuple[int, int, bytes] | str:
    try:
        pixels = read_image(path, SIDE).numpy()
    except UnreadableImage as error:
        return str(error)
    thumbnail = pixels.reshape(3, CELLS, SIDE // CELLS, CELLS, -1).mean((0, 2, 4)).round().astype(np.uint8)
    return xxhash.xxh3_64_intdigest(path.read_bytes()) >> 1, xxhash.xxh3_64_intdigest(pixels.data), thumbnail.tobytes()


def _slopes(thumbnails: Tensor, axis: int) -> Tensor:
    slopes = thumbnails.float().diff(dim=axis).flatten(1)
    return torch.nn.functional.normalize(slopes - slopes.mean(1, keepdim=True))
