"""Predictions and codes as files, written as they come."""

import csv
import json
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import IO

import numpy as np

from patchnet import files
from patchnet.inference.prediction import Prediction

FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r", "\n")


class SheetWriter:
    """CSV in which a name that a spreadsheet would run as a formula gets ./ before it if it is a path, and else '."""

    def __init__(self, out: IO[str], header: Sequence[str]) -> None:
        self.guards = ["./" if name in ("path", "twin") else "'" for name in header]
        self.plain, self.quoted = (
            csv.writer(out, lineterminator="\n", quoting=q) for q in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        )
        self.plain.writerow(header)

    def write(self, cells: Sequence[str | float]) -> None:
        row = [
            _as_text(cell, guard) if isinstance(cell, str) else f"{cell:.6f}" for cell, guard in zip(cells, self.guards)
        ]
        # A spreadsheet set to semicolons or tabs would split an unquoted name there, and could start a formula.
        (self.quoted if any(sign in cell for cell in row for sign in ";\t\r") else self.plain).writerow(row)


def write_csv(predictions: Iterable[Prediction], out: IO[str], top_k: int) -> None:
    ranks = [f"_{rank}" * (rank > 1) for rank in range(1, top_k + 1)]
    writer = SheetWriter(out, ["path", *(name + rank for rank in ranks for name in ("label", "probability"))])
    for found in predictions:
        writer.write(
            [found.path or "", found.label, found.probability, *(cell for pair in found.top[1:] for cell in pair)]
        )
        out.flush()


def write_json_lines(predictions: Iterable[Prediction], out: IO[str]) -> None:
    for found in predictions:
        top = [{"label": label, "probability": probability} for label, probability in found.top]
        print(json.dumps({**found._asdict(), "top": top}), file=out, flush=True)


def write_codes(batches: Iterable[tuple[list[str | None], np.ndarray]], path: Path, model: str) -> int:
    """An .npz file of `paths`, `codes` and the `model` that made them, unless there are none. Gives their number."""
    paths: list[str | None] = []
    try:
        with files.replacing(path) as partial, tempfile.TemporaryFile(dir=path.parent) as rows:
            for names, codes in batches:  # an array's header needs its length, so the rows wait on disk
                paths += names
                rows.write(codes.astype("<f4").data)
            if not paths:
                raise _Nothing
            rows.seek(0)
            with zipfile.ZipFile(partial, "w") as archive:
                with archive.open("paths.npy", "w", force_zip64=True) as member:
                    np.save(member, np.array(paths, dtype=str))
                with archive.open("codes.npy", "w", force_zip64=True) as member:
                    header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), codes.shape[1])}
                    np.lib.format.write_array_header_1_0(member, header)
                    copyfileobj(rows, member)
                with archive.open("model.npy", "w") as member:
                    np.save(member, np.array(model))
    except _Nothing:
        pass
    return len(paths)


class _Nothing(Exception):
    """Leaves an earlier file in place."""


def _as_text(name: str, guard: str) -> str:
    return guard + name if name.lstrip(" ").startswith(FORMULA_SIGNS) else name
