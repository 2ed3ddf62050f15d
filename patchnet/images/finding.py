"""Which of a folder's files are photographs."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from PIL import ExifTags, Image

from patchnet import files
from patchnet.images.decoding import open_image

SUFFIXES = frozenset("jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif hif ppm pgm jp2".split())  # noqa: SIM905
# Previews and raw files, which lie beside a photograph and start like a picture.
SIDECARS = frozenset(
    "thm raw dng gpr cr2 cr3 crw nef nrw arw sr2 srf orf ori pef ptx rw2 rwl srw 3fr fff iiq cap eip erf mef mos mrw"  # noqa: SIM905
    " kdc dcr dcs k25 raf x3f".split()
)
LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
HEAT_MAP = re.compile(r"\d{4,}-[\w-]*\.png")


def entries(folder: Path) -> list[Path]:
    """What `folder` holds, sorted, without hidden files, system litter and what patchnet wrote there."""
    found = [path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in LITTER]
    if folder / files.EXPLANATIONS in found:
        found = [path for path in found if not HEAT_MAP.fullmatch(path.name)]
    return sorted(path for path in found if _suffix(path) in SUFFIXES or not _is_output(path))


def is_image(path: Path) -> bool:
    """Whether the file is meant as a photograph: by its extension or, with any other, by its header."""
    if _suffix(path) in SUFFIXES:
        return True
    if _suffix(path) in SIDECARS or not path.is_file():
        return False
    try:
        with open_image(path) as image:
            # A raw file is a TIFF whose first picture is a preview, or which keeps its data in sub-directories.
            tags = getattr(image, "tag_v2", {})
            return not (tags.get(ExifTags.Base.NewSubfileType, 0) & 1 or ExifTags.Base.SubIFDs in tags)
    except Image.DecompressionBombError:
        return True
    except Exception:  # a video, a note, a database: Pillow's plugins each refuse in their own way
        return False


def find_images(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """The photographs under `folder` at any depth, in sorted order. Links are followed, to each folder once."""
    seen = set() if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in entries(folder):
        if path.is_dir():
            yield from find_images(path, seen)
        elif is_image(path):
            yield path


def _suffix(path: Path) -> str:
    return path.suffix[1:].lower()


def _is_output(folder: Path) -> bool:
    """Whether it is a run, a folder of runs, or a folder whose only pictures are heat maps."""
    if not folder.is_dir():
        return False
    if (folder / files.EXPLANATIONS).exists():
        return not any(path.is_dir() or is_image(path) for path in entries(folder))
    with os.scandir(folder) as inside:
        return files.is_run(folder) or (
            any(path.is_dir() and files.is_run(Path(path)) for path in islice(inside, 8))
            and next(find_images(folder), None) is None
        )
