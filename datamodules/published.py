"""Published data sets as they lie on disk. Each is one function from its folder to labelled files."""

import re
from pathlib import Path, PurePosixPath

from datamodules.folders import class_folders
from datamodules.items import Item, read_lines
from patchnet.errors import PatchNetError
from patchnet.images import entries, is_image

SUN_PARTITIONS = range(1, 11)


def indoor67(root: Path) -> list[Item]:
    images = _first_folder(root, "Images", "indoorCVPR_09/Images")
    lists = {"train": "TrainImages.txt", "test": "TestImages.txt"}
    return [
        Item(images / line, line.split("/")[0], split)
        for split, name in lists.items()
        for line in read_lines(root / name)
    ]


def sun397(root: Path, partition: int = 1) -> list[Item]:
    if partition not in SUN_PARTITIONS:
        raise PatchNetError(f"SUN397's partitions are 1 to 10, not {partition}.")
    images, lists = _first_folder(root, "SUN397"), _first_folder(root, "Partitions")
    return [
        Item(images / line, _scene(PurePosixPath(line).parent), split)
        for split, name in (("train", "Training"), ("test", "Testing"))
        for line in read_lines(lists / f"{name}_{partition:02}.txt")
    ]


def places365(root: Path) -> list[Item]:
    """The published validation images are the test split, as the test images have no labels."""
    names = {index: _scene(PurePosixPath(name)) for name, index in _pairs(root / "categories_places365.txt")}
    train = _first_folder(root, "data_256_standard", "data_256", "data_large_standard", "data_large", "train")
    lists = {
        "train": (root / "places365_train_standard.txt", train),
        "test": (root / "places365_val.txt", _first_folder(root, "val_256", "val_large", "val")),
    }
    items = []
    for split, (path, images) in lists.items():
        for name, index in _pairs(path):
            if index not in names:
                raise PatchNetError(f"{path} gives {name} the class {index}, which categories_places365.txt lacks.")
            items.append(Item(images / name, names[index], split))
    return items


def places205(root: Path) -> list[Item]:
    images = _first_folder(root, "data/vision/torralba/deeplearning/images256", "images256")
    lists = _first_folder(root, "trainvalsplit_places205")
    return [
        Item(images / name, _scene(PurePosixPath(name).parent), split)
        for split, published in (("train", "train"), ("test", "val"))
        for name, _ in _pairs(lists / f"{published}_places205.csv")
    ]


def caltech256(root: Path) -> list[Item]:
    """Without the clutter class, and without what strays into a class's folder."""
    return [
        Item(path, folder.name[4:])
        for folder in entries(_first_folder(root, "256_ObjectCategories"))
        if re.fullmatch(r"\d{3}\..+", folder.name) and folder.name != "257.clutter" and folder.is_dir()
        for path in entries(folder)
        if path.suffix and is_image(path)
    ]


def imagenet(root: Path) -> list[Item]:
    """The published validation images are the test split."""
    folders = {"train": root / "train", "test": root / "val"}
    return [item._replace(split=split) for split, folder in folders.items() for item in class_folders(folder)]


def _first_folder(root: Path, *names: str) -> Path:
    return next((root / name for name in names if (root / name).is_dir()), root)


def _scene(folder: PurePosixPath) -> str:
    """a/arena/hockey is the class arena/hockey."""
    return "/".join(folder.parts[1:])


def _pairs(path: Path) -> list[tuple[str, int]]:
    pairs = []
    for line in read_lines(path):
        found = re.fullmatch(r"(.+?)[\s,;]+(\d+)", line)
        if found is None:
            raise PatchNetError(f"Each line of {path} must be a name and a class number, not {line[:80]!r}.")
        pairs.append((found[1], int(found[2])))
    return pairs
