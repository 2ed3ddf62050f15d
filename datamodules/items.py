"""A labelled file, and what every way of listing them shares."""

from pathlib import Path
from typing import NamedTuple

from patchnet.errors import PatchNetError
from patchnet.files import read_text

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


def read_lines(path: Path) -> list[str]:
    """A list's lines that hold something, with forward slashes and no leading one."""
    lines = [line.strip().replace("\\", "/").lstrip("/") for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise PatchNetError(f"The list {path} is empty; copy it again.")
    return lines
