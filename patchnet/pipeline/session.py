"""What `fit` and `pretrain` share: data, devices, the run folder, wandb, a resumable training, and the results."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from patchnet import checkpoint, ranks
from patchnet.callbacks.baselines import Baselines
from patchnet.callbacks.progress import Progress
from patchnet.callbacks.resumable import Resumable
from patchnet.callbacks.tracking import RunLogger
from patchnet.errors import PatchNetError
from patchnet.pipeline import results
from patchnet.pipeline.run_folder import REPORT, RunFolder
from patchnet.pipeline.trainers import Trainers
from patchnet.report.pictures import Photographs
from patchnet.report.run_page import write_report
from patchnet.settings import Tracking, plain
from patchnet.tasks import loaders
from patchnet.tasks.base import Task
from patchnet.tasks.cache import digest
from patchnet.tasks.comparison import Outcome
from patchnet.tasks.features import Split
from patchnet.tasks.metrics import Figures, Scored, paired_difference

M = TypeVar("M", bound=Task)


@dataclass(frozen=True)
class Run(Generic[M]):
    folder: Path
    model: M
    metrics: dict[str, Any]  # as in metrics.json


@dataclass(frozen=True)
class Plan:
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
    def __init__(self, module: Task, datamodule: LightningDataModule, plan: Plan) -> None:
        self.module, self.datamodule, self.plan, self.started = module, datamodule, plan, time.perf_counter()
        self.trainers = Trainers(plan.trainer)
        self.runtime = self.trainers.runtime
        self.folder = RunFolder(plan.out, plan.name, plain(plan.config), plan.resume)
        self.logger: RunLogger | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Check the data, and only then claim the folder and start the log."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.plan.seed)  # a DataModule that draws its splits must draw the same ones again
            self.trainers.prepare(self.datamodule, self.module)
        self.data = data = loaders.Splits.of(self.datamodule)
        self.train = self.everything = Split(data.train, "train")
        self.val = None if data.val is None else Split(data.val, "val")
        self.test = None if data.test is None else Split(data.test, "test")
        if data.val is not None and getattr(self.datamodule, "val_is_drawn", False):
            self.everything = Split(loaders.joined(data.train, data.val), "train")
        self.digests = loaders.digests(self.datamodule, "train", "val")
        self.folder.claim(
            digest(data.classes, self.digests, [loaders.size(x) for x in (data.train, data.val, data.test)])
        )
        self.folder.state["seconds"]["data"] = time.perf_counter() - self.started
        failed = True
        try:
            if self.plan.tracking is not None:
                self.logger = RunLogger(
                    self.plan.tracking, self.folder.path, self.folder.state["id"], self.folder.config
                )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PossibleUserWarning)  # advice on workers and on modules in eval mode
                warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
                yield
            failed = False
        except PatchNetError:
            self._close(failed)
            self.folder.abandon()
            raise
        finally:
            self._close(failed)

    def done(self, stage: str) -> bool:
        return stage in self.folder.state["stages"]

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.folder.state["seconds"][name] = time.perf_counter() - start

    def learn(self, stage: str, module: Task, **changes: Any) -> None:
        """Train `module`, from this stage's last checkpoint if there is one."""
        plan, last = self.plan, self.folder.progress / f"{stage}-last.ckpt"
        callbacks = [Progress(results.STAGE_TITLES[stage]), Resumable(last, plan.save_minutes, plan.seed)]
        if plan.baselines.every_n_epochs and module is self.module:
            callbacks.append(plan.baselines)
        if self.logger is not None:
            self.logger.begin(stage)
        trainer = self.trainers.make(*callbacks, logger=self.logger, default_root_dir=self.folder.path, **changes)
        train, start = (
            loaders.by_epoch(self.data.train, module, plan.seed),
            last if ranks.on_first(last.exists) else None,
        )
        trainer.fit(module, train, self.data.val, ckpt_path=start, weights_only=True)

    def record(self, stage: str, module: Task, path: Path, val: Figures | None, test: Scored | None) -> None:
        """Mark a stage as finished, with its module saved at `path`."""
        ranks.on_first(lambda: module.save(path))
        entry = {"val": val, "test": test and tuple(test), "history": module.history}
        self.folder.save(stages={**self.folder.state["stages"], stage: entry})

    def keep_baselines(self, found: Mapping[str, Outcome]) -> None:
        plain_data = {name: (tuple(scored), *rest) for name, (scored, *rest) in found.items()}
        self.folder.save(baselines={**self.folder.state.get("baselines", {}), **plain_data})

    def compare(self) -> None:
        """Fit and score the baselines that are not yet."""
        names = [name for name in self.plan.baselines.names if name not in self.folder.state.get("baselines", {})]
        if names and self.test is not None:
            with self.timed("baselines"):
                found = self.plan.baselines.evaluate(
                    self.module, self.trainers.first, self.everything, self.test, names
                )
            self.keep_baselines(found)

    def finish(self, photographs: Photographs, code_width: int) -> dict[str, Any]:
        stages = self.folder.state["stages"]
        last = list(stages.values())[-1]
        scored = last["test"] and Scored(*last["test"])
        metrics = self._metrics(scored, code_width)

        def publish() -> None:
            curves = {
                results.STAGE_TITLES[name]: stage["history"] for name, stage in stages.items() if stage["history"]
            }
            table = results.caption(metrics), results.cells(metrics)
            with self.timed("report"):
                write_report(self.folder.path / REPORT, *table, self.module.classes, scored, curves, photographs)
            if self.logger is not None:
                self.logger.log_results(metrics, results.rows(metrics))
                if scored is not None:
                    self.logger.log_confusion(scored, self.module.classes)
                mistakes = [(mistake.image, mistake.caption) for mistake in photographs.mistakes(scored)]
                self.logger.log_extras(mistakes, self.folder.path / checkpoint.MODEL_FILE)

        ranks.on_first(publish)
        self.folder.finish(metrics)
        return metrics

    def _metrics(self, scored: Scored | None, code_width: int) -> dict[str, Any]:
        state, stages, baselines = self.folder.state, {}, {}
        seconds = state["seconds"]
        seconds["total"] = sum(value for name, value in seconds.items() if name != "total")
        if scored is not None:
            for name, stage in state["stages"].items():
                own = Scored(*stage["test"])
                is_the_model = name == list(state["stages"])[-1]
                paired = {} if is_the_model else paired_difference(own.correct, scored.correct)
                stages[name] = {**own.figures(), **paired, "seconds": seconds[name]}
            for name, (pair, *rest) in state.get("baselines", {}).items():
                baselines[name] = Outcome(Scored(*pair), *rest).figures(scored)
        by_stage = {name: stage["val"] for name, stage in state["stages"].items() if stage["val"]}
        return {
            **({} if scored is None else scored.figures()),
            "classes": len(self.module.classes),
            "code_width": code_width,
            "synthetic": getattr(self.datamodule, "synthetic", False),
            "repeats": getattr(self.datamodule, "repeats", 0),
            "stages": stages,
            "baselines": baselines,
            "val": {**list(state["stages"].values())[-1]["val"], "stages": by_stage}
            if list(state["stages"])[-1] in by_stage
            else {},
            "seconds": seconds,
        }

    def _close(self, failed: bool) -> None:
        logger, self.logger = self.logger, None
        if logger is not None:
            logger.close(failed)
