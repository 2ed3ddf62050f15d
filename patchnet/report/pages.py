"""What the pages share: templates, which escape all that they are given, and pictures inside them."""

import base64
import hashlib
import io
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
from PIL import Image, ImageDraw

from patchnet.inference.explanation import Box


def render(template: str, **values: Any) -> Iterator[str]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("patchnet.report", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(inline=inline, percent=lambda share: f"{share:.1%}")
    script = resources.files("patchnet.report").joinpath("cells.js").read_text()
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # a page runs no other script
    return environment.get_template(f"{template}.html.jinja").generate(values, script=script, script_digest=allowed)


def inline(image: Image.Image, quality: int = 78) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=quality, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getbuffer()).decode()


def placed(box: Box, side: int, photograph: Image.Image) -> tuple[float, float, float, float]:
    """A box on the squashed image of this `side`, on the photograph in its own shape."""
    across, down = photograph.width / side, photograph.height / side
    return box[0] * across, box[1] * down, box[2] * across, box[3] * down


def in_context(photograph: Image.Image, box: Box, side: int, size: int) -> Image.Image:
    """A square of the photograph around a patch, at `size` pixels. A patch that is only a part of it is outlined."""
    left, top, right, bottom = placed(box, side, photograph)
    reach = min(max(right - left, bottom - top, min(photograph.size) * 3 / 8), *photograph.size)
    x, y = (
        min(max(0, (low + high - reach) / 2), end - reach)
        for low, high, end in zip((left, top), (right, bottom), photograph.size)
    )
    shown = photograph.resize((size, size), box=(x, y, x + reach, y + reach))
    if min(right - left, bottom - top) < 0.8 * reach:
        outline = [
            min(size - 1, max(0, (edge - start) * size / reach))
            for edge, start in zip((left, top, right, bottom), (x, y) * 2)
        ]
        ImageDraw.Draw(shown).rectangle(outline, outline="gold")
    return shown
