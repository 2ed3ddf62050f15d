"""One set of Trainer options, for a Trainer in each stage and for the stages that need none."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from patchnet import ranks
from patchnet.callbacks.baselines import QUIET
from patchnet.callbacks.resumable import AtomicIO
from patchnet.errors import PatchNetError, first_line
from patchnet.tasks.base import Task
from patchnet.tasks.features import Runtime

DEFAULTS: dict[str, Any] = {"num_sanity_val_steps": 0, "log_every_n_steps": 10, **QUIET}


class Trainers:
    """Making one starts the other processes of a distributed run, each of which runs the same program up to here."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise PatchNetError("Each stage has its own Trainer, so pass its arguments as a dict: {'max_epochs': 3}.")
        self.options = {key: value for key, value in (options or {}).items() if value is not None}
        self.first = self.make(logger=False)
        self.runtime = Runtime.of(self.first)
        strategy = self.first.strategy
        if isinstance(strategy, DDPStrategy) and strategy._start_method == "popen" and strategy.launcher is not None:
            strategy.launcher.launch(strategy.setup_environment)
        elif isinstance(strategy, SingleDeviceStrategy):
            strategy.setup_environment()
        else:
            raise PatchNetError("The stages run on one device or under the strategy ddp, from a script.")

    @property
    def train(self) -> bool:
        """Whether the options ask for any training."""
        epochs, steps = self.options.get("max_epochs"), self.options.get("max_steps", -1)
        return bool(epochs) or steps > 0 or (epochs is None and "max_time" in self.options)

    def make(self, *callbacks: Callback, logger: Logger | bool | None = None, **changes: Any) -> Trainer:
        options = {**DEFAULTS, **self.options, **changes}
        if not options.get("max_epochs") and options.get("max_steps", -1) > 0:
            options["max_epochs"] = -1
        plugins = [AtomicIO(), *_listed(options.get("plugins"))]
        if SLURMEnvironment.detect() and len(plugins) == 1:  # its requeue would write a second kind of checkpoint
            plugins.append(SLURMEnvironment(auto_requeue=False))
        options.update(
            callbacks=[*_listed(options.get("callbacks")), *callbacks],
            logger=[*_listed(logger), *_listed(options.get("logger"))] or False,
            plugins=plugins,
            strategy=copy.deepcopy(options.get("strategy", "auto")),
            enable_checkpointing=True,  # Lightning adds no ModelCheckpoint beside a stage's own callback
        )
        try:
            return Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise PatchNetError(f"Bad trainer setting: {first_line(error)}") from error

    def prepare(self, datamodule: LightningDataModule, module: Task) -> None:
        """Set the data up, as a Trainer would."""
        if not isinstance(datamodule, LightningDataModule):
            raise PatchNetError("The data must be a LightningDataModule, such as DensePatchDataModule('photos').")
        if hasattr(datamodule, "file_digests"):  # ours ask the model for its image size
            datamodule.module = module  # type: ignore[attr-defined]
        if self.first.local_rank == 0:
            datamodule.prepare_data()
        ranks.gather(None)  # the others wait for it
        for stage in ("fit", "test"):
            datamodule.setup(stage)


def _listed(value: Any) -> list[Any]:
    return (
        list(value) if isinstance(value, list | tuple) else [] if value is None or isinstance(value, bool) else [value]
    )
