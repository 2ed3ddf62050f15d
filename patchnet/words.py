"""Text for an image-text network: its vocabulary, and what a class's name means."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from patchnet import files, recipes
from patchnet.errors import PatchNetError, some

MOST_WORDS = 30_000
Words = str | os.PathLike[str] | Sequence[str] | None


def vocabulary(words: Words) -> list[str]:
    """From a list, or from a file with a word or phrase on each line; by default, the one that ships."""
    if isinstance(words, str) and "," in words and not os.path.isfile(words):  # noqa: PTH113 (never raises)
        words = words.split(",")
    if words is None or isinstance(words, str | os.PathLike):
        text = files.read_text(recipes.folder() / "words.txt" if words is None else Path(words).expanduser())
        lines = [line for line in text.splitlines() if not line.lstrip().startswith(("#", "sep="))]
        cells = [
            re.sub(r"^[-*•]\s|^\d+[.)]\s", "", cell.strip()).strip(' "')
            for cell in re.split(r"[\n,;\t]", "\n".join(lines))
        ]
        words = [cell for cell in cells if cell]
        words = words[1:] if words and words[0].lower() in ("word", "words") else words
    found: dict[str, str] = {}
    for name in filter(None, (files.tidy(str(word)) for word in words)):
        found.setdefault(name.casefold(), name)
    if not 2 <= len(found) <= MOST_WORDS:
        raise PatchNetError(f"A vocabulary needs 2 to {MOST_WORDS:,} different words, and this has {len(found):,}.")
    return list(found.values())


def readable(name: str) -> str:
    """A folder's name as words: `living_room`, `LivingRoom` and `03-living-room` are all `living room`."""
    spaced = "".join(f" {now}" if before.islower() and now.isupper() else now for before, now in zip(f" {name}", name))
    return " ".join(re.sub(r"^\d+[\s_.-]+(?=[^\d\s_.-])|[_/.-]", " ", spaced).lower().split())


def matched(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """For each name, the `known` one that reads the same, or else itself."""
    spelled = {readable(name): name for name in known} | {name: name for name in known}
    return {name: spelled.get(name) or spelled.get(readable(name), name) for name in names}


def class_texts(classes: Sequence[str], prompts: Mapping[str, str]) -> list[list[str]]:
    """For each class, the texts whose mean vector stands for it. A name without letters has none."""
    names = matched(prompts, classes)
    if unknown := [key for key, name in names.items() if name not in classes]:
        raise PatchNetError(f"The prompts name classes that the data lacks: {some(unknown)}. It has {some(classes)}.")
    meanings = {names[key]: files.tidy(text) for key, text in prompts.items()}
    if empty := [name for name, text in meanings.items() if not text]:
        raise PatchNetError(f"The prompts of {some(empty)} are empty; say what the class is, or remove the prompt.")
    return [
        [meanings[name], f"a photo of {meanings[name]}"]
        if name in meanings
        else [f"a photo of a {readable(name)}"] * any(map(str.isalpha, name))
        for name in classes
    ]
