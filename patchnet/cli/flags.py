"""The flags of fit, pretrain and test, and their help. Nothing here imports torch, so the help comes at once."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from shutil import get_terminal_size
from typing import Any, Literal, get_type_hints

from patchnet import recipes
from patchnet.settings import Branch, Cache, Data, Finetune, Grid, Head, Network, Patches, Schedule, Tracking, Weak

TRAINER_HELP = {
    "trainer.accelerator": "cpu, cuda or mps.",
    "trainer.devices": "How many on each node.",
    "trainer.num_nodes": "How many nodes.",
    "trainer.precision": "32, bf16-mixed or 16-mixed; by default bf16-mixed where the hardware has it, and else 32.",
    "trainer.max_epochs": "Of gradient training.",
    "trainer.accumulate_grad_batches": "Batches in one optimiser step.",
}


@dataclass
class Compared:
    """Baselines.

    Args:
        names: Baselines or tables to fit beside the model, as in [nu2-fv,vsad] or semantic-fv-table.
        every_n_epochs: Also score them on val during training.
        finetune_epochs: Of the finetune baseline.
        head: As in '{kind: svm}'; by default the model's.
    """

    names: list[str] | str = field(default_factory=list)
    every_n_epochs: int = 0
    finetune_epochs: int = 6
    head: dict[str, Any] | None = None


@dataclass
class SceneModel:
    """The model.

    Args:
        networks: By name, as in --model.networks.main.backbone resnet50.
        branches: A baseline's name; or by name, as in --model.branches.presence.codewords 128.
        words: The codewords of an image-text network: a file with one on each line, or a list.
        prompts: What class names mean, as in '{k1: a kitchen}'.
        seed: Of the codebooks and of training.
        backend: Of the aggregation: auto, matmul or triton.
    """

    networks: dict[str, Any] = field(default_factory=dict)
    branches: dict[str, Any] | str | None = None
    words: Any = None
    prompts: dict[str, Any] | None = None
    seed: int = 0
    backend: Literal["auto", "matmul", "triton"] = "auto"
    grid: Grid = field(default_factory=Grid)
    head: Head = field(default_factory=Head)
    finetune: Finetune = field(default_factory=Finetune)
    cache: Cache = field(default_factory=Cache)


@dataclass
class PatchModel:
    """The network.

    Args:
        backbone: A timm name or an earlier run.
        pretrained: Start from timm's weights.
        weights: A local file of weights to start from.
    """

    backbone: str = Network.backbone
    pretrained: bool = True
    weights: str | None = None
    schedule: Schedule = field(default_factory=Schedule)
    patches: Patches = field(default_factory=Patches)


@dataclass
class Training:
    """A run.

    Args:
        out: The run folder; by default a new one under runs/.
        save_minutes: Between two checkpoints within an epoch.
        seed_everything: The model's seed, under LightningCLI's name for it. The splits keep --data.seed.
    """

    out: str | None = None
    save_minutes: float = 10.0
    seed_everything: int | None = None
    data: Data = field(default_factory=Data)
    wandb: Tracking = field(default_factory=Tracking)
    baselines: Compared = field(default_factory=Compared)


@dataclass
class Fit(Training):
    """Fit a scene classifier. --trainer.max_epochs above 0 adds end-to-end training.

    Args:
        classes: Make a model from these names alone, without photographs, as in '[kitchen, bedroom]'.
    """

    classes: Any = None
    model: SceneModel = field(default_factory=SceneModel)
    weak: Weak = field(default_factory=Weak)


@dataclass
class Pretrain(Training):
    """Train a PatchNet: each random patch takes its image's label.

    Args:
        seed: Of the weights and of training.
        teacher: A `fit` run whose class scores, words and descriptors each patch learns too.
    """

    teacher: str | None = None
    seed: int = 0
    model: PatchModel = field(default_factory=PatchModel)


@dataclass
class Test:
    """Score a model on the data's test split or, if it has none, on all images, but for those that it has seen.

    Args:
        out: Also write the figures to this .json file.
    """

    out: str | None = None
    data: Data = field(default_factory=Data)
    cache: Cache = field(default_factory=Cache)
    baselines: Compared = field(default_factory=Compared)


FLAGS: dict[str, type] = {"fit": Fit, "pretrain": Pretrain, "test": Test}
SWITCHES = {
    "resume": "Continue the run if it exists, or else start it.",
    "print_config": "Print all settings as YAML, and stop.",
    "all_partitions": "Fit SUN397's ten partitions, and give the mean.",
}


def switches(command: str) -> list[str]:
    return list(SWITCHES)[: {"fit": 3, "pretrain": 2, "test": 0}[command]]


def help_text(command: str, recipe: Mapping[str, Any]) -> str:
    """Each flag with its meaning and its default under this recipe; no types, and few of the Trainer's flags."""
    from docstring_parser import parse

    flags = dict(_described(FLAGS[command], "", recipe)) | TRAINER_HELP
    if command == "test":
        usage, epilog = "MODEL --data.root DIR", ""
    else:
        usage = "[--config NAME_OR_FILE] [--data.root DIR] [--out RUN] [--resume]"
        own = {"config": f"A YAML file, or a recipe: {', '.join(recipes.names(command))}."}
        flags = own | {name: SWITCHES[name] for name in switches(command)} | flags
        epilog = " --optimizer and --lr_scheduler take a class and its arguments, as in LightningCLI."
    for name, kind in (("model.networks", Network), ("model.branches", Branch)) if command == "fit" else ():
        flags[name] += f" Each has {', '.join(known.name for known in fields(kind))}."
    formatter = argparse.HelpFormatter("patchnet", max_help_position=36, width=max(100, get_terminal_size().columns))
    formatter.add_usage(f"patchnet {command} {usage} [FLAG VALUE]...", [], [])
    formatter.add_text(parse(FLAGS[command].__doc__ or "").short_description)
    for section in ("run", "data", "trainer", "model", "weak", "baselines", "wandb", "cache"):
        formatter.start_section(section)
        for name, meaning in flags.items():
            if section == (name.split(".")[0] if "." in name else "run"):
                formatter.add_argument(argparse.Action([f"--{name}"], name, 0, help=meaning.replace("%", "%%")))
        formatter.end_section()
    formatter.add_text(f"Every argument of Lightning's Trainer is a flag too, as --trainer.NAME.{epilog}")
    return formatter.format_help()


def _described(kind: type, prefix: str, recipe: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    from docstring_parser import parse

    meanings = {
        one.arg_name: one.description for base in kind.__mro__[-2::-1] for one in parse(base.__doc__ or "").params
    }
    defaults = {**vars(kind()), **recipe}
    for name, hint in get_type_hints(kind).items():
        if is_dataclass(hint):
            yield from _described(hint, f"{prefix}{name}.", recipe.get(name, {}))  # type: ignore[arg-type]
        else:
            default = list(defaults[name]) if isinstance(defaults[name], tuple) else defaults[name]
            shown = "" if default in (None, []) or isinstance(default, Mapping) else f" [{default}]"
            yield prefix + name, f"{meanings[name]}{shown}"
