"""One wandb run for all stages, which holds no path, file name, photograph or weight unless asked to."""

import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from patchnet import ranks
from patchnet.errors import first_line
from patchnet.progress import log
from patchnet.settings import Tracking
from patchnet.tasks.metrics import Scored

PRIVATE_KEYS = frozenset({"root", "out", "dir", "weights", "default_root_dir", "callbacks", "logger", "plugins"})
ONLINE_SIGNS = ("WANDB_PROJECT", "WANDB_SWEEP_ID")
DISCREET: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "host": "",
    "quiet": True,
    "init_timeout": 30,
}
MOST_CHART_CLASSES = 100


def harmless(method: Callable[..., Any]) -> Callable[..., Any]:
    """On the first rank only, and with a warning in place of any error: logging must never cost a result."""

    @wraps(method)
    def call(logger: "RunLogger", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(logger, *args, **kwargs)
        except Exception as error:
            if not logger.has_warned:
                log.warning("wandb misses some of this run, whose folder has it all: %s", first_line(error))
            logger.has_warned = True

    return rank_zero_only(call)


class RunLogger(WandbLogger):
    """Each Trainer counts its steps from 0, so the keys of a `stage` go under its name, with a step of their own."""

    def __init__(self, settings: Tracking, folder: Path, run_id: str, config: Mapping[str, Any]) -> None:
        self.settings, self.stage = settings, ""
        self.owns_run = self.has_warned = False
        run = self._start(folder, run_id, without_paths(config))
        self.has_started = ranks.from_first(run is not None)
        super().__init__(experiment=run)

    @harmless
    def _start(self, folder: Path, run_id: str, config: dict[str, Any]) -> Any:
        settings = self.settings
        online = settings.project or any(map(os.environ.get, ONLINE_SIGNS))
        mode: Any = os.environ.get("WANDB_MODE") or ("online" if online else "offline")
        if mode != "online":  # wandb reports its own errors to its makers even then
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if not os.access(Path.home(), os.W_OK):  # where it would stage tables and artifacts
            for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
                os.environ.setdefault(name, str(folder.resolve() / "wandb"))
        import wandb

        if wandb.run is not None:  # the user's own, as in a sweep's function
            wandb.run.config.setdefaults(config)
            return wandb.run
        self.owns_run = True

        def start(mode: Any) -> Any:
            return wandb.init(
                project=settings.project or os.environ.get("WANDB_PROJECT", "patchnet"),
                entity=settings.entity,
                name=settings.name,
                group=settings.group,
                tags=settings.tags.split(",") if isinstance(settings.tags, str) else settings.tags,
                dir=os.environ.get("WANDB_DIR", folder.resolve()),
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                config=config,
                settings=wandb.Settings(**DISCREET, silent=mode != "online"),
            )

        terminal, sys.stdin = sys.stdin, io.StringIO()  # without a terminal, wandb raises where it would prompt
        try:
            return start(mode)
        except wandb.Error as error:
            log.warning("wandb stays offline, for `wandb sync` later: %s", first_line(error))
            wandb.teardown()
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            return start("offline")
        finally:
            sys.stdin = terminal

    @harmless
    def begin(self, stage: str) -> None:
        self.stage = stage
        self.experiment.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    @harmless
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.stage and step is not None:
            metrics = {f"{self.stage}/{key}": value for key, value in {**metrics, "step": step}.items()}
        self.experiment.log(dict(metrics))

    @harmless
    def log_results(self, metrics: Mapping[str, Any], table: list[dict[str, Any]]) -> None:
        """A run's metrics.json, with the test split's figures under `test/`, and its table."""
        nested = {key: value for key, value in metrics.items() if key in ("val", "stages", "baselines", "seconds")}
        top = {key: value for key, value in metrics.items() if not isinstance(value, Mapping)}
        self.log_metrics(_numbers({**nested, "test": top}))
        if table:
            self.log_table("results", list(table[0]), [list(row.values()) for row in table])

    @harmless
    def log_confusion(self, scored: Scored, classes: list[str]) -> None:
        import wandb

        truth, guesses = scored.labels.tolist(), scored.scores.argmax(1).tolist()
        rows = [
            [name, one["images"], one["accuracy"], *one["interval"]] for name, one in scored.by_class(classes).items()
        ]
        self.log_table("per_class", ["class", "images", "accuracy", "low", "high"], rows)
        if len(classes) <= MOST_CHART_CLASSES:
            chart = wandb.plot.confusion_matrix(y_true=truth, preds=guesses, class_names=classes)
            self.experiment.log({"confusion": chart})
        else:
            rows = [
                [classes[label], classes[guess], count]
                for (label, guess), count in Counter(zip(truth, guesses)).most_common(10_000)
            ]
            self.log_table("confusion_table", ["Actual", "Predicted", "nPredictions"], rows)

    @harmless
    def log_extras(self, mistakes: Sequence[tuple[Any, ...]], model: Path) -> None:
        """What is logged only on a flag."""
        import wandb

        if self.settings.images and mistakes:
            self.experiment.log({"mistakes": [wandb.Image(image, caption=caption) for image, caption, _ in mistakes]})
        if self.settings.model:
            artifact = wandb.Artifact(f"model-{self.experiment.id}", type="model")
            artifact.add_file(str(model))
            self.experiment.log_artifact(artifact)

    @harmless
    def close(self, failed: bool) -> None:
        if self.owns_run:
            self.experiment.finish(exit_code=int(failed))


def without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_paths(item) for key, item in value.items() if key not in PRIVATE_KEYS}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    is_path = isinstance(value, str) and (os.path.exists(os.path.expanduser(value)) or value.endswith(".ckpt"))  # noqa: PTH110, PTH111
    return "(local)" if is_path else value


def _numbers(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    found = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            found.update(_numbers(value, f"{prefix}{key}/"))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            found[prefix + key] = value
    return found
