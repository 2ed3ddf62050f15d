"""The papers' baselines by name, each a set of branches. configs/baselines/catalogue.yaml defines them.

A name is one or more rows joined by `+`. A row may carry settings, as in `vsad/codewords=64/selection=random`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

from patchnet import recipes
from patchnet.errors import PatchNetError
from patchnet.settings import Branch, build

FINETUNE = "finetune"  # the one baseline that is a training run instead of a set of branches
RECIPES = ("fast", "default", "accurate", "vsad-resnet18")  # which are baselines too, with their own networks
NEEDS = {"object": "a network with a classifier", "words": "an image-text network"}
PAPER_SIZE = 128


@cache
def _catalogue() -> dict[str, Any]:
    return dict(recipes.parse((recipes.folder() / "baselines" / "catalogue.yaml").read_bytes()))


def expand(names: list[str]) -> list[str]:
    """`names` with each table's name replaced by its rows, and repeats dropped."""
    names = [part.strip() for name in names for part in name.split(",")]
    return list(dict.fromkeys(row for name in names for row in _catalogue()["tables"].get(name, [name])))


def of_branches(names: list[str]) -> list[str]:
    return [name for name in names if name not in (FINETUNE, *RECIPES)]


def baseline_branches(name: str, roles: Mapping[str, str], sizes: tuple[int, ...]) -> dict[str, Branch]:
    """The branches of a baseline, over the networks that have these roles and a grid of these sizes."""
    rows, branches = _catalogue()["rows"], {}
    for term in name.split("+"):
        row, *changes = term.split("/")
        if row not in rows:
            known = ", ".join([*rows, FINETUNE, *RECIPES, *_catalogue()["tables"]])
            raise PatchNetError(f"There is no baseline {row!r}; there are {known}.")
        if isinstance(rows[row], str):
            spelled = "+".join("/".join([part, *changes]) for part in rows[row].split("+"))
            branches.update(baseline_branches(spelled, roles, sizes))
            continue
        settings = {"network": "main", **rows[row], **dict(_setting(change, term) for change in changes)}
        for key in ("network", "assignments"):
            if key in settings:
                if settings[key] not in roles:
                    named = f"a network named {settings[key]!r}"
                    raise PatchNetError(f"The baseline {row!r} needs {NEEDS.get(settings[key], named)}; add one.")
                settings[key] = roles[settings[key]]
        choices = _sizes(settings.pop("sizes", "all"), sizes, term) if "region" not in settings else [None]
        for chosen in choices:
            label = term if len(choices) == 1 or chosen is None else f"{term}/{chosen[0]}"
            branches[label] = build(Branch, {**settings, "sizes": chosen})
    return branches


def _setting(change: str, term: str) -> tuple[str, Any]:
    key, equals, value = change.partition("=")
    if not equals:
        raise PatchNetError(f"In the baseline {term!r}, write each setting as /name=value.")
    return key, value if key == "sizes" else recipes.parse(value)


def _sizes(choice: str, sizes: tuple[int, ...], term: str) -> list[tuple[int, ...] | None]:
    """One bag of all sizes, of the paper's one size or of listed sizes; or one bag for `each` size."""
    named: dict[str, list[tuple[int, ...] | None]] = {
        "all": [sizes],
        "each": [(size,) for size in sizes],
        "one": [(min(sizes, key=lambda size: abs(size - PAPER_SIZE)),)],
    }
    if choice not in named and not all(part.isdigit() for part in choice.split("-")):
        raise PatchNetError(f"In the baseline {term!r}, sizes must be all, each, one, or numbers such as 96-128.")
    return named.get(choice) or [tuple(int(part) for part in choice.split("-"))]
