"""The papers' baselines, beside any run."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from patchnet import catalogue
from patchnet.data import loaders
from patchnet.data.plan import FitData
from patchnet.errors import PatchNetError
from patchnet.features.runtime import Runtime
from patchnet.grid import PatchGrid
from patchnet.nn.encoder import WHOLE, Encoder
from patchnet.nn.patchnet import PatchNet
from patchnet.settings import Grid, Head, build
from patchnet.tasks.comparison import PROBE, Comparison, Outcome, fitted_recipe, measured
from patchnet.tasks.metrics import Figures
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

QUIET: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Baselines(Callback):
    """Fits baselines to the training split, on the module's own networks, and leaves the module as it was.

    They are scored on the test split (or else on val) at the end of `Trainer.fit` and `Trainer.test`, and on val during
    training. `results` has the latest figures by name.

    Args:
        names: Baselines or tables of them, such as nu2-fv, vsad/codewords=64 or semantic-fv-table; or a recipe.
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
        grid: Grid | Mapping[str, Any] | None = None,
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
            like, head = module.model.encoder, self.head or module.head_settings
            like = like if self.grid is None else Encoder(like.networks, {PROBE: WHOLE}, self.grid)
            return Comparison(like, head, module.cache, module.seed)
        if not isinstance(module, PatchClassifier):
            raise PatchNetError("Baselines needs a SceneClassifier or a PatchClassifier.")
        side, sizes = module.image_size, sorted(module.patches.sizes)
        grid = self.grid or PatchGrid(side, tuple(sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]})), 5, False)
        network = PatchNet(module.backbone, resolution=side, patch_resolution=module.patches.resolution)
        head = self.head or Head(prior=module.schedule.prior)
        return Comparison(Encoder({"main": network}, {PROBE: WHOLE}, grid), head, module.cache)

    def check(self, module: LightningModule) -> None:
        """Raise now if a name is wrong, and not after the training."""
        with _untouched(module):
            self.comparison(module).encoder([PROBE, *catalogue.of_branches(self.names)])

    def evaluate(
        self, module: Any, trainer: Trainer, data: FitData, scored: Tensor | None, names: list[str]
    ) -> dict[str, Outcome]:
        """Fit these baselines with `trainer`'s devices, and score them on these rows, or else on `val`."""
        found = {}
        with _untouched(module):
            comparison = self.comparison(module)
            if scored is None and _is_training(module):  # these weights' features will never be read again
                comparison.cache = replace(comparison.cache, max_gb=0)
            if encoded := catalogue.of_branches(names):
                found = comparison.run(encoded, Runtime.of(trainer), data, scored)
            if catalogue.FINETUNE in names and scored is not None:
                found[catalogue.FINETUNE] = comparison.finetune(lambda: self._like(trainer), data, scored)
            for name in (name for name in names if name in catalogue.RECIPES and scored is not None):
                assert scored is not None
                start, runtime = time.perf_counter(), Runtime.of(trainer)
                outcome = measured(fitted_recipe(name, module, data, runtime)[0], data, runtime, scored)
                found[name] = outcome._replace(seconds=time.perf_counter() - start)
        return found

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            if not pl_module.trainer_data().plan.val.any():
                raise PatchNetError("Watching baselines during training needs a validation split.")
            self._report(trainer, pl_module, pl_module.data, None, "val")

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self.at_end:
            return
        if (datamodule := loaders.datamodule_of(trainer)) is not None:
            with isolate_rng():
                datamodule.setup("fit" if trainer.state.fn == "test" else "test")
            splits = loaders.loaders_of(datamodule)
            if pl_module.data is not None:  # in a fit, a DataModule of ours gives features in place of images
                splits |= {split: part.loader for split, part in pl_module.data.source.parts.items()}
            data = pl_module.planned(splits, datamodule, Runtime.of(trainer))
        elif trainer.state.fn == "test":
            raise PatchNetError("Baselines are fitted to the training split, so Trainer.test needs a DataModule.")
        else:
            data = pl_module.trainer_data()
        name, rows = ("test", data.plan.scored) if data.plan.test.any() else ("val", data.plan.training.tuned)
        if not len(rows):
            raise PatchNetError("Baselines need a test or a validation split to be scored on.")
        self._report(trainer, pl_module, data if name == "test" else data.with_val_as_test(), rows, name)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_end(trainer, pl_module)

    def _report(self, trainer: Trainer, module: Any, data: FitData, scored: Tensor | None, split: str) -> None:
        data = data.after_training() if trainer.state.fn == "fit" and _is_training(module) else data
        found = self.evaluate(module, trainer, data, scored, self.names)
        with _untouched(module):
            reference = None if scored is None else module.scored(data.source, scored, Runtime.of(trainer))
        self.results = {name: outcome.figures(reference) for name, outcome in found.items()}
        accuracies = {f"baselines/{name}/{split}_accuracy": row["accuracy"] for name, row in self.results.items()}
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
            use_distributed_sampler=False,
            **QUIET,
        )


def _is_training(module: Any) -> bool:
    return any(weight.requires_grad for backbone in module.backbones for weight in backbone.parameters())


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
