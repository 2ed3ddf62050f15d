"""What `fit` and `pretrain` share: data, devices, the run folder, wandb, a resumable training, and the results."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from patchnet import files, ranks
from patchnet.cache import digest
from patchnet.callbacks.baselines import Baselines
from patchnet.callbacks.progress import Progress
from patchnet.callbacks.resumable import Resumable
from patchnet.callbacks.tracking import RunLogger
from patchnet.data import loaders
from patchnet.data.protocols import UnlabelledData
from patchnet.data.stage import StageData, epoch_loader
from patchnet.errors import PatchNetError
from patchnet.pipeline.run_folder import RunFolder
from patchnet.pipeline.state import Stage
from patchnet.pipeline.tables import Results, count_likely
from patchnet.pipeline.trainers import Trainers
from patchnet.report import summary
from patchnet.report.pictures import Photographs
from patchnet.report.run_page import write_report
from patchnet.settings import Tracking, plain
from patchnet.tasks.base import Task

M = TypeVar("M", bound=Task)


@dataclass(frozen=True)
class Run(Generic[M]):
    folder: Path
    model: M
    metrics: dict[str, Any]  # as in metrics.json


@dataclass(frozen=True)
class Options:
    """How a run is made and kept, apart from its model and data."""

    name: str
    out: str | os.PathLike[str] | None
    resume: bool
    trainer: Mapping[str, Any] | None
    baselines: Baselines
    tracking: Tracking | None
    save_minutes: float
    seed: int
    config: Mapping[str, Any]


class Session:
    def __init__(self, module: Task, datamodule: LightningDataModule, options: Options) -> None:
        self.module, self.datamodule, self.options, self.started = module, datamodule, options, time.perf_counter()
        self.trainers = Trainers(options.trainer)
        self.runtime = self.trainers.runtime
        self.folder = RunFolder(options.out, options.name, plain(options.config), options.resume)
        self.logger: RunLogger | None = None

    @contextmanager
    def open(self, taught: bool) -> Iterator[dict[str, Any] | None]:
        """Check the data, and only then claim the folder and start the log. Gives the metrics of a finished run."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.options.seed)  # a DataModule that draws its splits must draw the same ones again
            self.trainers.prepare(self.datamodule, self.module)
            if "train" not in (splits := loaders.loaders_of(self.datamodule)):
                raise PatchNetError("There are no training images; the data needs a train split.")
            if isinstance(self.datamodule, UnlabelledData) and (more := self.datamodule.unlabelled_dataloader()):
                if not taught:
                    raise PatchNetError("Unlabelled photographs need a teacher: `--config distilled`, or `--teacher`.")
                splits[loaders.UNLABELLED] = more
            self.data = source, plan = self.module.planned(splits, self.datamodule, self.runtime, refit=True)
        images = () if source.random else (source.listing.digests, plan.groups)
        failed, mistaken = True, False
        try:
            finished = self.folder.claim(digest(plan.classes, plan.labels, plan.train, plan.val, *images))
            self.state = self.folder.state
            self.state.seconds["data"] = time.perf_counter() - self.started
            if self.options.tracking is not None and not finished:
                logger = RunLogger(self.options.tracking, self.folder.path, self.folder.id, self.folder.config)
                self.logger = logger if logger.has_started else None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PossibleUserWarning)  # advice on workers and on modules in eval mode
                warnings.filterwarnings("ignore", ".*(LeafSpec|You have overridden `on_before_batch_transfer`)")
                yield finished
            failed = False
        except PatchNetError:
            mistaken = True
            raise
        finally:
            if self.logger is not None:
                self.logger.close(failed)
            self.folder.release(abandon=mistaken)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.runtime.synchronise()
        self.state.seconds[name] = time.perf_counter() - start

    def learn(self, stage: str, module: Task, **changes: Any) -> None:
        """Train `module`, from this stage's last checkpoint if there is one."""
        options, saved, (source, plan) = self.options, self.folder.progress / f"{stage}-last.ckpt", self.data
        callbacks = [Progress(summary.STAGE_TITLES[stage]), Resumable(saved, options.save_minutes, options.seed)]
        if options.baselines.every_n_epochs and module is self.module:
            callbacks.append(options.baselines)
        if self.logger is not None:
            self.logger.begin(stage)
        changes.update(logger=self.logger, last=module is self.module, default_root_dir=self.folder.path)

        def loader(split: str) -> loaders.Loader | None:
            is_train = split == "train"
            rows = plan.unaided().training.fitted if is_train else plan.training.tuned
            load = partial(source.load, augmented=is_train)
            seed = options.seed if is_train else None
            return (
                (module.cached_loader(split) or epoch_loader(source, rows, load, module, seed)) if len(rows) else None
            )

        module.data, start = self.data, saved if ranks.on_first(saved.exists) else None
        trainer = self.trainers.make(*callbacks, **changes)
        trainer.fit(
            module,
            StageData(loader, None if module.applies_hooks else source.hooks),
            ckpt_path=start,
            weights_only=True,
        )

    def record(self, name: str, stage: Stage, module: Task, path: Path) -> None:
        """Mark a stage as finished, with its module saved at `path`."""
        ranks.on_first(lambda: module.save(path))
        self.state.stages[name] = stage
        self.folder.save()

    def compare(self) -> None:
        """Fit and score the baselines that are not yet, on the networks as they now are."""
        names = [name for name in self.options.baselines.names if name not in self.state.baselines]
        if names and len(scored := self.data.plan.scored):
            with self.timed("baselines"):
                found = self.options.baselines.evaluate(self.module, self.trainers.first, self.data, scored, names)
            self.state.baselines.update(found)
            self.folder.save()

    def finish(self, photographs: Photographs, about: dict[str, Any]) -> dict[str, Any]:
        """Write the results, with what the caller knows `about` the model."""
        return ranks.on_first(lambda: self._publish(photographs, about))

    def _publish(self, photographs: Photographs, about: dict[str, Any]) -> dict[str, Any]:
        state, plan, classes, scored = self.state, self.data.plan, self.module.classes, self.state.last.test
        about |= {"synthetic": getattr(self.datamodule, "synthetic", False), "changes": state.changes}
        if (part := self.data.source.parts.get(loaders.UNLABELLED)) is not None:
            about["unlabelled"] = {"listed": len(part.items), "used": int(plan.unlabelled.sum())}
        about |= {"repeats": int(plan.repeated[plan.scored].sum()), "left_out": int(plan.test.sum()) - len(plan.scored)}
        rows, held_out = state.held_out or (plan.training.tuned, state.last.val)
        parts = [(rows, held_out), (plan.scored, scored)]
        results = Results(self.data, parts) if held_out or scored else None
        suspects = results.suspects() if results else []
        if results:
            results.write(self.folder.path, suspects)
            about["suspects"] = {"listed": len(suspects), "likely": count_likely(suspects)}
        histories = {name: stage.history for name, stage in state.stages.items()}
        with self.timed("report"):
            path = self.folder.path / files.REPORT
            write_report(path, state.metrics(classes) | about, classes, scored, histories, photographs, suspects)
        self.folder.finish(metrics := state.metrics(classes) | about)
        if self.logger is not None:
            self.logger.log_results(metrics, summary.rows(metrics))
            if scored is not None:
                self.logger.log_confusion(scored, classes)
            self.logger.log_extras(photographs.mistakes(scored) if scored else [], self.folder.path / files.MODEL)
        return metrics
