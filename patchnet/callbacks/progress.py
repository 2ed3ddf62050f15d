"""Training's progress, on stderr like all other."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from patchnet.progress import log, progress


class Progress(Callback):
    """One bar over the whole stage, so that the time left is the stage's, and one line for each epoch."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        self.first = trainer.global_step
        self.bar = progress(None, self.title, int(steps) - self.first if 0 < steps < float("inf") else None, "step")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.first - self.bar.n)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(pl_module)
        self.bar.close()

    def _tell(self, module: Any) -> None:
        if module.history:
            self.bar.clear()
            figures = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in module.history[-1].items())
            log.info("%s: %s", self.title, figures)
