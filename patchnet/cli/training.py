"""fit, pretrain and test."""

import json
import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml

from datamodules import DensePatchDataModule
from datamodules.published import SUN_PARTITIONS
from patchnet import checkpoint, files, ranks, recipes
from patchnet.callbacks import Baselines
from patchnet.callbacks.resumable import Stopped
from patchnet.cli.parsing import CommandLine, Parser
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.pipeline import results, runs
from patchnet.pipeline.run_folder import METRICS, REPORT
from patchnet.progress import log
from patchnet.random_patches import RandomPatches
from patchnet.settings import Cache, Finetune, Head, Schedule, Tracking, Weak
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

EPILOG = "Every argument of Lightning's Trainer is a flag too, as --trainer.NAME."
NETWORK_KEYS = "backbone, pretrained, weights, resolution, patch_resolution, crops, depth"
BRANCH_KEYS = (
    "encoding, network, region, descriptor, layer, sizes, assignments, width, whiten, codewords, order and more"
)

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
logging.getLogger("lightning.fabric").setLevel(logging.WARNING)


def fit(argv: list[str]) -> int:
    def extend(parser: Parser) -> None:
        _run_flags(parser, "fit")
        parser.add_argument(
            "--all_partitions", action="store_true", help="Fit SUN397's ten partitions, and give the mean."
        )
        networks = f"By name, as in --model.networks.main.backbone resnet50. Each has {NETWORK_KEYS}."
        parser.add_argument("--model.networks", type=dict[str, Any], help=networks)
        branches = f"A baseline's name; or by name, as in --model.branches.vsad.codewords 128. Each has {BRANCH_KEYS}."
        parser.add_argument("--model.branches", type=dict[str, Any] | str | None, help=branches)
        parser.add_argument("--model.seed", type=int, default=0, help="Of the codebooks and of training.")
        for key, kind in (("grid", PatchGrid), ("head", Head), ("finetune", Finetune), ("cache", Cache)):
            parser.add_class_arguments(kind, f"model.{key}")
        parser.add_class_arguments(Weak, "weak")

    description = "Fit a scene classifier. --trainer.max_epochs above 0 adds end-to-end training."
    line = _parse("fit", argv, extend, "default", description)
    settings = line.settings

    def run(data: dict[str, Any], out: str | Path | None) -> runs.Run[SceneClassifier]:
        datamodule = DensePatchDataModule(**data)
        torch.manual_seed(settings["model"]["seed"])
        model = SceneClassifier(**settings["model"])
        found = runs.fit(model, datamodule, out, weak=settings["weak"], **_options(line, data))
        sample = datamodule.root if datamodule.synthetic else "PHOTOS"
        _summary(found, f"patchnet predict {shlex.quote(str(found.folder))} {shlex.quote(str(sample))}")
        return found

    with _resumable():
        if not settings["all_partitions"]:
            run(settings["data"], settings["out"])
            return 0
        if settings["out"] is None:
            raise PatchNetError("--all_partitions needs --out, a folder for the ten runs.")
        out, data = Path(settings["out"]), {**settings["data"], "layout": "sun397"}
        found = [run({**data, "partition": n}, out / f"partition-{n:02}").metrics for n in SUN_PARTITIONS]
    mean = results.over_partitions(found)
    if ranks.is_first():
        files.write(out / METRICS, json.dumps(mean, indent=2) + "\n")
        for name, figures in {"model": mean, **mean["baselines"]}.items():
            print(f"{name}: {figures['accuracy']:.2%} ± {100 * figures['accuracy_deviation']:.2f} over ten partitions")
    return 0


def pretrain(argv: list[str]) -> int:
    def extend(parser: Parser) -> None:
        _run_flags(parser, "pretrain")
        parser.add_argument("--seed", type=int, default=0, help="Of the weights and of training.")
        parser.add_argument(
            "--model.backbone", type=str, default="resnet18.tv_in1k", help="A timm name or an earlier run."
        )
        parser.add_argument("--model.pretrained", type=bool, default=True, help="Start from timm's weights.")
        parser.add_argument("--model.weights", type=str | None, help="A local file of weights to start from.")
        parser.add_class_arguments(Schedule, "model.schedule")
        parser.add_class_arguments(RandomPatches, "model.patches")

    line = _parse("pretrain", argv, extend, "pretrain", "Train a PatchNet: each random patch takes its image's label.")
    settings = line.settings
    datamodule = DensePatchDataModule(**settings["data"])
    torch.manual_seed(settings["seed"])
    model = PatchClassifier(**settings["model"])
    with _resumable():
        found = runs.pretrain(
            model, datamodule, settings["out"], seed=settings["seed"], **_options(line, settings["data"])
        )
    backbone = shlex.quote(str(found.folder))
    _summary(found, f"patchnet fit --config vsad-paper --model.networks.scene.backbone {backbone} --data.root PHOTOS")
    return 0


def test(argv: list[str]) -> int:
    def extend(parser: Parser) -> None:
        parser.add_argument("model", metavar="MODEL", help="A run folder or a checkpoint.")
        parser.add_argument("--out", type=str | None, help="Also write the figures to this .json file.")
        parser.add_class_arguments(Cache, "cache")
        _baseline_flags(parser)

    description = "Score a model on the data's test split or, if it has none, on the images that it was not fitted on."
    line = _parse("test", argv, extend, None, description)
    settings = line.settings
    if settings["data"]["root"] is None:
        raise PatchNetError("Give the labelled photographs as --data.root.")
    if settings["out"] is not None and not settings["out"].endswith(".json"):
        raise PatchNetError(f"--out must name a .json file, not {settings['out']}.")
    model: SceneClassifier | PatchClassifier
    if checkpoint.kind_of(settings["model"]) == "patch":
        model = PatchClassifier.load_from_checkpoint(settings["model"])
        seen = model.backbone.seen.tolist()
    else:
        model = SceneClassifier.load_from_checkpoint(settings["model"], cache=settings["cache"])
        seen = model.model.seen.tolist()
    datamodule = DensePatchDataModule(**settings["data"], classes=model.classes, seen=seen)
    metrics = runs.test(model, datamodule, trainer=line.trainer_options, baselines=Baselines(**settings["baselines"]))
    if ranks.is_first():
        print(results.text(metrics))
        if settings["out"] is not None:
            files.write(Path(settings["out"]), json.dumps(metrics, indent=2) + "\n")
    return 0


def _parse(command: str, argv: list[str], extend: Any, recipe: str | None, description: str) -> CommandLine:
    start = (
        "MODEL --data.root DIR"
        if recipe is None
        else "[--config NAME_OR_FILE] [--data.root DIR] [--out RUN] [--resume]"
    )
    usage = f"patchnet {command} {start} [FLAG VALUE]..."
    flags = [word for word in argv if word != "--print_config"]  # jsonargparse would take it for its own
    line = CommandLine(command, flags, extend, recipe, usage=usage, description=description, epilog=EPILOG)
    if flags != argv:
        print(yaml.safe_dump(_recorded(line), sort_keys=False), end="")
        sys.exit(0)
    return line


def _run_flags(parser: Parser, command: str) -> None:
    parser.add_argument("--config", help=f"A YAML file, or a recipe: {', '.join(recipes.names(command))}.")
    parser.add_argument("--out", type=str | None, help="The run folder; by default a new one under runs/.")
    parser.add_argument("--resume", action="store_true", help="Continue the run if it exists, or else start it.")
    parser.add_argument("--save_minutes", type=float, default=10.0, help="Between two checkpoints within an epoch.")
    parser.add_argument("--print_config", action="store_true", help="Print all settings as YAML, and stop.")
    parser.add_class_arguments(Tracking, "wandb")
    _baseline_flags(parser)


def _baseline_flags(parser: Parser) -> None:
    names = "Baselines or tables to fit beside the model, as in [nu2-fv,vsad] or semantic-fv-table."
    parser.add_argument("--baselines.names", type=list[str] | str, default=[], help=names)
    parser.add_argument(
        "--baselines.every_n_epochs", type=int, default=0, help="Also score them on val during training."
    )
    parser.add_argument("--baselines.finetune_epochs", type=int, default=6, help="Of the finetune baseline.")
    parser.add_argument(
        "--baselines.head", type=dict[str, Any] | None, help="As in '{kind: svm}'; by default the model's."
    )


def _recorded(line: CommandLine) -> dict[str, Any]:
    of_this_call = ("config", "out", "resume", "all_partitions", "print_config")
    return {key: value for key, value in line.settings.items() if key not in of_this_call}


def _options(line: CommandLine, data: dict[str, Any]) -> dict[str, Any]:
    settings = line.settings
    return {
        "resume": settings["resume"],
        "trainer": line.trainer_options,
        "baselines": Baselines(**settings["baselines"]),
        "wandb": settings["wandb"],
        "save_minutes": settings["save_minutes"],
        "config": {"name": line.name, **_recorded(line), "data": data},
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
        print(f"\n{results.text(run.metrics)}\n\nReport: {run.folder / REPORT}\nNext:   {next_command}")
