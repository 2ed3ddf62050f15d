"""The YAML recipes that ship with the package."""

import os
import re
from collections.abc import Mapping
from functools import reduce
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from patchnet.errors import PatchNetError

PRETRAIN = "pretrain"  # the recipes of that command start with its name


SECTIONS = {"model", "data", "trainer", "weak", "baselines", "wandb", "networks", "grid", "finetune", "cache"}
SECTIONS |= {"schedule", "patches"}
TEXTS = {"root", "out", "dir", "backbone", "weights", "network", "name", "project", "entity", "group", "tags"}
TEXTS |= {"words", "classes", "unlabelled", "teacher"}


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: 1e-4 is a number, a name is text whatever it looks like, and an empty section is none."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if key.tag.endswith(":str")]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]} stands twice in the section at line {node.start_mark.line + 1}")
        for key, value in node.value:
            if key.value == "finetune":  # its `backbone` is a rate
                value.holds_rates = True
            elif key.value == "prompts" and isinstance(value, yaml.MappingNode):
                for text in chain(*value.value):
                    text.tag = "tag:yaml.org,2002:str"
            elif key.value in TEXTS and not hasattr(node, "holds_rates"):
                for text in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(text, yaml.ScalarNode) and not text.tag.endswith(":null"):
                        text.tag = "tag:yaml.org,2002:str"
        empty = {key.value for key, value in node.value if value.value == "" and key.value in ("head", "branches")}
        found = super().construct_mapping(node, deep).items()
        return {key: value for key, value in found if value is not None or key not in SECTIONS | empty}


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def parse(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def folder() -> Path:
    beside = Path(__file__).parent.parent
    in_checkout = (beside / "pyproject.toml").exists() and (beside / "configs" / "default.yaml").exists()
    return beside / "configs" if in_checkout else Path(str(resources.files("patchnet.configs")))


def names(command: str | None = None) -> list[str]:
    found = sorted(path.stem for path in folder().glob("*.yaml"))
    return [name for name in found if command is None or name.startswith(PRETRAIN) == (command == PRETRAIN)]


def load(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """A shipped recipe by name, or a YAML file. Its `base` key names a shipped recipe that it is laid over."""
    path = Path(recipe).expanduser()
    if recipe in names() or (str(recipe).removesuffix(".yaml") in names() and not path.exists()):
        path = folder() / f"{path.stem}.yaml"
    if not path.is_file():
        raise PatchNetError(f"There is no recipe or file {str(recipe)!r}; the recipes are {', '.join(names())}.")
    try:
        content = parse(path.read_bytes())
    except yaml.YAMLError as error:
        raise PatchNetError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise PatchNetError(f"{path} must map settings to values, as the shipped recipes do.")
    for key in SECTIONS & content.keys():
        if not isinstance(content[key], dict):
            advice = f"write `base: {content[key]}`" if content[key] in names() else "indent its settings below it"
            raise PatchNetError(f"In {path}, `{key}` is a section and not a value; {advice}.")
    if isinstance(finetune := content.get("model", {}).get("finetune"), dict):
        finetune.pop("refit_head", None)  # the config.yaml of a run of version 0.1 has it
    base = content.pop("base", None)
    if base is not None and base not in names():
        raise PatchNetError(f"The base in {path} must be one of {', '.join(names())}, not {base!r}.")
    return content if base is None else merged(load(base), content)


def of_fit(*chosen: str | os.PathLike[str]) -> dict[str, Any]:
    """Recipes and files, each laid over the one before. If none names networks, `default` lies under them."""
    recipe = reduce(merged, map(load, chosen))
    return recipe if "networks" in recipe.get("model", {}) else merged(load("default"), recipe)


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`under`, with the values of `over` at any depth."""
    result = dict(under)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
