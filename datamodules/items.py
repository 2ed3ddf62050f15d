"""A labelled file, and what every way of listing them shares."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from patchnet.errors import PatchNetError

MOST_LIST_BYTES = 2 * 10**9
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Item(NamedTuple):
    path: Path
    label: str
    split: str | None = None  # train, val or test, if the data says
    group: str | None = None  # images of one group stay in one split


def class_name(name: str) -> str:
    """One spelling for accents, which macOS writes apart from their letters, and for spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def read_text(path: Path) -> str:
    if not path.is_file():
        raise PatchNetError(f"There is no list at {path}.")
    if path.stat().st_size > MOST_LIST_BYTES:
        raise PatchNetError(f"{path} is over the limit of {MOST_LIST_BYTES // 10**9} GB for a list of files.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PatchNetError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8).") from error


def read_lines(path: Path) -> list[str]:
    """A list's lines that hold something, with forward slashes and no leading one."""
    lines = [line.strip().replace("\\", "/").lstrip("/") for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise PatchNetError(f"The list {path} is empty; copy it again.")
    return lines
