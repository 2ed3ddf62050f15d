"""What both LightningModules do: their data, validation, a guard against NaN, and our checkpoint format."""

import math
import os
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from patchnet import checkpoint, ranks
from patchnet.data import loaders
from patchnet.data.plan import FitData, Plan
from patchnet.data.source import ImageSource
from patchnet.errors import PatchNetError
from patchnet.features.runtime import Runtime
from patchnet.images.twins import Seen
from patchnet.migration import upgraded
from patchnet.settings import Cache
from patchnet.tasks.metrics import Scored
from patchnet.tasks.optimised import Optimised

CHECK_EVERY = 50  # batches; reading a loss back waits for the GPU
LOGGED = ("loss", "accuracy", "mean_class_accuracy", "top5_accuracy")


class Diverged(PatchNetError):
    def __init__(self) -> None:
        super().__init__("The loss is no longer finite; the last checkpoint is intact. Lower the learning rates.")


class Task(Optimised):
    cache = Cache()
    balanced = True  # whether all classes count as equally likely

    def __init__(self, optimizer: Any, lr_scheduler: Any) -> None:
        super().__init__(optimizer, lr_scheduler)
        self.data: FitData | None = None  # of the fit under way; a run sets it, and a stock Trainer's `setup` does
        self.history: list[dict[str, float]] = []  # one entry an epoch
        self._entry: dict[str, float] = {}
        self._found: list[Scored] = []
        self._losses: Tensor | float = 0.0
        self._batches, self._counts = 0, torch.zeros(0)

    @property
    def classes(self) -> list[str]:
        raise NotImplementedError

    @property
    def image_size(self) -> int:
        """The side that images are best decoded at."""
        raise NotImplementedError

    @property
    def backbones(self) -> list[Any]:
        raise NotImplementedError

    @property
    def trained_on(self) -> Seen:
        """The images that its networks have trained on."""
        return Seen().joined(*(backbone.seen for backbone in self.backbones))

    def header(self) -> dict[str, Any]:
        raise NotImplementedError

    def image_scores(self, batch: Any) -> Scored:
        """Of a batch on the device."""
        raise NotImplementedError

    @property
    def applies_hooks(self) -> bool:
        """Whether it passes batches through a DataModule's hooks itself."""
        return False

    def cached_loader(self, split: str) -> loaders.Loader | None:
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file, atomically."""
        state = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoint.save({**self.header(), "state_dict": state}, path)

    def planned(
        self,
        splits: dict[str, loaders.Loader],
        datamodule: LightningDataModule | None,
        runtime: Runtime,
        refit: bool = False,
    ) -> FitData:
        """These splits' images and their plan. Unless it is to be `refit`, the model keeps its classes."""
        source, classes = ImageSource(splits, datamodule, runtime.device), [] if refit else self.classes
        self.check_classes(None if refit else source.classes)
        known = frozenset(name for one in self.backbones if not one.seen.complete for name in one.origin.classes)
        return FitData(source, Plan.of(source, classes, self.trained_on, known))

    def check_classes(self, names: list[str] | None) -> None:
        if self.classes and names and names != self.classes:
            raise PatchNetError("The data's classes are not the model's; give the DataModule `classes=model.classes`.")

    def trainer_data(self) -> FitData:
        """Of the Trainer's fit."""
        if self.data is None:
            if "train" not in (splits := loaders.loaders_in_fit(self.trainer)):
                raise PatchNetError("There are no training images; pass a DataModule or a DataLoader.")
            self.data = self.planned(splits, loaders.datamodule_of(self.trainer), Runtime.of(self.trainer))
        return self.data

    def scored(self, source: ImageSource, rows: Tensor, runtime: Runtime) -> Scored:
        """The scores of these rows, each counted once over all ranks."""
        self.to(runtime.device).eval()
        own, found = ranks.share(rows), [torch.zeros(0, len(self.classes) + 1, device=runtime.device)]
        for batch in source.stream(own, "scoring", runtime.batch_size()):
            with runtime.inference():
                scores, _, familiar = self.image_scores(runtime.moved(batch))
            found.append(torch.column_stack([scores.float(), familiar]))  # type: ignore[list-item]
        joined = ranks.in_order(own, torch.cat(found)).cpu()
        return Scored(joined[:, :-1], torch.tensor(source.listing.labels)[rows], joined[:, -1])

    def class_loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Cross-entropy of logits (B, C), or of each patch's (B, P, C), for labels (B) or probabilities (B, C).

        Adding the classes' log shares in the batches so far makes the logits themselves count all classes the same
        (Menon et al. 2021), whatever sampler draws them.
        """
        if self.balanced:
            logits = logits + self._counts.log()
        targets = labels.repeat_interleave(logits[0, ..., 0].numel(), 0)
        # Flat, as CUDA has no deterministic loss over a further axis.
        return cross_entropy(logits.flatten(0, -2).float(), targets, label_smoothing=smoothing)

    def watched(self, loss: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """Log a training step, and add it to the epoch's."""
        accuracy = (scores.argmax(1) == labels).float().mean()
        self.log_dict({"train/loss": loss, "train/accuracy": accuracy}, batch_size=len(labels))
        self._losses, self._batches = self._losses + loss.detach().float(), self._batches + 1
        self._counts = self._counts + (labels[:, None] == torch.arange(len(self._counts), device=self.device)).sum(0)
        return loss

    def epoch_loss(self) -> float:
        """The epoch's mean loss so far, over all ranks. Raises if it is not finite."""
        total = torch.as_tensor(self._losses, device=self.device).clone()
        loss = float(ranks.total(total)) / max(1, self._batches * ranks.count())
        if not math.isfinite(loss):
            raise Diverged
        return loss

    def validated(self, scored: Scored) -> Scored:
        """Sees each validation within a fit, and gives the scores to report."""
        return scored

    def on_train_start(self) -> None:
        super().on_train_start()
        fresh = torch.full((len(self.classes),), 2.0)
        self._counts = (self._counts if len(self._counts) == len(fresh) and self.global_step else fresh).to(self.device)

    def on_train_epoch_start(self) -> None:
        self._losses, self._batches, self._entry = 0.0, 0, {}

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % CHECK_EVERY == CHECK_EVERY - 1:
            self.epoch_loss()

    def on_train_epoch_end(self) -> None:
        self.history.append({"epoch": self.current_epoch + 1, "loss": self.epoch_loss(), **self._entry})

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        found = self.image_scores(batch)
        self._found.append(found._replace(labels=found.labels.clone()))  # a worker's tensor holds a file open

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        scored = self._gathered(self.trainer.val_dataloaders)
        figures = (self.validated(scored) if self.trainer.state.fn == "fit" else scored).figures()
        self._entry = {"val_accuracy": figures["accuracy"], "val_loss": figures["loss"]}
        self.log_dict({f"val/{name}": figures[name] for name in LOGGED}, sync_dist=True)

    def on_test_epoch_end(self) -> None:
        figures = self._gathered(self.trainer.test_dataloaders).figures()
        self.log_dict({f"test/{name}": figures[name] for name in LOGGED}, sync_dist=True)

    def teardown(self, stage: str) -> None:
        self.data = None

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        if not all(weight.isfinite().all() for weight in self.state_dict().values()):
            raise Diverged
        content.update(self.header(), history=self.history, counts=self._counts.cpu())

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(upgraded(content))
        self.history, self._counts = list(content.get("history", [])), content.get("counts", self._counts)

    def _gathered(self, loader: Any) -> Scored:
        """The loop's scores from all ranks, without the repeats that pad a rank's share."""
        found, self._found = self._found, []
        own = [torch.cat(column)[: loaders.unpadded(loader)].cpu() for column in zip(*found)]
        scored = Scored(*map(torch.cat, zip(*filter(None, ranks.gather(own)))))
        if not scored.scores.isfinite().all():
            raise Diverged
        return scored
