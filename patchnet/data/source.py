"""Every image of a fit by its row, whichever DataModule it comes from."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
import xxhash
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from patchnet import ranks
from patchnet.data import loaders
from patchnet.data.loaders import Loader
from patchnet.data.protocols import ListedImages, Listing, SceneData
from patchnet.grid import resize
from patchnet.images import check_range, twins, unit_range
from patchnet.progress import progress

COMPARED = 32  # images are loaded twice, to see whether they are augmented


class Part(NamedTuple):
    """One split."""

    loader: Loader
    items: list[int]  # in the loader's dataset
    start: int  # its first row


class ImageSource:
    """The splits' images one after another. `listing` has a line for each row.

    A dataset that does not list its images is read once here, for their labels and signatures.
    """

    def __init__(self, splits: dict[str, Loader], datamodule: LightningDataModule | None, device: torch.device) -> None:
        self.datamodule, self.device, self.parts = datamodule, device, dict[str, Part]()
        self.hooks = datamodule if loaders.has_hooks(datamodule) else None
        self.classes = loaders.class_names(datamodule, next(iter(splits.values())))
        self.splits: list[str] = []
        for split, loader in splits.items():
            if loaders.indices(loader) is None:
                loader = DataLoader(loaders.Spooled(loader), loader.batch_size or 16)
            items = loaders.indices(loader) or []
            self.parts[split] = Part(loader, items, len(self.splits))
            self.splits += [split] * len(items)
        with isolate_rng():
            self.random = any(self._is_random(part) for part in self.parts.values())
            columns = list(zip(*map(self._listing, self.parts.values())))
        lists: Any = [list(chain(*column)) for column in columns[:3]]
        self.listing = Listing(lists[0], lists[1], lists[2], torch.cat(columns[3]), torch.cat(columns[4]))

    @property
    def cacheable(self) -> bool:
        """Whether a row's digest stands for the image that the networks get."""
        return not (self.random or self.hooks)

    @property
    def augments(self) -> bool:
        dataset = self.parts["train"].loader.dataset
        return not self.cacheable or (isinstance(dataset, ListedImages) and dataset.plain() is not dataset)

    def batch_size(self, suited: int) -> int:
        """For a pass without gradients: the user's, or else the one that is `suited` to the device."""
        is_free = isinstance(self.datamodule, SceneData) and self.datamodule.batch_size is None
        return suited if is_free else next(iter(self.parts.values())).loader.batch_size or suited

    def load(self, rows: list[int], augmented: bool = False) -> Any:
        """The batch that the first row's own loader would make of these rows."""
        samples = []
        for split, run in groupby(rows, self.splits.__getitem__):
            loader, items, start = self.parts[split]
            dataset: Any = loader.dataset
            dataset = dataset.plain() if isinstance(dataset, ListedImages) and not augmented else dataset
            chosen, many = [items[row - start] for row in run], getattr(dataset, "__getitems__", None)
            samples.append(many(chosen) if many else [dataset[item] for item in chosen])
        return self.parts[self.splits[rows[0]]].loader.collate_fn(list(chain(*samples)) if samples[1:] else samples[0])

    def images(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The images and labels in a loaded batch. A DataModule's hooks also move them to the device."""
        return loaders.through_hooks(self.hooks, batch, self.device) if self.hooks else loaders.unpack(batch)

    def batched(self, rows: Iterable[int], size: int) -> list[list[int]]:
        runs = [list(run) for _, run in groupby(rows, self.splits.__getitem__)]
        return [run[start : start + size] for run in runs for start in range(0, len(run), size)]

    def loader(self, batches: Iterable[list[int]], load: Callable[..., Any], lasting: bool = False) -> Loader:
        """`load` of each list of rows, in the workers that the user's own loader asks for."""
        like = next(iter(self.parts.values())).loader
        return DataLoader(
            _Batches(load),
            batch_sampler=batches,
            collate_fn=_as_it_is,
            num_workers=like.num_workers,
            pin_memory=like.pin_memory or self.device.type == "cuda",
            worker_init_fn=like.worker_init_fn,
            multiprocessing_context=like.multiprocessing_context,
            persistent_workers=lasting and like.num_workers > 0,
            generator=torch.Generator().manual_seed(0),  # or each pass would draw from the global generator
        )

    def stream(self, rows: Tensor, title: str, size: int = 16) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels of these rows, in order."""
        batches = self.batched(rows.tolist(), self.batch_size(size))
        return map(self.images, progress(self.loader(batches, self.load), title, unit="batch"))

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned needs the datasets, and not the DataModule with its Trainer and model."""
        return {**vars(self), "datamodule": None, "hooks": bool(self.hooks)}

    def _is_random(self, part: Part) -> bool:
        if isinstance(part.loader.dataset, ListedImages):
            return False
        rows = list(range(part.start, part.start + min(COMPARED, len(part.items))))
        return any(ranks.gather(not torch.equal(*(self.images(self.load(rows))[0] for _ in range(2)))))

    def _listing(self, part: Part) -> Listing:
        dataset, items = part.loader.dataset, part.items
        if isinstance(dataset, ListedImages):
            columns: Any = (x[items] if isinstance(x, Tensor) else [x[i] for i in items] for x in dataset.listing())
            return Listing(*columns)
        rows, found = ranks.share(torch.arange(part.start, part.start + len(items))), list[Any]()
        for images, labels in self.stream(rows, "reading"):
            check_range(images := images.cpu())
            small = resize(unit_range(images).float().reshape(len(images), -1, *images.shape[-3:])[:, 0], twins.SIDE)
            signatures = map(twins.signature, (255 * small).round().clamp(0, 255).byte().numpy())
            found += zip(labels.tolist(), digests_of(images), signatures)
        classes, digests, marks = zip(*ranks.interleaved(found))
        return Listing(
            [""] * len(items), list(classes), [None] * len(items), torch.tensor(digests), twins.stacked(marks)
        )


def digests_of(images: Tensor) -> list[int]:
    """63 bits of each image's pixels."""
    return [xxhash.xxh3_64_intdigest(row.data) >> 1 for row in images.flatten(1).contiguous().view(torch.uint8).numpy()]


class _Batches(Dataset[Any]):
    def __init__(self, load: Callable[..., Any]) -> None:
        self.__getitems__ = load


def _as_it_is(batch: Any) -> Any:
    return batch
