"""The loaders of a training stage: the plan's rows, in an order that a resumed run repeats."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler

from patchnet import ranks
from patchnet.data.loaders import HOOKS, Loader
from patchnet.data.source import ImageSource


class RowSampler(DistributedSampler[int]):
    """This rank's share of `rows`, padded as Lightning needs, and shuffled by epoch if there is a `seed`.

    It reads the epoch itself: on a resume, Lightning starts the workers before it calls `set_epoch`.
    """

    def __init__(self, rows: Tensor, module: LightningModule, seed: int | None, weights: Tensor | None = None) -> None:
        super().__init__(rows, ranks.count(), ranks.index(), seed is not None, seed or 0)  # type: ignore[arg-type]
        self.rows, self.module, self.weights = rows, module, weights

    def __iter__(self) -> Iterator[int]:
        self.epoch, rows = self.module.current_epoch, self.rows
        if self.weights is not None:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            rows = rows[self.weights.multinomial(len(rows), replacement=True, generator=generator)]
        return iter(rows[list(super().__iter__())].tolist())


class ShareSampler(RowSampler):
    """Shuffles within the rank's own `ranks.share` of the rows, for what only that rank has in memory."""

    def __iter__(self) -> Iterator[int]:
        own, generator = ranks.share(self.rows), torch.Generator().manual_seed(self.seed + self.module.current_epoch)
        return iter(own[torch.randperm(len(self), generator=generator) % len(own)].tolist())


def epoch_loader(
    source: ImageSource,
    rows: Tensor,
    load: Callable[..., Any],
    module: LightningModule,
    seed: int | None,
    sampler: type[RowSampler] = RowSampler,
) -> Loader:
    """With the batch size and the weights of the split's own loader."""
    own = source.parts[source.splits[rows[0]]].loader
    weights = None
    if seed is not None and isinstance(own.sampler, WeightedRandomSampler) and rows[-1] < len(own.sampler.weights):
        weights = own.sampler.weights[rows]
    batches = BatchSampler(
        sampler(rows, module, seed, weights), own.batch_size or 16, own.drop_last and seed is not None
    )
    return source.loader(batches, load, lasting=True)


class StageData(LightningDataModule):
    """One stage's loaders, under the batch hooks of the user's DataModule."""

    def __init__(self, loader: Callable[[str], Loader | None], hooks: LightningDataModule | None) -> None:
        super().__init__()
        self.loader, self.hooks = loader, hooks
        for hook in HOOKS if hooks else ():
            setattr(self, hook, getattr(hooks, hook))

    def setup(self, stage: str) -> None:
        if self.hooks:
            self.hooks.trainer = self.trainer

    def train_dataloader(self) -> Loader | None:
        return self.loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return self.loader("val") or []
