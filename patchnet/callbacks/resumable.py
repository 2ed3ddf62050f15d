"""Checkpoints that let a training go on: at each epoch's end, by the clock, and when asked to stop."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from patchnet import checkpoint, ranks

AGREE_EVERY = 10  # batches between two agreements of the ranks on whether to save


class Stopped(SystemExit):
    """Training was asked to stop, and has saved. The exit code is the signal's, as a shell would give it."""


class AtomicIO(TorchCheckpointIO):
    def save_checkpoint(self, content: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint.save(content, path)


class Resumable(Checkpoint):
    """Keeps `path` fresh, and seeds each epoch anew, so a run resumed at an epoch's end repeats an unbroken one."""

    def __init__(self, path: Path, minutes: float, seed: int) -> None:
        self.path, self.seconds, self.seed = path, 60 * minutes, seed
        self.saved_at, self.signal = time.monotonic(), 0
        self.handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This replaces Lightning's own handler, which under DDP starts a broadcast between any two statements.
        if threading.current_thread() is threading.main_thread():
            self.handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        if ranks.count() == 1 or trainer.global_step % AGREE_EVERY == 0:
            self._save(trainer, due=time.monotonic() - self.saved_at >= self.seconds)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, due=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_handlers()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_handlers()

    def _reseed(self, trainer: Trainer) -> None:
        torch.manual_seed(hash((self.seed, trainer.global_step, ranks.index())))

    def _note(self, number: int, _: object) -> None:
        if number == self.signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def _save(self, trainer: Trainer, due: bool) -> None:
        dues, signals = zip(*ranks.gather((due, self.signal)))
        if any(dues) or any(signals):
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if any(signals):
            raise Stopped(128 + max(signals))

    def _restore_handlers(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())
