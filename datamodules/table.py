"""A `path,label[,split][,group]` table, as a spreadsheet saves it."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from datamodules.items import SPLIT_NAMES, Item, class_name, read_text
from patchnet.errors import PatchNetError

HEADER_WITHIN = 20  # lines; a title may stand above the header


def table(path: Path) -> list[Item]:
    """Paths are absolute, or relative to the table's folder."""
    items: dict[Path, Item] = {}
    for line, row in _rows(path):
        where = f"Line {line} of {path}"
        if not row["path"] or not row["label"]:
            raise PatchNetError(f"{where} lacks a {'label' if row['path'] else 'path'}; fill it in or remove the line.")
        split = row.get("split", "").lower()
        if split and split not in SPLIT_NAMES:
            raise PatchNetError(f"{where} has the split {row['split']!r}; write train, val or test.")
        group = class_name(row.get("group", "")).casefold() or None
        item = Item(_located(path.parent, row["path"]), class_name(row["label"]), SPLIT_NAMES.get(split), group)
        if items.setdefault(item.path, item) != item:
            raise PatchNetError(f"{where} lists {row['path']} again, with other values; keep one of the lines.")
    if not items:
        raise PatchNetError(f"{path} lists no images under its header.")
    return sorted(items.values(), key=lambda item: item.path)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = read_text(path)
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            headers = ([cell.strip().lower() for cell in row] for row in islice(reader, HEADER_WITHIN))
            if header := next((row for row in headers if {"path", "label"} <= set(row)), None):
                break
        else:
            raise PatchNetError(
                f"{path} needs a header with the columns path and label, and optionally split and group."
            )
        if twice := [name for name in ("path", "label", "split", "group") if header.count(name) > 1]:
            raise PatchNetError(f"{path} has two columns named {twice[0]}; rename one.")
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise PatchNetError(f"Line {reader.line_num} of {path} has more cells than the header; quote its text.")
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield reader.line_num, dict(zip(header, cells + [""] * len(header)))
    except csv.Error as error:
        raise PatchNetError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from error


def _located(folder: Path, written: str) -> Path:
    """The file under whichever spelling of its accents the disk has."""
    written = written.replace("\\", "/")
    spellings = dict.fromkeys([written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)])
    paths = [
        folder / Path(spelling).expanduser() if spelling[:2] == "~/" else folder / spelling for spelling in spellings
    ]
    return paths[0] if len(paths) == 1 else next((path for path in paths if path.exists()), paths[0])
