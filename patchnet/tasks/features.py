"""A split's images as cached features."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from patchnet import ranks
from patchnet.errors import PatchNetError
from patchnet.images import check_range
from patchnet.nn.encoder import Encoder, Frozen
from patchnet.progress import progress
from patchnet.settings import Cache
from patchnet.tasks import loaders
from patchnet.tasks.cache import FeatureCache, digest

# Patches in one batch of cached features.
CPU_PATCHES = 4096
DEVICE_PATCHES = 65536


@dataclass(frozen=True)
class Runtime:
    """Where, and at which precision, the networks run."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, trainer: Trainer) -> "Runtime":
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise PatchNetError(
                f"Codebooks need float32 weights: use precision 32 or bf16-mixed, not {trainer.precision}."
            )
        return cls(trainer.strategy.root_device, trainer.precision_plugin.forward_context)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), self.autocast():
            yield


class Split:
    """This rank's share of a split. Its keys and labels are known after the first pass over its loader.

    A row is an image's place in the whole split; `rows` are this rank's, and `labels` cover all ranks.
    """

    def __init__(self, loader: loaders.Loader, name: str) -> None:
        self.loader, self.name = loader, name
        self.keys: list[str] = []
        self.rows = self.labels = torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return len(self.labels) or loaders.size(self.loader) or 0

    def index(self, labels: Tensor) -> None:
        """Take this rank's labels, in the order that `loaders.once` dealt them."""
        dealt = torch.arange(len(labels)) * ranks.count() + ranks.index()
        self.rows = torch.searchsorted(torch.cat(ranks.gather(dealt)).sort().values, dealt)
        self.labels = self.in_order(labels)

    def in_order(self, local: Tensor, rows: Tensor | None = None) -> Tensor:
        """Every rank's values for its `rows` (by default all of its own), joined in the order of the rows."""
        if ranks.count() == 1:
            return local
        parts = [part for part in ranks.gather((self.rows if rows is None else rows, local.cpu())) if len(part[0])]
        order = torch.cat([places for places, _ in parts]).argsort()
        return torch.cat([values for _, values in parts])[order].to(local.device)


class Features:
    """An encoder's frozen features, for any split. Only what the cache lacks goes through the networks."""

    def __init__(self, encoder: Encoder, settings: Cache, runtime: Runtime) -> None:
        self.encoder, self.runtime = encoder, runtime
        with runtime.inference():
            self.cache = FeatureCache(settings, encoder, runtime.device)

    def extract(self, *splits: Split | None) -> None:
        """Cache these splits, the first of which is for training, having checked that all of it fits on the disk."""
        present = [split for split in splits if split is not None]
        codes = 4 * sum(self.encoder.widths.values()) * len(present[0]) // ranks.count()
        self.cache.reserve(sum(len(split) for split in present), codes)
        for split in present:
            lacks = not len(split.labels) or any(self.cache.missing(key) for key in split.keys)
            if any(ranks.gather(lacks)):
                split.index(self._extract(split))

    def batches(self, split: Split, title: str, chosen: Tensor | None = None) -> Iterator[Frozen]:
        """This rank's features on the device, of all its images or of the `chosen` ones among them."""
        patches = CPU_PATCHES if self.runtime.device.type == "cpu" else DEVICE_PATCHES
        places = torch.arange(len(split.keys)) if chosen is None else chosen
        with progress(None, title, len(places), "image") as bar:
            for batch in places.split(min(256, max(1, patches // len(self.encoder.grid)))) if len(places) else ():
                frozen = self.cache.read([split.keys[place] for place in batch])
                if frozen is None:  # another run has evicted them
                    self._extract(split)
                    frozen = self.cache.read([split.keys[place] for place in batch])
                if frozen is None:
                    raise PatchNetError("Other runs keep evicting this run's features; raise --model.cache.max_gb.")
                yield {entry: tensor.to(self.runtime.device) for entry, tensor in frozen.items()}
                bar.update(len(batch))

    def _extract(self, split: Split) -> Tensor:
        """One pass over the loader; gives this rank's labels."""
        split.keys, labels = [], [torch.zeros(0, dtype=torch.long)]
        with progress(None, f"features ({split.name})", len(split) // ranks.count() or None, "image") as bar:
            for batch in loaders.once(split.loader):
                images, targets = loaders.unpack(batch)
                check_range(images)
                keys = [digest(image) for image in images]
                lacking = [self.cache.missing(key) for key in keys]
                new = [place for place, entries in enumerate(lacking) if entries]
                if new:
                    wanted = [entry for entry in self.cache.entries if any(entry in entries for entries in lacking)]
                    with self.runtime.inference():
                        frozen = self.encoder.extract(images[new].to(self.runtime.device, non_blocking=True), wanted)
                    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in frozen.values()):
                        raise PatchNetError("A network gives NaN or infinity; check its weights, or use precision 32.")
                    self.cache.write([keys[place] for place in new], frozen)
                split.keys += keys
                labels.append(targets)
                bar.update(len(keys))
        return torch.cat(labels)
