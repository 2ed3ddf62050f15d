"""Tile sizes, grids and buffers for the Triton kernels."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from patchnet.errors import PatchNetError

ROOMY = 128 * 1024  # bytes of shared memory for a tile of 64 patches; sm_86 and sm_89 have 99 KB, and take 32
CODEWORD_TILE = 32
WIDTH_TILE = 128  # up to this width, a tile of posteriors is computed once per kernel
STEP = 32
OPTIONS = {"num_warps": 4, "num_stages": 2}
PROGRAMS = 512  # a bag is cut into spans of patches until about this many programs run


class Launcher:
    """The kernels, bound to one batch of descriptors. `inputs` are further pointers, by their kernel names."""

    def __init__(self, descriptors: Tensor, codewords: int, **inputs: Tensor | None) -> None:
        try:
            import triton

            from patchnet.ops import kernels
        except ImportError as error:
            raise PatchNetError("Triton is not installed; use backend='matmul'.") from error
        if not runs_on(descriptors):
            raise PatchNetError("The Triton kernels need CUDA tensors; use backend='matmul'.")
        self.kernels = kernels
        self.descriptors = descriptors.contiguous()
        self.bags, self.patches, self.width = descriptors.shape
        self.codewords = codewords
        self.width_tile = min(WIDTH_TILE, max(16, triton.next_power_of_2(self.width)))
        self.width_tiles = _tiles(self.width, self.width_tile)
        self.patch_tile = 64 if shared_memory(descriptors) >= ROOMY else 32
        self.patch_tiles = self.bags * _tiles(self.patches, self.patch_tile)
        self.inputs = {name: None if tensor is None else tensor.contiguous() for name, tensor in inputs.items()}

    def per_patch(self) -> Tensor:
        out = self._empty(self.bags, self.patches)
        self._run(self.kernels.per_patch, (self.patch_tiles,), OUT=out)
        return out

    def per_codeword(self, second: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Mass (B, K) and moments (B, K, D); the second is (B, K, 0) unless asked for."""
        tiles = (_tiles(self.codewords, CODEWORD_TILE), self.width_tiles)
        wanted = _tiles(PROGRAMS, max(1, self.bags) * tiles[0] * tiles[1])
        span = max(4, _tiles(self.patches, wanted * self.patch_tile)) * self.patch_tile
        spans = max(1, _tiles(self.patches, span))
        shape = (self.bags, spans, self.codewords)
        s0, s1, s2 = self._empty(*shape), self._empty(*shape, self.width), self._empty(*shape, self.width * second)
        grid = (self.bags * spans, *tiles)
        self._run(self.kernels.per_codeword, grid, S0=s0, S1=s1, S2=s2 if second else None, span=span, spans=spans)
        # Partial sums instead of atomic additions keep the result the same from run to run.
        return (s0[:, 0], s1[:, 0], s2[:, 0]) if spans == 1 else (s0.sum(1), s1.sum(1), s2.sum(1))

    def input_gradients(self, of_assignments: Tensor | None = None) -> Tensor:
        """The descriptors' gradient; the assignments' is written into `of_assignments`."""
        out = torch.empty_like(self.descriptors)
        self._run(self.kernels.input_gradients, (self.patch_tiles, self.width_tiles), DX=out, DQ=of_assignments)
        return out

    def _empty(self, *shape: int) -> Tensor:
        return self.descriptors.new_empty(shape, dtype=torch.float32)

    def _run(self, kernel: Any, grid: tuple[int, ...], **outputs: Tensor | int | None) -> None:
        sizes = {"N": self.patches, "K": self.codewords, "D": self.width}
        tiles = {"BN": self.patch_tile, "BK": CODEWORD_TILE, "BD": self.width_tile, "STEP": min(STEP, self.width_tile)}
        known = {"X": self.descriptors, **self.inputs, **outputs, **sizes, **tiles}
        if all(grid):
            with torch.cuda.device(self.descriptors.device) if self.descriptors.is_cuda else nullcontext():
                kernel[grid](**{name: known.get(name) for name in kernel.arg_names}, **OPTIONS)


def runs_on(descriptors: Tensor) -> bool:
    import triton

    return descriptors.is_cuda or bool(triton.knobs.runtime.interpret)


def shared_memory(descriptors: Tensor) -> int:
    """That one program may use."""
    if not descriptors.is_cuda:
        return 0
    card: Any = torch.cuda.get_device_properties(descriptors.device)
    return int(card.shared_memory_per_block_optin)


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)
