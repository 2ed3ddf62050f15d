"""The papers' baselines, beside any run."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from patchnet import catalogue
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.patchnet import PatchNet
from patchnet.settings import Cache, Head, build
from patchnet.tasks.cache import cache_folder
from patchnet.tasks.comparison import PROBE, Comparison, Outcome
from patchnet.tasks.features import Runtime, Split
from patchnet.tasks.loaders import Splits
from patchnet.tasks.metrics import Figures
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

QUIET: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Baselines(Callback):
    """Fits baselines to the training split, on the module's own networks, and leaves the module as it was.

    They are scored on the test split (or else on val) at the end of `Trainer.fit` and `Trainer.test`, and on val during
    training. `results` has the latest figures by name.

    Args:
        names: Baselines or tables of them, such as nu2-fv, vsad/codewords=64 or semantic-fv-table.
        every_n_epochs: Also score them this often during training; 0 for never.
        head: Their classifier; by default the model's. The probe always has the ridge.
        grid: Their patches; by default the model's.
        finetune_epochs: Of the `finetune` baseline.
        at_end: Score them when a fit or a test ends.
    """

    def __init__(
        self,
        names: Sequence[str] = (PROBE,),
        every_n_epochs: int = 0,
        head: Head | Mapping[str, Any] | None = None,
        grid: PatchGrid | Mapping[str, Any] | None = None,
        finetune_epochs: int = 6,
        at_end: bool = True,
    ) -> None:
        self.names = catalogue.expand([names] if isinstance(names, str) else list(names))
        self.every_n_epochs, self.finetune_epochs, self.at_end = every_n_epochs, finetune_epochs, at_end
        self.head = None if head is None else build(Head, head)
        self.grid = None if grid is None else build(PatchGrid, grid)
        self.results: dict[str, Figures] = {}

    def comparison(self, module: LightningModule) -> Comparison:
        if isinstance(module, SceneClassifier):
            encoder, head = module.model.encoder, self.head or module.head_settings
            return Comparison(encoder.networks.by_name, self.grid or encoder.grid, head, module.cache, module.seed)
        if not isinstance(module, PatchClassifier):
            raise PatchNetError("Baselines needs a SceneClassifier or a PatchClassifier.")
        side, sizes = module.image_size, sorted(module.patches.sizes)
        grid = self.grid or PatchGrid(side, tuple(sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]})), 5, False)
        network = PatchNet(module.backbone, resolution=side, patch_resolution=module.patches.resolution)
        return Comparison({"main": network}, grid, self.head or Head(), Cache())

    def check(self, module: LightningModule) -> None:
        """Raise now if a name is wrong, and not after the training."""
        with _untouched(module):
            self.comparison(module).encoder([PROBE, *(name for name in self.names if name != catalogue.FINETUNE)])

    def evaluate(
        self, module: Any, trainer: Trainer, train: Split, test: Split, names: list[str] | None = None
    ) -> dict[str, Outcome]:
        """Fit these baselines, by default all, to `train` and score them on `test`, with `trainer`'s devices."""
        names, classes = self.names if names is None else names, len(module.classes)
        found = {}
        with _untouched(module), ExitStack() as stack:
            comparison = self.comparison(module)
            if isinstance(module, PatchClassifier) and trainer.state.fn == "fit" and not trainer.state.finished:
                # These weights will never be seen again, and nor will their features.
                scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder(comparison.cache)))
                comparison.cache = replace(comparison.cache, dir=scratch)
            if encoded := [name for name in names if name != catalogue.FINETUNE]:
                found = comparison.run(encoded, Runtime.of(trainer), train, test, classes)
            if catalogue.FINETUNE in names:
                found[catalogue.FINETUNE] = comparison.finetune(lambda: self._like(trainer), train, test, classes)
        return found

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            splits = Splits.of_trainer(pl_module)
            if splits.val is None:
                raise PatchNetError("Watching baselines during training needs a validation split.")
            names = [name for name in self.names if name != catalogue.FINETUNE]
            self._report(trainer, pl_module, Split(splits.train, "train"), Split(splits.val, "val"), names)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.at_end:
            return
        datamodule = getattr(trainer, "datamodule", None)
        if datamodule is not None:
            with isolate_rng():
                datamodule.setup("fit" if trainer.state.fn == "test" else "test")
        elif trainer.state.fn == "test":
            raise PatchNetError("Baselines are fitted to the training split, so Trainer.test needs a DataModule.")
        splits = Splits.of_trainer(pl_module)
        name, loader = ("val", splits.val) if splits.test is None else ("test", splits.test)
        if loader is None:
            raise PatchNetError("Baselines need a test or a validation split to be scored on.")
        self._report(trainer, pl_module, Split(splits.train, "train"), Split(loader, name), self.names, paired=True)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_end(trainer, pl_module)

    def _report(
        self, trainer: Trainer, module: Any, train: Split, test: Split, names: list[str], paired: bool = False
    ) -> None:
        found = self.evaluate(module, trainer, train, test, names)
        with _untouched(module):
            reference = module.scored(test.loader, Runtime.of(trainer)) if paired else None
        self.results = {name: outcome.figures(reference) for name, outcome in found.items()}
        accuracies = {f"baselines/{name}/{test.name}_accuracy": row["accuracy"] for name, row in self.results.items()}
        for logger in trainer.loggers:
            logger.log_metrics(accuracies, trainer.global_step)

    def _like(self, trainer: Trainer) -> Trainer:
        devices = trainer.device_ids if trainer.strategy.root_device.type == "cuda" else trainer.num_devices
        return Trainer(
            accelerator=trainer.accelerator,
            devices=devices,
            num_nodes=trainer.num_nodes,
            precision=trainer.precision,
            max_epochs=self.finetune_epochs,
            limit_val_batches=0,
            logger=False,
            **QUIET,
        )


@contextmanager
def _untouched(module: LightningModule) -> Iterator[None]:
    modes, device = {part: part.training for part in module.modules()}, module.device
    try:
        with isolate_rng(), torch.inference_mode(False):
            module.eval()
            yield
    finally:
        module.to(device)
        for part, mode in modes.items():
            part.training = mode
