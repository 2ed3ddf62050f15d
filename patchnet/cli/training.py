"""fit, pretrain and test, once their words are parsed."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from datamodules import DensePatchDataModule
from datamodules.published import SUN_PARTITIONS
from patchnet import checkpoint, files, ranks
from patchnet.callbacks import Baselines
from patchnet.callbacks.resumable import Stopped
from patchnet.cli.parsing import CommandLine
from patchnet.errors import PatchNetError
from patchnet.pipeline import runs
from patchnet.pipeline.run_folder import RunFolder
from patchnet.progress import log
from patchnet.report import summary
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier
from patchnet.words import vocabulary

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
logging.getLogger("lightning.fabric").setLevel(logging.WARNING)


def fit(line: CommandLine) -> int:
    settings = line.settings
    if settings["model"]["words"] is not None:  # so that config.yaml does not depend on the file
        settings["model"]["words"] = vocabulary(settings["model"]["words"])
    if settings["classes"] is not None:
        return _from_names(line)

    def run(data: dict[str, Any], out: str | Path | None) -> runs.Run[SceneClassifier]:
        datamodule = DensePatchDataModule(**data)
        torch.manual_seed(settings["model"]["seed"])
        model = SceneClassifier(**settings["model"], **line.optimisation)
        with _resumable():
            found = runs.fit(model, datamodule, out, weak=settings["weak"], **_options(line, data))
        sample = datamodule.root if datamodule.synthetic else "PHOTOS"
        _summary(found, f"patchnet predict {shlex.quote(str(found.folder))} {shlex.quote(str(sample))}")
        return found

    if not settings["all_partitions"]:
        run(settings["data"], settings["out"])
        return 0
    if settings["out"] is None:
        raise PatchNetError("--all_partitions needs --out, a folder for the ten runs.")
    out, data = Path(settings["out"]).expanduser(), {**settings["data"], "layout": "sun397"}
    if files.is_run(out):
        raise PatchNetError(f"{out} is a run already, and is never overwritten; choose another --out.")
    mean = summary.over_partitions(
        [run({**data, "partition": n}, out / f"partition-{n:02}").metrics for n in SUN_PARTITIONS]
    )
    if ranks.is_first():
        files.write(out / files.METRICS, json.dumps(mean, indent=2) + "\n")
        for name, figures in {"model": mean, **mean["baselines"]}.items():
            print(f"{name}: {figures['accuracy']:.2%} ± {100 * figures['accuracy_deviation']:.2f} over ten partitions")
    return 0


def pretrain(line: CommandLine) -> int:
    settings = line.settings
    datamodule = DensePatchDataModule(**settings["data"])
    torch.manual_seed(settings["seed"])
    model = PatchClassifier(**settings["model"], **line.optimisation)
    with _resumable():
        found = runs.pretrain(
            model,
            datamodule,
            settings["out"],
            seed=settings["seed"],
            teacher=settings["teacher"],
            **_options(line, settings["data"]),
        )
    backbone, root = (shlex.quote(str(path)) for path in (found.folder, datamodule.root))
    _summary(found, f"patchnet fit --config fast --model.networks.main.backbone {backbone} --data.root {root}")
    return 0


def test(line: CommandLine) -> int:
    settings, path = line.settings, line.settings["model"]
    if settings["data"]["root"] is None:
        raise PatchNetError("Give the labelled photographs as --data.root.")
    if settings["out"] is not None and not settings["out"].endswith(".json"):
        raise PatchNetError(f"--out must name a .json file, not {settings['out']}.")
    out = settings["out"] and files.output(settings["out"], path)
    model: SceneClassifier | PatchClassifier
    if checkpoint.load(path, None)["patchnet"]["kind"] == "patch":
        model = PatchClassifier.load_from_checkpoint(path)
    else:
        model = SceneClassifier.load_from_checkpoint(path, cache=settings["cache"])
    datamodule, baselines = DensePatchDataModule(**settings["data"]), Baselines(**settings["baselines"])
    metrics = runs.test(model, datamodule, trainer=line.trainer, baselines=baselines)
    if ranks.is_first():
        print(summary.text(metrics))
        if out:
            files.write(out, json.dumps(metrics, indent=2) + "\n")
    return 0


def _from_names(line: CommandLine) -> int:
    settings, classes = line.settings, line.settings["classes"]
    if settings["data"]["root"] is not None:
        raise PatchNetError(
            "--classes makes a model without photographs; leave out --data.root, and `patchnet test` it."
        )
    folder = RunFolder(settings["out"], "names", line.recorded, settings["resume"])
    model = SceneClassifier.from_names(classes.split(",") if isinstance(classes, str) else classes, **settings["model"])
    found = runs.save_unfitted(model, folder)
    _summary(found, f"patchnet predict {shlex.quote(str(found.folder))} PHOTOS")
    return 0


def _options(line: CommandLine, data: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: line.settings[key] for key in ("resume", "wandb", "save_minutes")},
        "trainer": line.trainer,
        "baselines": Baselines(**line.settings["baselines"]),
        "config": {"name": line.name, **line.recorded, "data": data},
    }


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except Stopped:
        log.warning("Stopped and saved. The same command with --resume goes on from here.")
        raise


def _summary(run: runs.Run[Any], next_command: str) -> None:
    if ranks.is_first():
        print(f"\n{summary.text(run.metrics)}\n\nReport: {run.folder / files.REPORT}\nNext:   {next_command}")
