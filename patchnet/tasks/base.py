"""What both LightningModules do: a learning-rate schedule, a guard against NaN, scoring, and our checkpoint format."""

import math
import os
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from patchnet import checkpoint, ranks
from patchnet.errors import PatchNetError
from patchnet.progress import progress
from patchnet.tasks import loaders
from patchnet.tasks.features import Runtime, Split
from patchnet.tasks.metrics import Scored

WARM_UP = 0.05  # share of the steps
CHECK_EVERY = 20  # batches; reading a loss back waits for the GPU


class Diverged(PatchNetError):
    def __init__(self) -> None:
        super().__init__("The loss is no longer finite; the last checkpoint is intact. Lower the learning rates.")


class Task(LightningModule):
    """Each parameter group has a `peak` rate, which `rate_factor` scales. The schedule has no state to save."""

    def __init__(self) -> None:
        super().__init__()
        self.history: list[dict[str, float]] = []  # one entry an epoch
        self._losses: Tensor | float = 0.0
        self._batches = self._steps = 0

    @property
    def classes(self) -> list[str]:
        raise NotImplementedError

    @property
    def image_size(self) -> int:
        """The side that images are best decoded at."""
        raise NotImplementedError

    @property
    def trained_on(self) -> Tensor:
        """Digests of the files that its backbones have trained on, which a drawn split should not hold out."""
        raise NotImplementedError

    def header(self) -> dict[str, Any]:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file, atomically."""
        state = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoint.save({**self.header(), "state_dict": state}, path)

    def image_scores(self, images: Tensor) -> Tensor:
        return self(images)

    def scored(self, loader: loaders.Loader, runtime: Runtime) -> Scored:
        """The scores of every image, each counted once over all ranks."""
        self.to(runtime.device).eval()
        scores, labels = [torch.zeros(0, len(self.classes))], [torch.zeros(0, dtype=torch.long)]
        for batch in progress(loaders.once(loader), "scoring", unit="batch"):
            images, targets = loaders.unpack(batch)
            with runtime.inference():
                scores.append(self.image_scores(images.to(runtime.device)).float().cpu())
            labels.append(targets)
        split = Split(loader, "scored")
        split.index(torch.cat(labels))
        return Scored(split.in_order(torch.cat(scores)), split.labels)

    def rate_factor(self, step: int, steps: int) -> float:
        if steps <= 0:  # training without a set end
            return 1.0
        return min(1.0, (step + 1) / (WARM_UP * steps + 1)) * (1 + math.cos(math.pi * min(1.0, step / steps))) / 2

    def watched(self, loss: Tensor, images: int) -> Tensor:
        """Log `loss`, and add it to the epoch's."""
        self.log("train/loss", loss, prog_bar=True, batch_size=images)
        self._losses, self._batches = self._losses + loss.detach().float(), self._batches + 1
        return loss

    def epoch_loss(self) -> float:
        """The epoch's mean loss so far, over all ranks. Raises if it is not finite."""
        total = torch.as_tensor(self._losses, device=self.device).clone()
        loss = float(ranks.total(total)) / max(1, self._batches * ranks.count())
        if not math.isfinite(loss):
            raise Diverged
        return loss

    def require_finite(self) -> None:
        if not all(weight.isfinite().all() for weight in self.state_dict().values()):
            raise Diverged

    def on_train_start(self) -> None:
        steps = self.trainer.estimated_stepping_batches
        self._steps = int(steps) if math.isfinite(steps) else 0

    def on_train_epoch_start(self) -> None:
        self._losses, self._batches = 0.0, 0

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        factor = self.rate_factor(self.global_step, self._steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak"] * factor

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % CHECK_EVERY == 0:
            self.epoch_loss()

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        self.require_finite()
        content.update(self.header(), history=self.history)

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        self.history = list(content.get("history", []))
