"""A split's codes in temporary files, so that memory does not grow with the split."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.tasks.features import Split

BLOCK = 1 << 24  # elements read at a time
LEAST_ROWS = 256


class Codes:
    """This rank's rows of `split`, one file for each branch. The system deletes the files, even after a kill."""

    def __init__(self, split: Split, widths: Mapping[str, int], folder: Path, device: torch.device) -> None:
        self.split, self.widths, self.folder, self.device = split, dict(widths), folder, device
        self.files = {name: tempfile.TemporaryFile(dir=folder) for name in widths}  # noqa: SIM115
        for file in self.files.values():
            weakref.finalize(self, file.close)

    def extend(self, batches: Iterable[Mapping[str, Tensor]]) -> "Codes":
        for codes in batches:
            for name, code in codes.items():
                try:
                    self.files[name].write(code.float().cpu().contiguous().numpy().data)
                    self.files[name].flush()
                except OSError as error:
                    remedy = "Free some space, or set --model.cache.dir."
                    raise PatchNetError(f"Cannot write codes in {self.folder}: {error.strerror}. {remedy}") from error
        return self

    def blocks(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        """This rank's rows in order. A block is valid until the next is read."""
        names, count = list(names), len(self.split.rows)
        step = max(LEAST_ROWS, BLOCK // sum(self.widths[name] for name in names))
        buffers = {name: torch.empty(min(step, count), self.widths[name], dtype=torch.float32) for name in names}
        for start in range(0, count, step):
            yield {name: self._read(name, start, buffers[name][: count - start]).to(self.device) for name in names}

    def gather(self, name: str, rows: Tensor) -> Tensor:
        """One branch's codes for sorted `rows` of the whole split, on every rank."""
        places = torch.isin(self.split.rows, rows).nonzero()[:, 0]
        local = torch.empty(len(places), self.widths[name], dtype=torch.float32)
        for row, place in zip(local.split(1), places.tolist()):
            self._read(name, place, row)
        return self.split.in_order(local, self.split.rows[places]).to(self.device)

    def _read(self, name: str, start: int, into: Tensor) -> Tensor:
        self.files[name].seek(4 * start * self.widths[name])
        self.files[name].readinto(into.numpy().data)  # type: ignore[attr-defined]
        return into
