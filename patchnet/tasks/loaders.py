"""Any DataModule's loaders, read the two ways that the stages need: each image once, or shuffled by epoch."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from patchnet import ranks
from patchnet.errors import PatchNetError

Loader = DataLoader[Any]


@dataclass
class Splits:
    train: Loader
    val: Loader | None
    test: Loader | None
    classes: list[str] | None  # None if the data does not name them

    @classmethod
    def of(cls, datamodule: LightningDataModule) -> "Splits":
        """The loaders of a DataModule that is set up. A split that it lacks, or that is empty, is None."""

        def loader(split: str) -> Loader | None:
            hook = f"{split}_dataloader"
            if not is_overridden(hook, datamodule, LightningDataModule):
                return None
            try:
                return one_loader(getattr(datamodule, hook)())
            except AttributeError:  # `setup("fit")` need not have made the test set
                if split != "test":
                    raise
                return None

        train = loader("train")
        if train is None:
            raise PatchNetError("There are no training images; the data needs a train split.")
        return cls(train, loader("val"), loader("test"), class_names(datamodule, train))

    @classmethod
    def of_trainer(cls, module: LightningModule) -> "Splits":
        """What was passed to `Trainer.fit`, be it a DataModule or bare loaders."""
        trainer: Any = module.trainer
        if trainer.datamodule is not None:
            return cls.of(trainer.datamodule)
        # Lightning shows bare loaders only once training has begun, which is after the model must be ready.
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        train = one_loader(trainer.fit_loop._data_source.dataloader())
        if train is None:
            raise PatchNetError("There are no training images; pass a DataModule or a DataLoader.")
        return cls(
            train, one_loader(source.dataloader()) if source.is_defined() else None, None, class_names(None, train)
        )


def one_loader(loaders: Any) -> Loader | None:
    if isinstance(loaders, list | tuple) and len(loaders) <= 1:
        loaders = loaders[0] if loaders else None
    if loaders is not None and not isinstance(loaders, DataLoader):
        raise PatchNetError(f"Each split must be one DataLoader of (images, labels), not a {type(loaders).__name__}.")
    return None if loaders is None or size(loaders) == 0 else loaders


def class_names(datamodule: object, loader: Loader) -> list[str] | None:
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(datamodule, "classes", None) or getattr(dataset, "classes", None)
    return None if names is None else [str(name) for name in names]


def digests(datamodule: object, *splits: str) -> Tensor:
    """Of these splits' files, if the DataModule knows them."""
    return torch.tensor(getattr(datamodule, "file_digests", lambda *_: [])(*splits), dtype=torch.long)


def indices(loader: Loader) -> list[int] | None:
    """Each item that the loader can draw, once. None for a stream, or for a dataset that batches itself."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None or not isinstance(dataset, Sized):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler | WeightedRandomSampler):
        return list(range(len(dataset)))
    with torch.random.fork_rng(devices=[]):
        return sorted({int(index) for index in (chain(*loader.batch_sampler) if sampler is None else sampler)})


def size(loader: Loader | None) -> int | None:
    found = [] if loader is None else indices(loader)
    return None if found is None else len(found)


def once(loader: Loader) -> Loader:
    """This rank's share of the items, in order, without padding. A stream is taken to be this rank's own already."""
    items = indices(loader)
    return loader if items is None else _like(loader, loader.dataset, items[ranks.index() :: ranks.count()])


def joined(first: Loader, second: Loader) -> Loader:
    parts = [Subset(loader.dataset, indices(loader) or []) for loader in (first, second)]
    return _like(first, ConcatDataset(parts), None)


def shuffled(loader: Loader, module: LightningModule, seed: int) -> Loader:
    """Each of the loader's items once an epoch, whatever its own order."""
    items = indices(loader)
    if items is None:
        return loader
    part = Subset(loader.dataset, items)
    return _like(loader, part, _EpochSampler(part, module, seed))


def by_epoch(loader: Loader, module: LightningModule, seed: int) -> Loader:
    """The plainly shuffled `loader`, in an order that depends on the epoch alone, so that a resumed run repeats it."""
    if isinstance(getattr(loader.batch_sampler, "sampler", None), RandomSampler):
        return _like(loader, loader.dataset, _EpochSampler(loader.dataset, module, seed), loader.drop_last)
    return loader


def unpack(batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, list | tuple) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
        raise PatchNetError("A batch must be a pair of tensors: images (B, 3, H, W) and class indices (B).")
    images, labels = batch[:2]
    if labels.ndim != 1 or labels.is_floating_point():
        raise PatchNetError(f"Labels must be class indices (B), not {labels.dtype} {tuple(labels.shape)}.")
    return images, labels.long()


class _EpochSampler(DistributedSampler[int]):
    """Reads the epoch itself: on a resume, Lightning starts the workers before it calls `set_epoch`."""

    def __init__(self, dataset: Any, module: LightningModule, seed: int) -> None:
        super().__init__(dataset, ranks.count(), ranks.index(), seed=seed)
        self.module = module

    def __iter__(self) -> Iterator[int]:
        self.epoch = self.module.current_epoch
        return super().__iter__()


def _like(loader: Loader, dataset: Any, sampler: Any, drop_last: bool = False) -> Loader:
    return DataLoader(
        dataset,
        batch_size=loader.batch_size or 16,
        sampler=sampler,
        drop_last=drop_last,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        persistent_workers=loader.persistent_workers and isinstance(sampler, _EpochSampler),
        generator=torch.Generator().manual_seed(0),  # or each pass would draw from the global generator
    )
