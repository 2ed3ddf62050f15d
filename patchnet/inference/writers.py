"""Predictions and codes as files, written as they come."""

import csv
import json
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from shutil import copyfileobj
from typing import IO

import numpy as np

from patchnet import files
from patchnet.inference.prediction import Prediction

FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(predictions: Iterable[Prediction], out: IO[str], top_k: int) -> None:
    """A name that a spreadsheet would run as a formula gets ./ before it if it is a path, and ' if it is a class."""
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([f"{name}{f'_{rank}' * (rank > 1)}" for rank in range(top_k + 1) for name in _columns(rank)])
    for found in predictions:
        row = [_as_text(found.path or "", "./")]
        for label, probability in [(found.label, found.probability), *found.top[1:]]:
            row += [_as_text(label, "'"), f"{probability:.6f}"]
        # A spreadsheet set to semicolons or tabs would split an unquoted name there, and could start a formula.
        risky = any(sign in cell for cell in row for sign in ";\t\r")
        (csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_ALL) if risky else writer).writerow(row)
        out.flush()


def write_json_lines(predictions: Iterable[Prediction], out: IO[str]) -> None:
    for found in predictions:
        top = [{"label": label, "probability": probability} for label, probability in found.top]
        print(json.dumps({**found._asdict(), "top": top}), file=out, flush=True)


def write_codes(batches: Iterable[tuple[list[str | None], np.ndarray]], path: Path) -> int:
    """An .npz file of `paths` and `codes`, unless there are none. Gives their number."""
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
    except _Nothing:
        pass
    return len(paths)


class _Nothing(Exception):
    """Leaves an earlier file in place."""


def _columns(rank: int) -> tuple[str, ...]:
    return ("label", "probability") if rank else ("path",)


def _as_text(name: str, guard: str) -> str:
    return guard + name if name.lstrip(" ").startswith(FORMULA_SIGNS) else name
