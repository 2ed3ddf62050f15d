"""A `path,label[,split][,group]` table, as a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from datamodules.items import SPLIT_NAMES, Item
from patchnet.errors import PatchNetError
from patchnet.files import read_text, tidy

HEADER_WITHIN = 20  # lines; a title may stand above the header
COLUMNS = {  # each column's own name, which wins over the others that people give it
    "path": "(image|img|photo|picture|file)(file)?(name|path)?",
    "label": "(class|category|scene|label)(name|label)?|target",
    "split": "(data|sub)?set|partition",
    "group": "groupid",
}
NO_VALUE = re.compile(r"#(n/a|name\?|(value|ref|num|null|div/0|spill|calc)!)|n/a|nan|null|<na>|\?+|-+", re.IGNORECASE)


def table(path: Path) -> list[Item]:
    """Paths are absolute, or relative to the table's folder."""
    rows, items = list(_rows(path)), dict[Path, Item]()
    labels = _labels({tidy(row["label"]) for _, row in rows})
    for line, row in rows:
        where, label = f"Line {line} of {path}", tidy(row["label"])
        if not row["path"] or not label:
            raise PatchNetError(f"{where} lacks a {'label' if row['path'] else 'path'}; fill it in or remove the line.")
        if blanks := [name for name in ("label", "group") if NO_VALUE.fullmatch(row.get(name, ""))]:
            raise PatchNetError(
                f"{where} has {row[blanks[0]]} in place of a {blanks[0]}; fill it in or remove the line."
            )
        parts = [part.strip(" []'\"") for part in re.split("[;,+&]", label)]
        if "|" in label or (len(parts) > 1 and set(parts) <= labels.keys()):
            raise PatchNetError(f"{where} has several labels, {label}; a photograph can have only one.")
        split = row.get("split", "").lower()
        if split and split not in SPLIT_NAMES:
            raise PatchNetError(f"{where} has the split {row['split']!r}; write train, val or test.")
        group = _whole(tidy(row.get("group", "")).casefold()) or None
        item = Item(_located(path.parent, row["path"]), labels[label], SPLIT_NAMES.get(split), group)
        if items.setdefault(item.path, item) != item:
            raise PatchNetError(f"{where} lists {row['path']} again, with other values; keep one of the lines.")
    if not items:
        raise PatchNetError(f"{path} lists no images under its header.")
    return sorted(items.values(), key=lambda item: item.path)


def _labels(written: set[str]) -> dict[str, str]:
    """The class of each spelling. A spreadsheet or pandas writes the number 1 as 1.0 too."""
    numbered = all(_whole(label).isdigit() for label in written)
    return {label: _whole(label) if numbered or _whole(label) in written else label for label in written}


def _whole(text: str) -> str:
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = read_text(path)
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            if header := next((row for row in islice(reader, HEADER_WITHIN) if _is_header(row)), None):
                break
        else:
            raise PatchNetError(f"{path} needs a header with the columns path and label; split and group are optional.")
        found, line = [], reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise PatchNetError(f"Line {line} of {path} has more cells than the header; quote its text.")
            if any(cells) and _names(cells) != _names(header):
                found.append((line, cells + [""] * len(header)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise PatchNetError(
            f"{path} is not CSV up to line {reader.line_num}, as after a lone quote: {error}."
        ) from error
    places = _places(path, header, [cells for _, cells in found])
    for line, cells in found:
        # A remark may run over several lines, but a line that names a photograph is a row that a quote has swallowed.
        for swallowed in (rest.split(delimiter) for cell in cells for rest in cell.splitlines()[1:]):
            named = "".join(swallowed[places["path"] :][:1]).strip(' "')
            if named and os.path.isfile(_located(path.parent, named)):  # noqa: PTH113 (never raises)
                raise PatchNetError(f"Line {line} of {path} opens a quote that runs into the row of {named}; close it.")
        yield line, {name: cells[place] for name, place in places.items()}


def _names(header: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell).lower() for cell in header]


def _candidates(header: list[str], column: str) -> list[int]:
    names = list(enumerate(_names(header)))
    return [i for i, name in names if name == column] or [i for i, name in names if re.fullmatch(COLUMNS[column], name)]


def _is_header(row: list[str]) -> bool:
    return bool(_candidates(row, "path") and _candidates(row, "label"))


def _places(path: Path, header: list[str], rows: list[list[str]]) -> dict[str, int]:
    places = {}
    for column in COLUMNS:
        found = _candidates(header, column)
        if column == "split" and "split" not in _names(header):  # a `set` may as well be an album
            found = [place for place in found if any(row[place].lower() in SPLIT_NAMES for row in rows)]
        if len(found) > 1:
            both = " and ".join(header[place].strip() for place in found)
            raise PatchNetError(f"In {path}, the columns {both} could each be the {column}; name only one {column}.")
        if found:
            places[column] = found[0]
    return places


def _located(folder: Path, written: str) -> Path:
    """The file under whichever spelling of its accents the disk has."""
    written = written.replace("\\", "/")
    spellings = dict.fromkeys([written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)])
    paths = [
        folder / Path(spelling).expanduser() if spelling[:2] == "~/" else folder / spelling for spelling in spellings
    ]
    return paths[0] if len(paths) == 1 else next((path for path in paths if path.exists()), paths[0])
