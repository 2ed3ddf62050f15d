"""The YAML recipes that ship with the package."""

import os
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from patchnet.errors import PatchNetError

PRETRAIN = "pretrain"  # the recipes of that command start with its name


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as the number that people mean, where YAML 1.1 wants 1.0e-4."""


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
    path = folder() / f"{recipe}.yaml" if recipe in names() else Path(recipe).expanduser()
    if not path.is_file():
        raise PatchNetError(f"There is no recipe or file {str(recipe)!r}; the recipes are {', '.join(names())}.")
    try:
        content = parse(path.read_bytes())
    except yaml.YAMLError as error:
        raise PatchNetError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise PatchNetError(f"{path} must map settings to values, as the shipped recipes do.")
    base = content.pop("base", None)
    if base is not None and base not in names():
        raise PatchNetError(f"The base in {path} must be one of {', '.join(names())}, not {base!r}.")
    return content if base is None else merged(load(base), content)


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`under`, with the values of `over` at any depth."""
    result = dict(under)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
