"""Recognising a photograph by what it shows: its copies, re-saved files, slight crops and the shots of a burst.

A signature holds the signs of random projections of a 12 x 12 thumbnail's slopes, across and down. The share of equal
signs gives the slopes' correlation (Charikar 2002), and the picture cannot be drawn from them.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

SIDE, CELLS, BITS = 48, 12, 256
ACROSS, DOWN, PIXELS, COLOUR, TEXTURED = slice(0, 32), slice(32, 64), slice(64, 72), slice(72, 75), 75
LENGTH = 76  # bytes
ALIKE = 0.72  # the correlation, in both directions, from which two images count as one view
COPY = 0.97  # and as one photograph
LEAST_SLOPE = 0.5  # grey levels; a flatter thumbnail holds only noise
TINT = 12  # levels by which the mean colours of two copies may differ; a burst's exposure differs more
WINDOW = 16_384  # in a larger collection, an image is compared with this many neighbours by class and by signature
BLOCK = 512


class Seen(NamedTuple):
    """The images that a model or a network has learned from."""

    digests: Tensor = torch.zeros(0, dtype=torch.long)  # (n): of their files, or of their pixels where there is none
    signatures: Tensor = torch.zeros(0, LENGTH, dtype=torch.uint8)
    complete: bool = True  # whether it could recognise them all, which it cannot through augmentation

    def joined(self, *others: "Seen") -> "Seen":
        digests, signatures, complete = zip(self, *others)
        unique = np.unique(torch.cat(signatures).numpy(), axis=0)
        return Seen(torch.cat(digests).unique(), torch.from_numpy(unique), all(complete))

    def recognises(self, digests: Tensor, signatures: Tensor) -> Tensor:
        """(n): which of these images it holds, or holds a twin of."""
        found = torch.isin(digests, self.digests) | torch.isin(_pixels(signatures), _pixels(self.signatures))
        for start in range(0, len(self.signatures), WINDOW):
            own = self.signatures[start : start + WINDOW]
            theirs, ours = _alike(signatures, own).T
            found[theirs[_tint(signatures[theirs], own[ours]) <= 3 * TINT]] = True
        return found


def signature(pixels: np.ndarray) -> bytes:
    """Of an image as (3, SIDE, SIDE) bytes."""
    thumbnail = pixels.reshape(3, CELLS, SIDE // CELLS, CELLS, -1).mean((0, 2, 4))
    slopes = np.stack([np.diff(thumbnail, axis=axis).ravel() for axis in (1, 0)])
    signs = np.packbits((slopes - slopes.mean(1, keepdims=True)) @ _directions() > 0)
    rest = [*pixels.mean((1, 2)).astype(np.uint8), slopes.std(1).min() >= LEAST_SLOPE]
    return signs.tobytes() + xxhash.xxh3_64_digest(pixels.tobytes()) + bytes(map(int, rest))


def stacked(signatures: Iterable[bytes]) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(signatures), np.uint8)).view(-1, LENGTH)


def find_groups(
    signatures: Tensor, labels: Sequence[Hashable], named: Sequence[Hashable | None] = ()
) -> tuple[list[int], list[Hashable]]:
    """For each image, the first row of the images that belong with it: its twins, and those of its `named` group.

    Also gives the labels of which nearly all images look alike, as under a fixed camera. Likeness says nothing there,
    so their signatures are marked to match exact repeats only.
    """
    repeats, alike = equal(_pixels(signatures).tolist()), _pairs(signatures, labels)
    views, distinct = connected(len(labels), repeats + alike), set(range(len(labels))) - {row for _, row in repeats}
    sizes, classes = Counter((labels[r], views[r]) for r in distinct), Counter(labels[r] for r in distinct)
    uniform = {label for (label, _), size in sizes.items() if size > max(3, 0.9 * classes[label])}
    signatures[[row for row, label in enumerate(labels) if label in uniform], TEXTURED] = 0
    kept = [pair for pair in alike if not uniform & {labels[row] for row in pair}]
    return connected(len(labels), equal(named) + repeats + kept), sorted(uniform, key=str)


def conflicts(signatures: Tensor, labels: Sequence[Hashable], groups: Sequence[int]) -> dict[int, int]:
    """The rows that have a copy under another label, each with that copy's row."""
    kinds = Counter(group for group, _ in set(zip(groups, labels)))
    rows = [row for row, group in enumerate(groups) if kinds[group] > 1]
    mixed = signatures[rows]
    pairs = equal(_pixels(mixed).tolist()) + _pairs(mixed, [groups[row] for row in rows], COPY)
    return {rows[a]: rows[b] for pair in pairs for a, b in (pair, pair[::-1]) if labels[rows[a]] != labels[rows[b]]}


def connected(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` rows, the first row that `pairs` connect it with."""
    parents = list(range(count))

    def find(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, second in pairs:
        low, high = sorted((find(first), find(second)))
        parents[high] = low
    return [find(row) for row in range(count)]


def equal(keys: Sequence[Hashable | None]) -> list[tuple[int, int]]:
    """Pairs of rows that link all rows with the same key."""
    first: dict[Hashable, int] = {}
    return [(first[key], row) for row, key in enumerate(keys) if key is not None and first.setdefault(key, row) != row]


def _pairs(signatures: Tensor, labels: Sequence[Hashable], least: float = ALIKE) -> list[tuple[int, int]]:
    """Rows that look alike. Under different labels they must have the same colours too."""
    orders = [sorted(range(len(labels)), key=lambda row: str(labels[row]))]
    if len(labels) > WINDOW:
        orders.append(np.lexsort(signatures[:, :4].numpy().T).tolist())
    pairs = []
    for order in map(torch.tensor, orders):
        for start in range(0, len(order), 4 * BLOCK):
            rows = order[start : start + WINDOW]
            found = _alike(signatures[rows[: 4 * BLOCK]], signatures[rows], least)
            pairs += rows[found[found[:, 0] != found[:, 1]]].tolist()
    return [(a, b) for a, b in pairs if labels[a] == labels[b] or _tint(signatures[a], signatures[b]) <= TINT]


def _alike(these: Tensor, those: Tensor, least: float = ALIKE) -> Tensor:
    """(pairs, 2). A few links for each image keep a group connected, and keep their number linear."""
    enough, found = BITS * (1 - 2 * np.arccos(least) / np.pi), [torch.zeros(0, 2, dtype=torch.long)]
    across, down = _signs(those, ACROSS), _signs(those, DOWN)
    for start in range(0, len(these), BLOCK):
        block = these[start : start + BLOCK]
        likeness = torch.minimum(_signs(block, ACROSS) @ across.T, _signs(block, DOWN) @ down.T)
        values, places = likeness.topk(min(8, len(those)))
        rows, ranks = (values >= enough).nonzero().T
        found.append(torch.stack([start + rows, places[rows, ranks]], dim=1))
    return torch.cat(found)


def _tint(these: Tensor, those: Tensor) -> Tensor:
    return (these[..., COLOUR].int() - those[..., COLOUR]).abs().amax(-1)


def _signs(signatures: Tensor, part: slice) -> Tensor:
    bits = torch.from_numpy(np.unpackbits(signatures[:, part].numpy(), axis=1))
    return (2.0 * bits - 1) * signatures[:, TEXTURED, None]


def _pixels(signatures: Tensor) -> Tensor:
    return torch.from_numpy(signatures[:, PIXELS].numpy().copy().view(np.int64))[:, 0]


@cache
def _directions() -> np.ndarray:
    """Two orthonormal sets. Checkpoints hold signatures, so these never change; NumPy promises this stream."""
    bases, triangles = np.linalg.qr(np.random.RandomState(0).randn(2, CELLS * (CELLS - 1), BITS // 2))
    return np.hstack(bases * np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None])
