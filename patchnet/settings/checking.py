"""From dicts to settings and back."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any, TypeVar

from patchnet.errors import PatchNetError

T = TypeVar("T")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise PatchNetError(f"Bad setting: {message}.")


def build(kind: type[T], value: object) -> T:
    """`value` as the settings class `kind`, with its keys, types and choices checked as the command line does."""
    import jsonargparse

    given = {} if value is None else plain(value)
    require(isinstance(given, dict), f"expected a {kind.__name__} or a dict, not {value!r}")
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    for key in given:
        require(key in known, f"{kind.__name__} has no setting {key!r}; it has {', '.join(known)}")
    try:
        parsed = _parser(kind).parse_object(given).as_dict()  # type: ignore[arg-type]
    except jsonargparse.ArgumentError as error:
        raise explained(error) from error
    return kind(**{key: parsed[key] for key in given})


def explained(error: BaseException) -> PatchNetError:
    """jsonargparse's error in one line, or our own error that caused it."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, PatchNetError):
        cause = cause.__cause__
    return cause or PatchNetError(f"Bad setting: {' '.join(str(error).split()[:45]).rstrip('.')}.")


def plain(value: Any) -> Any:
    """Settings as the dicts, lists and scalars that YAML, JSON and a checkpoint hold."""
    if is_dataclass(value):
        value = {known.name: getattr(value, known.name) for known in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, bool | None):
        return value
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else str(value)


@cache
def _parser(kind: type) -> Any:
    import jsonargparse

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind)
    return parser
