"""Whole images for a model that samples its patches densely."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from datamodules.collection import Collection, class_names
from datamodules.dataset import LabelledImages, Transform, loader
from datamodules.items import Item
from datamodules.listing import layout_of, list_items
from datamodules.scenes import demo_folder
from patchnet.data.protocols import Learner
from patchnet.errors import PatchNetError
from patchnet.images.finding import find_images
from patchnet.images.twins import Seen
from patchnet.progress import log
from patchnet.settings import Cache, Data, Grid, Layout
from patchnet.words import matched

CALTECH_TRAINING_IMAGES = 30


class DensePatchDataModule(LightningDataModule):
    """Labelled photographs as batches of bytes (B, 3, size, size) and class indices. The model's grid cuts the patches.

    `settings.Data` describes the arguments up to `check`, and `unlabelled`.

    Args:
        image_size: Side that images are squashed to; null for the model's.
        classes: The class names in order, to match a fitted model.
        transform: Augments each training image in the stages that take gradient steps. It gets a PIL image, and gives
            one, or a tensor of bytes or of floats in [0, 1].
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        layout: Layout = Data.layout,
        batch_size: int | None = Data.batch_size,
        workers: int | None = Data.workers,
        test_fraction: float = Data.test_fraction,
        val_fraction: float = Data.val_fraction,
        per_class: int | None = Data.per_class,
        test_per_class: int | None = Data.test_per_class,
        partition: int = Data.partition,
        seed: int = Data.seed,
        check: bool = Data.check,
        image_size: int | None = None,
        classes: Sequence[str] | None = None,
        transform: Transform = None,
        unlabelled: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        name = None if root is None else os.fspath(root)
        counts = per_class, test_per_class
        self.settings = Data(
            name, layout, batch_size, workers, test_fraction, val_fraction, *counts, partition, seed, check
        )
        self.root, self.synthetic = None if root is None else Path(root).expanduser(), root is None
        if self.root is not None and not self.root.exists():
            raise PatchNetError(f"There is nothing at {root}; give a folder of class folders, or a table, as the root.")
        self.unlabelled = None if unlabelled is None else Path(unlabelled).expanduser()
        if self.unlabelled is not None and not (unlabelled and self.unlabelled.is_dir()):
            raise PatchNetError(f"There is no folder of unlabelled photographs at {str(unlabelled)!r}.")
        self.batch_size, self.image_size, self.transform = batch_size, image_size, transform
        self.classes, self.left_out = list(classes or []), 0
        self._served: tuple[Learner | None, Seen | None] = None, None
        self._collection: Collection | None = None

    def serve(self, model: Learner, seen: Seen | None = None) -> None:
        self._served = model, seen

    def setup(self, stage: str | None = None) -> None:
        if self._collection is not None:
            return
        if self.root is None:
            self.root = demo_folder()
            log.info("No data was given, so this runs on synthetic scenes, drawn in %s.", self.root)
        settings, model, (served, seen) = self.settings, self._model, self._served
        layout = layout_of(self.root) if settings.layout == "auto" else settings.layout
        items = list_items(self.root, layout, settings.partition)
        keeps_classes = seen is not None or served is None  # a run's fit starts afresh
        known = self.classes or list(getattr(model, "classes", []) if keeps_classes else [])
        renamed = matched({item.label for item in items}, known)
        items = [item._replace(label=renamed[item.label]) for item in items] if known else items
        classes = class_names(items, known)
        collection = Collection(items, settings.check, getattr(model, "cache", Cache()), settings.workers)
        per_class = {"train": settings.per_class, "test": settings.test_per_class}
        if seen is not None:
            self.left_out = collection.hold_out_unseen(seen)
            collection.limit(per_class, settings.seed)
        else:
            if layout == "caltech256":
                collection.draw_training(settings.per_class or CALTECH_TRAINING_IMAGES, settings.seed)
            fractions = {"val": settings.val_fraction, "test": settings.test_fraction}
            collection.draw_missing(fractions, per_class, settings.seed, getattr(model, "trained_on", Seen()))
        self.classes, self._collection = classes, collection

    @property
    def drawn(self) -> list[str]:
        return [] if self._collection is None else self._collection.drawn

    def images(self, split: str) -> LabelledImages:
        self.setup()
        assert self._collection is not None
        return LabelledImages(
            self._collection, split, self.classes, self._size, self.transform if split == "train" else None
        )

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def unlabelled_dataloader(self) -> DataLoader[Any] | None:
        if self.unlabelled is None:
            return None
        if not (items := [Item(path, "") for path in find_images(self.unlabelled)]):
            raise PatchNetError(f"There are no photographs in {self.unlabelled}.")
        collection = Collection(items, False, getattr(self._model, "cache", Cache()), self.settings.workers)
        images = LabelledImages(collection, "train", [], self._size, None)
        return loader(images, self.batch_size, self.settings.workers, shuffle=False)

    @property
    def _size(self) -> int:
        return int(self.image_size or getattr(self._model, "image_size", Grid.image_size))

    def _loader(self, split: str) -> DataLoader[Any]:
        cached = getattr(self._model, "cached_loader", lambda _: None)(split)
        return cached or loader(self.images(split), self.batch_size, self.settings.workers, shuffle=split == "train")

    @property
    def _model(self) -> Any:
        """A Learner, or any LightningModule."""
        return (self.trainer and self.trainer.lightning_module) or self._served[0]
