"""One set of Trainer options, for a Trainer in each stage and for the stages that need none."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from patchnet import ranks
from patchnet.callbacks.baselines import QUIET
from patchnet.callbacks.resumable import AtomicIO
from patchnet.data import loaders
from patchnet.data.protocols import SceneData
from patchnet.errors import PatchNetError, first_line
from patchnet.features.runtime import Runtime, fastest_precision
from patchnet.images.twins import Seen
from patchnet.tasks.base import Task

DEFAULTS: dict[str, Any] = {"num_sanity_val_steps": 0, "log_every_n_steps": 10, **QUIET}


class Trainers:
    """Making one starts the other processes of a distributed run, each of which runs the same program up to here."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise PatchNetError("Each stage has its own Trainer, so pass its arguments as a dict: {'max_epochs': 3}.")
        self.options = {key: value for key, value in (options or {}).items() if value is not None}
        self.first = self.make()
        if "precision" not in self.options and not self.options.get("plugins"):
            self.options["precision"] = fastest_precision(self.first.strategy.root_device)
            self.first = self.make()
        self.runtime, strategy = Runtime.of(self.first), self.first.strategy
        if isinstance(strategy, SingleDeviceStrategy):
            strategy.setup_environment()
            return
        launcher = strategy.launcher
        if not isinstance(strategy, DDPStrategy) or hasattr(launcher, "get_extra_results"):  # which a spawned one has
            raise PatchNetError("The stages run on one device or under the strategy ddp, from a script.")
        kind, plugins = strategy.root_device.type, list[Any]([strategy.cluster_environment])
        devices = self.first.device_ids if kind == "cuda" else self.first.num_devices
        Fabric(
            accelerator=kind, devices=devices, num_nodes=self.first.num_nodes, strategy="ddp", plugins=plugins
        ).launch()

    @property
    def train(self) -> bool:
        """Whether the options ask for any training."""
        epochs, steps = self.options.get("max_epochs"), self.options.get("max_steps", -1)
        return bool(epochs) or steps > 0 or (epochs is None and "max_time" in self.options)

    def make(self, *callbacks: Callback, logger: Logger | None = None, last: bool = False, **changes: Any) -> Trainer:
        """Callbacks that remember a best score are copied, but for the `last` stage, so each stage starts afresh."""
        options = {**DEFAULTS, **self.options, **changes}
        if not options.get("max_epochs") and options.get("max_steps", -1) > 0:
            options["max_epochs"] = -1
        plugins = [AtomicIO(), *_listed(options.get("plugins"))]
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and len(plugins) == 1:
            plugins.append(SLURMEnvironment(auto_requeue=False))  # its requeue would write a second kind of checkpoint
        given = _listed(options.get("callbacks"))
        given = [
            copy.deepcopy(one) if not last and isinstance(one, EarlyStopping | ModelCheckpoint) else one
            for one in given
        ]
        options.update(
            callbacks=[*given, *callbacks],
            logger=[*_listed(logger), *_listed(options.get("logger"))] or False,
            plugins=plugins,
            strategy=copy.deepcopy(options.get("strategy", "auto")),
            enable_checkpointing=True,  # Lightning adds no ModelCheckpoint beside a stage's own callback
            use_distributed_sampler=False,
        )
        try:
            return Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise PatchNetError(f"Bad trainer setting: {first_line(error)}") from error

    def prepare(self, datamodule: LightningDataModule, module: Task, seen: Seen | None = None) -> None:
        """Set the data up, as a Trainer would."""
        if not isinstance(datamodule, LightningDataModule):
            raise PatchNetError("The data must be a LightningDataModule, such as DensePatchDataModule('photos').")
        if loaders.has_hooks(datamodule):
            datamodule.trainer = self.first
        if isinstance(datamodule, SceneData):
            datamodule.serve(module, seen)
        if self.first.local_rank == 0:
            datamodule.prepare_data()
        ranks.gather(None)  # the others wait for it
        for stage in ("fit", "test"):
            datamodule.setup(stage)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if isinstance(value, bool | None) else [value]
