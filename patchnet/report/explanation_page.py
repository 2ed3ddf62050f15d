"""A folder of explanations: a heat map for each photograph, one page, and the figures as JSON lines."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from patchnet import files
from patchnet.errors import UNCALIBRATED, PatchNetError
from patchnet.grid import resize
from patchnet.inference.explanation import Explanation
from patchnet.nn.encoder import CLASS_NAMES
from patchnet.report.pages import in_context, render

PAGE, FIGURES = "index.html", files.EXPLANATIONS
FOR, AGAINST = 5, 3
RED, BLUE = (220.0, 40.0, 20.0), (30.0, 90.0, 220.0)


def write_explanations(explanations: Iterable[Explanation], folder: Path, calibrated: bool = True) -> bool:
    """Gives whether there was anything to write."""
    if (folder / PAGE).exists() and not (folder / FIGURES).exists():
        raise PatchNetError(f"{folder} holds another {PAGE}; choose another --out.")
    remaining = iter(explanations)
    if (first := next(remaining, None)) is None:
        return False
    with (
        files.replacing(folder / PAGE) as page,
        files.replacing(folder / FIGURES) as figures,
        page.open("w", encoding="utf-8", errors="backslashreplace") as text,
        figures.open("w", encoding="utf-8") as lines,
    ):
        entries = _entries(chain([first], remaining), folder, lines)
        text.writelines(render("explanations", entries=entries, warning=None if calibrated else UNCALIBRATED))
    return True


def heat_map(explanation: Explanation) -> Image.Image:
    """The photograph in grey, red where it speaks for the class more than most of it does, and blue where less."""
    grey = explanation.photograph.convert("L")
    smooth = resize(explanation.heat, 16)[None, None]
    smooth = interpolate(smooth - smooth.median(), (grey.height, grey.width), mode="bicubic")[0, 0]
    strength = (smooth / smooth.abs().max().clamp_min(1e-30))[..., None]
    colours = torch.where(strength > 0, torch.tensor(RED), torch.tensor(BLUE))
    under = 60 + 0.75 * torch.from_numpy(np.array(grey))[..., None].expand_as(colours)
    return Image.fromarray(torch.lerp(under, colours, 0.7 * strength.square()).byte().numpy())


def _entries(explanations: Iterable[Explanation], folder: Path, lines: IO[str]) -> Iterator[dict[str, Any]]:
    for number, found in enumerate(explanations, 1):
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(found.path or "picture").stem)[:60]
        name, heat, side = f"{number:04}-{stem}.png", heat_map(found), len(found.heat)
        with files.replacing(folder / name, durable=False) as partial:
            heat.save(partial, "PNG", compress_level=1)
        figures = {key: getattr(found, key) for key in ("path", "top", "label", "score", "bias", "whole")}
        lines.write(
            json.dumps({**figures, "heat_map": name, "codewords": [c._asdict() for c in found.codewords]}) + "\n"
        )
        shown = found.mattering()
        sides = {
            "For": [codeword for codeword in shown[:FOR] if codeword.contribution > 0],
            "Against": [codeword for codeword in shown[::-1][:AGAINST] if codeword.contribution < 0],
        }
        corners: dict[tuple[int, ...], dict[int, tuple[int, ...]]] = {}  # boxes that start at one point share a tag
        for place, codeword in enumerate(sides["For"], 1):
            corners.setdefault(codeword.box[:2], {})[place] = codeword.box[2:]
        yield {
            "found": found,
            "corners": corners,
            "heat": heat,
            "names": found.whole.get(CLASS_NAMES),
            "side": side,
            "sides": {
                title: [(c, in_context(found.photograph, c.box, side, 96)) for c in one] for title, one in sides.items()
            },
        }
