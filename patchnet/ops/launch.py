"""Tile sizes, grids and buffers for the Triton kernels."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchnet.errors import PatchNetError

FORWARD, BACKWARD = 3, 2  # bfloat16 pieces in a factor
ROOMY = 227 * 1024  # bytes of shared memory that the large tiles need; sm_86 and sm_89 have 99 KB
PROGRAMS = 256  # a bag is cut into spans of patches until about this many programs run


class Tile(NamedTuple):
    patches: int
    codewords: int
    width: int
    warps: int
    stages: int


# For the forward and the backward pass.
LARGE = {
    "split": (Tile(16, 0, 128, 4, 1), Tile(16, 0, 128, 4, 1)),
    "per_patch": (Tile(128, 128, 32, 8, 3), Tile(128, 128, 32, 8, 3)),
    "per_codeword": (Tile(32, 128, 128, 8, 3), Tile(32, 128, 128, 8, 3)),
    "per_descriptor": (Tile(128, 32, 128, 8, 2), Tile(128, 32, 128, 8, 2)),
}
SMALL = Tile(32, 64, 64, 4, 2)


class Launcher:
    """The kernels, bound to one batch of descriptors (B, N, D), whose powers up to `order` it splits into `pieces`.

    Polynomials and moments are (..., K, 1 + order·D). `weights` are the pointers of `kernels._weights`, by name.
    """

    def __init__(self, x: Tensor, centre: Tensor, mask: Tensor | None, codewords: int, order: int, pieces: int) -> None:
        try:
            from patchnet.ops import kernels
        except ImportError as error:
            raise PatchNetError("Triton is not installed; use backend='matmul'.") from error
        if not runs_on(x):
            raise PatchNetError("The Triton kernels need CUDA tensors; use backend='matmul'.")
        self.kernels, self.x, self.codewords, self.pieces = kernels, x, codewords, pieces
        self.bags, self.patches, self.width = x.shape
        self.padded = 16 * _tiles(self.width, 16)
        self.inputs = {"X": x, "CENTRE": centre, "MASK": mask, "N": self.patches, "K": codewords, "D": self.width}
        self.inputs |= {"PADDED": self.padded, "STRIDE": order * self.padded, "PIECES": pieces}
        self.inputs["POWERS"] = self._split(self.bags * self.patches, order)

    def split(self, polynomial: Tensor) -> Tensor:
        """(rows, pieces, order, padded width)"""
        return self._split(
            polynomial.shape[:-1].numel(),
            (polynomial.shape[-1] - 1) // self.width,
            X=polynomial,
            CENTRE=None,
            MASK=None,
        )

    def per_patch(self, polynomial: Tensor, split: Tensor, out: Tensor, **pointers: Tensor) -> Tensor:
        """Fills `out` (B, N, K) with the values of one polynomial for all bags, or of each bag's own."""
        tile = self._tile("per_patch", split.shape[2] * self.padded)
        given = {"POLYNOMIAL": polynomial, "SPLIT": split, "ORDER": split.shape[2], "PER_BAG": polynomial.ndim - 2}
        return self._run("per_patch", tile, (self.bags * _tiles(self.patches, tile.patches),), out, given | pointers)

    def per_codeword(self, order: int, **weights: Tensor) -> Tensor:
        """The moments of spans of each bag, (B, spans, K, 1 + order·D). Atomic additions would vary from run to run."""
        tile = self._tile("per_codeword", order * self.padded)
        tiles = _tiles(self.codewords, tile.codewords) * _tiles(order * self.padded, tile.width)
        wanted = max(1, PROGRAMS // max(1, self.bags * tiles))
        span = max(4, _tiles(self.patches, wanted * tile.patches)) * tile.patches
        spans = max(1, _tiles(self.patches, span))
        out = self.empty(self.bags, spans, self.codewords, 1 + order * self.width)
        given = {"ORDER": order, "span": span, "spans": spans, **weights}
        return self._run("per_codeword", tile, (self.bags * spans * tiles,), out, given)

    def per_descriptor(self, gradients: Tensor, scores: Tensor | None, **weights: Tensor) -> Tensor:
        """The descriptors' gradient, from the moments' `gradients` and a mixture's `scores`, both split."""
        tile = self._tile("per_descriptor", self.padded)
        grid = (self.bags * _tiles(self.patches, tile.patches), _tiles(self.padded, tile.width))
        given = {"SPLIT": gradients, "ORDER": gradients.shape[2], "SCORES": scores, **weights}
        given["SCORE_ORDER"] = 0 if scores is None else scores.shape[2]
        return self._run("per_descriptor", tile, grid, self.x.new_empty(self.x.shape), given)

    def empty(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def _split(self, rows: int, order: int, **source: Tensor | None) -> Tensor:
        tile, out = (
            self._tile("split", self.padded),
            self.x.new_empty((rows, self.pieces, order, self.padded), dtype=torch.bfloat16),
        )
        grid = (_tiles(rows, tile.patches), _tiles(self.padded, tile.width))
        return self._run("split", tile, grid, out, {"N": rows, "ORDER": order, **source})

    def _tile(self, kernel: str, width: int) -> Tile:
        tile = LARGE[kernel][self.pieces == BACKWARD] if shared_memory(self.x.device) >= ROOMY else SMALL
        codewords, width = (max(32, 1 << (size - 1).bit_length()) for size in (self.codewords, width))
        return tile._replace(codewords=min(tile.codewords, codewords), width=min(tile.width, width))

    def _run(self, name: str, tile: Tile, grid: tuple[int, ...], out: Tensor, given: dict[str, Any]) -> Tensor:
        kernel = getattr(self.kernels, name)
        known = {**self.inputs, **given, "OUT": out, "BN": tile.patches, "BK": tile.codewords, "BD": tile.width}
        arguments = [x.contiguous() if isinstance(x, Tensor) else x for x in map(known.get, kernel.arg_names)]
        if all(grid):
            with torch.cuda.device(self.x.device) if self.x.is_cuda else nullcontext():
                kernel[grid](*arguments, num_warps=tile.warps, num_stages=tile.stages)
        return out


def runs_on(descriptors: Tensor) -> bool:
    import triton

    return descriptors.is_cuda or bool(triton.knobs.runtime.interpret)


@cache
def shared_memory(device: torch.device) -> int:
    """That one program may use."""
    card: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return 0 if card is None else int(card.shared_memory_per_block_optin)


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)
