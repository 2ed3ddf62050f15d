"""LightningCLI, taught recipes by name, flags that reach into mappings, a short help, and one-line errors."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from shutil import get_terminal_size
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from datamodules import DensePatchDataModule
from patchnet import recipes
from patchnet.errors import PatchNetError

MAPPINGS = ("--model.networks.", "--model.branches.")
ROOT_HELP = (
    "Class folders, with or without train, val and test above them; a path,label table; or a published data set."
)
SECTIONS = ("run", "data", "trainer", "model", "weak", "baselines", "wandb", "cache")
TRAINER_HELP = {
    "trainer.accelerator": "cpu, cuda or mps.",
    "trainer.devices": "How many on each node.",
    "trainer.num_nodes": "How many nodes.",
    "trainer.precision": "32, bf16-mixed or 16-mixed. [32]",
    "trainer.max_epochs": "Of gradient training.",
    "trainer.accumulate_grad_batches": "Batches in one optimiser step.",
}


class Parser(LightningArgumentParser):
    defaults: Any  # under the chosen recipe

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause: BaseException | None = ex
        while cause is not None and not isinstance(cause, PatchNetError):
            cause = cause.__cause__
        summary = " ".join(str(message).split()[:45]).rstrip(".")
        raise cause or PatchNetError(f"{summary}; see {self.prog} --help.")

    def format_help(self, *_: Any, **__: Any) -> str:
        """Each flag with its meaning and default, under its section; no types, and few of the Trainer's flags."""
        formatter = argparse.HelpFormatter(self.prog, max_help_position=36, width=max(100, get_terminal_size().columns))
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for section in SECTIONS:
            formatter.start_section(section)
            for action in self._actions:
                name = action.dest
                meaning = TRAINER_HELP.get(name) if name.startswith("trainer.") else action.help
                is_group = any(other.dest.startswith(f"{name}.") for other in self._actions)
                if meaning and not is_group and section == (name.split(".")[0] if "." in name else "run"):
                    default = self.defaults.get(name)
                    if not (default in (None, []) or isinstance(default, Mapping) or action.nargs == 0):
                        meaning += f" [{list(default) if isinstance(default, tuple) else default}]"
                    flags = action.option_strings[:1]
                    nargs = 0 if flags else None
                    formatter.add_argument(argparse.Action(flags, name.upper(), nargs, help=meaning.replace("%", "%%")))
            formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()


class CommandLine(LightningCLI):
    """Parses, and builds the Trainer's arguments alone: a run makes a Trainer for each stage, and checks data first.

    `settings` is everything as plain data, and `name` the recipe's.
    """

    def __init__(
        self, command: str, argv: list[str], extend: Callable[[Parser], None], recipe: str | None, **texts: str
    ) -> None:
        self.command, self.extend, self.name = command, extend, recipe or command
        self.recipe, self.argv = ({}, argv) if recipe is None else self._split(argv)
        super().__init__(
            datamodule_class=DensePatchDataModule,
            parser_class=Parser,
            parser_kwargs={"prog": f"patchnet {command}", **texts},
            seed_everything_default=False,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return self.parser_class(**kwargs)

    def add_default_arguments_to_parser(self, parser: Any) -> None:
        self.extend(parser)

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument("--data.root", type=str | None, help=ROOT_HELP)
        parser.add_class_arguments(
            DensePatchDataModule, "data", skip={"classes", "seen", "image_size", "root"}, instantiate=False
        )
        parser.add_lightning_class_args(self.trainer_class, "trainer")

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.trainer_defaults_dumped = _dumped(parser, parser.get_defaults())["trainer"]
        start = parser.parse_object(self.recipe) if self.recipe else parser.get_defaults()
        parser.defaults = start
        self.config = parser.parse_args(self.argv, namespace=start)

    def instantiate_classes(self) -> None:
        self.settings = _dumped(self.parser, self.config)
        chosen = {k: v for k, v in self.settings["trainer"].items() if v != self.trainer_defaults_dumped[k]}
        self.settings["trainer"] = chosen
        built = self.parser.instantiate_classes(jsonargparse.Namespace(trainer=self.config.trainer)).trainer
        self.trainer_options = {key: built[key] for key in chosen}

    def _set_seed(self) -> None:
        """Every draw has its own seed."""

    def _split(self, argv: list[str]) -> tuple[dict[str, Any], list[str]]:
        """The recipe with the flags for networks and branches laid over it, and the other flags."""
        chosen, changes, rest = [], [], []
        words = iter(argv)
        for word in words:
            flag, equals, value = word.partition("=")
            if flag not in ("--config", "-c") and not flag.startswith(MAPPINGS):
                rest.append(word)
                continue
            if not (value := value if equals else next(words, "")):
                raise PatchNetError(f"{flag} needs a value.")
            if flag.startswith(MAPPINGS):
                changes.append((flag[2:].split("."), value))
            else:
                chosen.append(value)
        recipe: dict[str, Any] = {}
        for name in chosen or [self.name]:
            if name in recipes.names() and name not in recipes.names(self.command):
                raise PatchNetError(
                    f"{name} is not a recipe of {self.command}, which has {', '.join(recipes.names(self.command))}."
                )
            recipe = recipes.merged(recipe, recipes.load(name))
        if "networks" not in recipe.get("model", {}) and self.command == "fit":  # a file that changes only other things
            recipe = recipes.merged(recipes.load("default"), recipe)
        for keys, text in changes:
            if keys[1] == "branches" and isinstance(recipe["model"].get("branches"), str):
                raise PatchNetError(
                    "This recipe's branches are a baseline's; set it as in --model.branches vsad/codewords=64."
                )
            change = _value(keys, text)
            for key in reversed(keys):
                change = {key: change}
            recipe = recipes.merged(recipe, change)
        self.name = Path(chosen[0]).stem if chosen else self.name
        return recipe, rest


def _value(keys: list[str], text: str) -> Any:
    try:
        return (
            None if text in ("None", "null") else text if keys[-1] in ("backbone", "weights") else recipes.parse(text)
        )
    except yaml.YAMLError as error:
        raise PatchNetError(f"--{'.'.join(keys)} cannot read {text!r}; write a list as [64,128].") from error


def _dumped(parser: Any, config: Any) -> dict[str, Any]:
    return dict(yaml.safe_load(parser.dump(config, skip_none=False, skip_validation=True)))
