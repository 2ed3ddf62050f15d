"""Class folders, with or without train, val and test folders above them."""

from pathlib import Path

from datamodules.items import SPLIT_NAMES, Item
from patchnet.errors import PatchNetError, some
from patchnet.files import tidy
from patchnet.images import entries, find_images, is_image
from patchnet.progress import log


def class_folders(root: Path) -> list[Item]:
    folders = _subfolders(root)
    splits = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # "train" may be a class, as "bus" is: a split's folder holds folders, where a class's holds photographs.
    if not any(map(_subfolders, splits)) or (len(splits) == 1 and any(map(_holds_images, folders))):
        return _classes(root, None)
    if others := [folder.name for folder in folders if folder not in splits]:
        log.warning("Left out beside the split folders of %s: %s.", root, some(others))
    items = []
    for folder in splits:
        if _subfolders(folder):
            items += _classes(folder, SPLIT_NAMES[folder.name.lower()])
        else:
            log.warning("%s has no class folders, so it is left out.", folder)
    return items


def _classes(parent: Path, split: str | None) -> list[Item]:
    folders = _subfolders(parent)
    if not folders:
        raise PatchNetError(f"{parent} has no class folders; put each class's photographs in a folder of its name.")
    if loose := [path.name for path in entries(parent) if path.is_file() and is_image(path)]:
        log.warning("%d images in %s are in no class folder, and are left out: %s.", len(loose), parent, some(loose))
    found = {folder: list(find_images(folder, {parent.resolve()})) for folder in folders}
    empty = [folder for folder, paths in found.items() if not paths]
    if empty and split in (None, "train"):
        raise PatchNetError(f"These class folders hold no photographs: {some(empty)}. Fill or remove them.")
    return [Item(path, tidy(folder.name), split) for folder, paths in found.items() for path in paths]


def _subfolders(parent: Path) -> list[Path]:
    found = entries(parent)
    if broken := [path for path in found if path.is_symlink() and not path.exists() and not path.suffix]:
        raise PatchNetError(f"These links lead nowhere: {some(broken)}. Mend or remove them.")
    return [path for path in found if path.is_dir()]


def _holds_images(folder: Path) -> bool:
    return folder.name.lower() not in SPLIT_NAMES and any(is_image(path) for path in entries(folder))
