"""Whole images for a model that samples its patches densely."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from datamodules.collection import Collection, class_names
from datamodules.dataset import LabelledImages, loader
from datamodules.listing import Layout, layout_of, list_items
from datamodules.scenes import demo_folder
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.progress import log

CALTECH_TRAINING_IMAGES = 30


class DensePatchDataModule(LightningDataModule):
    """Labelled photographs as batches of bytes (B, 3, size, size) and class indices. The model's grid cuts the patches.

    Args:
        root: A folder of class folders, with or without train, val and test above them; a path,label table; or a
            published data set. Null for synthetic demo scenes.
        layout: How the root is laid out.
        batch_size: Images in a batch, on each device.
        workers: Decoding processes; null for none on a CPU, and the free cores beside a GPU.
        test_fraction: Share of each class to draw as the test split, if the data has none.
        val_fraction: Share of the remaining training images to draw for validation, if the data has none.
        per_class: Use at most this many training images of each class, drawn validation images included.
        test_per_class: Use at most this many test images of each class.
        partition: Which of SUN397's ten.
        seed: Of the drawn splits.
        check: Decode every image first, to find damaged files and repeats.
        image_size: Side that images are squashed to; null for the model's.
        classes: The class names in order, to match a fitted model.
        seen: A fitted model's `seen`, to test it: nothing is drawn, and the test split is what it was not fitted on.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        layout: Layout = "auto",
        batch_size: int = 16,
        workers: int | None = None,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        per_class: int | None = None,
        test_per_class: int | None = None,
        partition: int = 1,
        seed: int = 0,
        check: bool = True,
        image_size: int | None = None,
        classes: Sequence[str] | None = None,
        seen: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not (0 <= test_fraction < 1 and 0 <= val_fraction < 1):
            raise PatchNetError("test_fraction and val_fraction must be at least 0 and below 1, such as 0.2.")
        if any(count is not None and count < 1 for count in (batch_size, per_class, test_per_class)):
            raise PatchNetError("batch_size, per_class and test_per_class must be 1 or more.")
        if root == "":
            raise PatchNetError("The data's root is empty; give a folder, or leave it out for the demo.")
        self.root = None if root is None else Path(root).expanduser()
        if self.root is not None and not self.root.exists():
            raise PatchNetError(f"There is nothing at {root}; give a folder of class folders, or a table, as the root.")
        self.layout, self.partition, self.seed, self.check = layout, partition, seed, check
        self.batch_size, self.workers, self.image_size = batch_size, workers, image_size
        self.fractions = {"val": val_fraction, "test": test_fraction}
        self.per_class = {"train": per_class, "test": test_per_class}
        self.classes = list(classes or [])
        self.synthetic = root is None
        self._seen = None if seen is None else {int(digest) for digest in seen}
        self._collection: Collection | None = None
        self.module: object = None  # the model that it serves, where no Trainer says so

    def setup(self, stage: str | None = None) -> None:
        if self._collection is not None:
            return
        if self.root is None:
            self.root = demo_folder()
            log.info("No data was given, so this runs on synthetic scenes, drawn in %s.", self.root)
        layout = layout_of(self.root) if self.layout == "auto" else self.layout
        items = list_items(self.root, layout, self.partition)
        classes = class_names(items, self.classes or list(getattr(self.trainer and self._module, "classes", [])))
        collection = Collection(items, self.check)
        if self._seen is not None:
            collection.hold_out_unseen(self._seen)
            collection.limit(self.per_class, self.seed)
        else:
            if layout == "caltech256":
                collection.draw_training(self.per_class["train"] or CALTECH_TRAINING_IMAGES, self.seed)
            trained_on = {int(digest) for digest in getattr(self._module, "trained_on", ())}
            collection.draw_missing(self.fractions, self.per_class, self.seed, trained_on)
        self.classes, self._collection = classes, collection

    @property
    def collection(self) -> Collection:
        self.setup()
        assert self._collection is not None
        return self._collection

    @property
    def val_is_drawn(self) -> bool:
        """Whether the validation images were taken from the training images, so that a final fit may use them."""
        return "val" in self.collection.drawn

    def file_digests(self, *splits: str) -> list[int]:
        return self.collection.digests(*splits)

    @property
    def repeats(self) -> int:
        """How many test images stand in another of the data's own splits too."""
        return sum(row in self.collection.repeats for row in self.collection.rows["test"])

    def images(self, split: str) -> LabelledImages:
        items = [self.collection.items[row] for row in self.collection.rows[split]]
        size = self.image_size or getattr(self._module, "image_size", PatchGrid.image_size)
        return LabelledImages(items, self.classes, int(size))

    def train_dataloader(self) -> DataLoader[Any]:
        images = self.images("train")
        return loader(images, self.batch_size, self.workers, shuffle=len(images) > 0)

    def val_dataloader(self) -> DataLoader[Any]:
        return loader(self.images("val"), self.batch_size, self.workers, shuffle=False)

    def test_dataloader(self) -> DataLoader[Any]:
        return loader(self.images("test"), self.batch_size, self.workers, shuffle=False)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    @property
    def _module(self) -> object:
        return self.module if self.trainer is None else self.trainer.lightning_module
