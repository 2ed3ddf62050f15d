"""Any DataModule's loaders and batches, checked."""

import pickle
import tempfile
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import accumulate, chain
from mmap import ACCESS_READ, mmap
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Dataset

from patchnet import ranks
from patchnet.errors import PatchNetError

Loader = DataLoader[Any]
SPLITS = ("train", "val", "test")
UNLABELLED = "unlabelled"  # a further split, which comes last
HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def loaders_of(datamodule: LightningDataModule, splits: tuple[str, ...] = SPLITS) -> dict[str, Loader]:
    """The loaders of a DataModule that is set up, without the splits that it lacks or that are empty."""
    hooks = {split: f"{split}_dataloader" for split in splits}
    given = {split: hook for split, hook in hooks.items() if is_overridden(hook, datamodule, LightningDataModule)}
    return checked({split: getattr(datamodule, hook)() for split, hook in given.items()})


def loaders_in_fit(trainer: Trainer) -> dict[str, Loader]:
    """What was passed to `Trainer.fit`, be it a DataModule or bare loaders."""
    if (datamodule := datamodule_of(trainer)) is not None:
        return loaders_of(datamodule, SPLITS[:2])
    trainer.fit_loop.setup_data()
    if trainer.enable_validation:
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
    return checked({"train": trainer.train_dataloader, "val": trainer.val_dataloaders})


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return getattr(trainer, "datamodule", None)


def checked(loaders: dict[str, Any]) -> dict[str, Loader]:
    found = {}
    for split, loader in loaders.items():
        if isinstance(loader, list | tuple) and len(loader) <= 1:
            loader = loader[0] if loader else None
        if loader is not None and not isinstance(loader, DataLoader):
            raise PatchNetError(
                f"Each split must be one DataLoader of (images, labels), not a {type(loader).__name__}."
            )
        if loader is not None and indices(loader) != []:
            found[split] = loader
    return found


def class_names(datamodule: object, loader: Loader) -> list[str] | None:
    dataset = loader.dataset
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    names = getattr(datamodule, "classes", None) or getattr(dataset, "classes", None)
    return None if names is None else [str(name) for name in names]


def indices(loader: Loader) -> list[int] | None:
    """Each item that the loader can draw, once. None for a stream, or for a dataset that batches itself."""
    dataset = loader.dataset
    if isinstance(dataset, data.IterableDataset) or loader.batch_sampler is None or not isinstance(dataset, Sized):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, data.DistributedSampler) and sampler.dataset is not dataset:
        return sorted(set(sampler.dataset))  # type: ignore[call-overload]  # Lightning's wrapper of another sampler
    whole = data.SequentialSampler | data.RandomSampler | data.DistributedSampler | data.WeightedRandomSampler
    if isinstance(sampler, whole):
        return list(range(len(dataset)))
    with torch.random.fork_rng(devices=[]):
        return sorted({int(index) for index in (chain(*loader.batch_sampler) if sampler is None else sampler)})


def unpadded(loader: Any) -> int | None:
    """How many of this rank's items are its own. A DistributedSampler repeats some, to give each rank as many."""
    loader = loader[0] if isinstance(loader, list | tuple) else loader
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if not isinstance(sampler, data.DistributedSampler):
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def unpack(batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, list | tuple) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
        raise PatchNetError("A batch must be a pair of tensors: images (B, 3, H, W) and class indices (B).")
    images, labels = batch[:2]
    if labels.ndim != 1 or labels.is_floating_point():
        raise PatchNetError(f"Labels must be class indices (B), not {labels.dtype} {tuple(labels.shape)}.")
    return images, labels.long()


def has_hooks(datamodule: LightningDataModule | None) -> bool:
    return datamodule is not None and any(is_overridden(hook, datamodule, LightningDataModule) for hook in HOOKS)


def through_hooks(datamodule: LightningDataModule, batch: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """A batch on the device, as the DataModule's hooks make it when nothing trains."""
    with _between_loops(datamodule.trainer):
        batch = datamodule.transfer_batch_to_device(datamodule.on_before_batch_transfer(batch, 0), device, 0)
        return unpack(datamodule.on_after_batch_transfer(batch, 0))


@contextmanager
def _between_loops(trainer: Trainer | None) -> Iterator[None]:
    state = trainer and trainer.state
    stage = state and state.stage
    try:
        if state:
            state.stage = None
        yield
    finally:
        if state:
            state.stage = stage  # type: ignore[assignment]


class Spooled(Dataset[tuple[Tensor, Tensor]]):
    """A stream's items, from all ranks, in a temporary file, so that they can be read again and by number."""

    def __init__(self, stream: Loader) -> None:
        sizes, batches = [0], map(unpack, stream)
        with tempfile.TemporaryFile() as file:
            while any(found := ranks.gather(next(batches, None))):
                for image, label in chain(*(zip(*batch) for batch in found if batch)):
                    sizes.append(file.write(pickle.dumps((image.numpy(), int(label)))))
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self.starts, self.content = list(accumulate(sizes)), mmap(file.fileno(), 0, access=ACCESS_READ)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self.content[self.starts[index] : self.starts[index + 1]])
