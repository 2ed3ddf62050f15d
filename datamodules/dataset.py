"""Labelled files as a Dataset, and its loader."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as transforms

from datamodules.collection import Collection
from datamodules.workers import mapped, obey_parent_only, worker_count
from patchnet.data.protocols import Listing
from patchnet.images import read_image
from patchnet.images.decoding import photograph

Transform = Callable[[Any], Any] | None


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """One split's photographs as (3, size, size) bytes, with each one's place in `classes`, or else -1."""

    def __init__(self, collection: Collection, split: str, classes: list[str], size: int, transform: Transform) -> None:
        self.collection, self.rows, self.classes, self.size = collection, collection.rows[split], classes, size
        items, places = (
            [collection.items[row] for row in self.rows],
            {name: place for place, name in enumerate(classes)},
        )
        self.paths, self.labels = [str(item.path) for item in items], [places.get(item.label, -1) for item in items]
        self.transform = transform

    def listing(self) -> Listing:
        groups = [self.collection.groups[row] for row in self.rows]
        return Listing(self.paths, self.labels, groups, *self.collection.checked(self.rows))

    def plain(self) -> "LabelledImages":
        other = self if self.transform is None else copy.copy(self)
        other.transform = None
        return other

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        if self.transform is None:
            return read_image(self.paths[row], self.size), self.labels[row]
        # Larger than needed and in its own shape, so that a crop still has real pixels.
        image = transforms.to_image(self.transform(photograph(self.paths[row], 2 * self.size, squash=False)))
        return transforms.resize(image, [self.size, self.size]).as_subclass(Tensor).expand(3, -1, -1), self.labels[row]

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, int]]:
        if self.transform is not None:  # threads would draw in no fixed order
            return [self[row] for row in rows]
        return mapped(self.__getitem__, rows)


def loader(images: LabelledImages, batch_size: int | None, workers: int | None, shuffle: bool) -> DataLoader[Any]:
    on_gpu = torch.cuda.is_available()
    if batch_size is None:  # few images still get some twenty steps an epoch
        batch_size = min(64, max(16, len(images) // 20)) if on_gpu else 16
    workers = worker_count(workers, len(images) // batch_size)
    return DataLoader(
        images,
        batch_size,
        shuffle=shuffle and len(images) > 0,
        num_workers=workers,
        pin_memory=on_gpu,
        persistent_workers=shuffle and workers > 0,
        worker_init_fn=obey_parent_only,
    )
