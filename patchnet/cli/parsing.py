"""From a command's words to its settings: recipes by name, flags that reach into mappings, and one-line errors."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from patchnet import recipes
from patchnet.cli import flags
from patchnet.errors import PatchNetError, first_line
from patchnet.settings.checking import explained

MAPPINGS = ("--model.networks.", "--model.branches.", "--model.words", "--model.prompts", "--classes")
OF_THIS_CALL = ("out", "seed_everything", *flags.SWITCHES)


@dataclass(frozen=True)
class CommandLine:
    name: str  # the recipe's
    settings: dict[str, Any]  # everything as plain data; of the Trainer's arguments, those that were set
    trainer: dict[str, Any]  # those arguments, with their callbacks and loggers built
    optimisation: dict[str, Any]  # a module's `optimizer` and `lr_scheduler`

    @property
    def recorded(self) -> dict[str, Any]:
        """What config.yaml holds."""
        return {key: value for key, value in self.settings.items() if key not in OF_THIS_CALL and value is not None}


def parse(command: str, argv: list[str]) -> CommandLine:
    name, recipe, rest = (command, {}, argv) if command == "test" else _recipe(command, argv)
    if {"-h", "--help"} & set(rest):
        print(flags.help_text(command, recipe), end="")
        raise SystemExit(0)
    import jsonargparse
    from lightning.pytorch import Trainer
    from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable

    parser = jsonargparse.ArgumentParser(prog=f"patchnet {command}", exit_on_error=False, print_config=None)
    parser.add_class_arguments(flags.FLAGS[command])
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, sub_configs=True)
    for switch in flags.switches(command):
        parser.add_argument(f"--{switch.replace('_', '-')}", action="store_true")
    if command == "test":
        parser.add_argument("model")
    else:
        parser.add_argument("--optimizer", type=OptimizerCallable | None)
        parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None)
    rest = [word.replace("_", "-") if word[2:] in flags.SWITCHES else word for word in rest]
    try:
        defaults = yaml.safe_load(parser.dump(parser.get_defaults(), skip_none=False, skip_validation=True))
        config = parser.parse_args(rest, namespace=parser.parse_object(recipe) if recipe else None)
        settings = yaml.safe_load(parser.dump(config, skip_none=False, skip_validation=True))
        built = parser.instantiate_classes(config)
    except (jsonargparse.ArgumentError, ValueError, TypeError) as error:
        raise explained(error) from error
    except ImportError as error:  # a logger whose package is not installed
        raise PatchNetError(f"A class in the settings needs a package that is missing: {first_line(error)}") from error
    settings["trainer"] = {
        key: value for key, value in settings["trainer"].items() if value != defaults["trainer"][key]
    }
    if settings.get("seed_everything") is not None:
        (settings["model"] if command == "fit" else settings)["seed"] = settings["seed_everything"]
    optimisation = {key: built.get(key) for key in ("optimizer", "lr_scheduler")}
    line = CommandLine(name, settings, {key: built.trainer[key] for key in settings["trainer"]}, optimisation)
    if settings.get("print_config"):
        print(yaml.safe_dump(line.recorded, sort_keys=False, allow_unicode=True), end="")
        raise SystemExit(0)
    return line


def configs_in(argv: list[str]) -> list[str]:
    return [value for flag, value in _pairs(argv)[0] if not flag.startswith(MAPPINGS)]


def has_teacher(argv: list[str]) -> bool:
    return any(word.partition("=")[0] == "--teacher" for word in argv)


def _pairs(argv: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The flags that choose or change a recipe, with their values, and the other words."""
    pairs, rest, words = [], [], iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in ("--config", "-c") and not flag.startswith(MAPPINGS):
            rest.append(word)
        elif value := value if equals else next(words, ""):
            pairs.append((flag, value))
        else:
            raise PatchNetError(f"{flag} needs a value.")
    return pairs, rest


def _recipe(command: str, argv: list[str]) -> tuple[str, dict[str, Any], list[str]]:
    """The recipe's name, the recipe with the flags that reach into it laid over it, and the other words."""
    (pairs, rest), own = _pairs(argv), recipes.names(command)
    chosen = configs_in(argv) or ["default" if command == "fit" else command + "-taught" * has_teacher(rest)]
    if foreign := [name for name in chosen if name in recipes.names() and name not in own]:
        raise PatchNetError(f"{foreign[0]} is not a recipe of {command}, which has {', '.join(own)}.")
    recipe = recipes.of_fit(*chosen) if command == "fit" else reduce(recipes.merged, map(recipes.load, chosen))
    for flag, text in (pair for pair in pairs if pair[0].startswith(MAPPINGS)):
        keys = flag[2:].split(".")
        if "branches" in keys and isinstance(recipe["model"].get("branches"), str):
            raise PatchNetError(
                "This recipe's branches are a baseline's; set it as in --model.branches vsad/codewords=64."
            )
        try:
            is_text = (keys[-1] in recipes.TEXTS or keys[-2:-1] == ["prompts"]) and not text.startswith("[")
            value = (
                None
                if text in ("None", "null")
                else text
                if is_text
                else recipes.parse(f"{keys[-1]}: {text}")[keys[-1]]
            )
        except yaml.YAMLError as error:
            raise PatchNetError(f"{flag} cannot read {text!r}; write a list as [64,128].") from error
        for key in reversed(keys[1:]):
            value = {key: value}
        recipe = recipes.merged(recipe, {keys[0]: value})
    return Path(chosen[0]).stem, recipe, rest
