"""From a root on disk to labelled files that exist."""

import os
from collections import defaultdict
from pathlib import Path

from datamodules import published
from datamodules.folders import class_folders
from datamodules.items import Item
from datamodules.table import table
from patchnet.errors import PatchNetError, some

READERS = {
    "folders": class_folders,
    "table": table,
    "indoor67": published.indoor67,
    "places365": published.places365,
    "places205": published.places205,
    "caltech256": published.caltech256,
    "imagenet": published.imagenet,
}
SIGNS = {
    "indoor67": ["TrainImages.txt"],
    "sun397": ["Training_01.txt", "Partitions/Training_01.txt", "ClassName.txt"],
    "places365": ["places365_train_standard.txt"],
    "places205": ["train_places205.csv", "trainvalsplit_places205"],
    "caltech256": ["257.clutter", "256_ObjectCategories"],
    "imagenet": ["train/n01440764"],
}


def layout_of(root: Path) -> str:
    if root.is_file():
        return "table"
    return next((name for name, signs in SIGNS.items() if any((root / sign).exists() for sign in signs)), "folders")


def list_items(root: Path, layout: str, partition: int = 1) -> list[Item]:
    if layout != "sun397" and layout not in READERS:
        raise PatchNetError(f"The layout must be auto, sun397 or one of {', '.join(READERS)}, not {layout!r}.")
    items = published.sun397(root, partition) if layout == "sun397" else READERS[layout](root)
    if not items:
        raise PatchNetError(f"{root} holds no labelled photographs in the {layout} layout.")
    if missing := [item.path for item in items if not os.path.isfile(item.path)]:  # noqa: PTH113 (never raises)
        raise PatchNetError(f"{len(missing)} of {len(items)} listed images are missing: {some(missing)}.")
    spellings = defaultdict(list)
    for label in sorted({item.label for item in items}):
        spellings[label.casefold()].append(label)
    # Letters are classes of their own in both cases; longer names that differ only so are a slip.
    if slips := [" and ".join(labels) for labels in spellings.values() if len(labels) > 1 and len(labels[0]) > 1]:
        raise PatchNetError(f"These class names differ only in case: {some(slips)}. Spell each class one way.")
    return items
