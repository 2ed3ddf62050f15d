"""What the pages share: templates, which escape all that they are given, and pictures inside them."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import jinja2
from PIL import Image, ImageDraw

from patchnet.inference.explanation import Box


def render(template: str, **values: Any) -> Iterator[str]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("patchnet.report", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(inline=inline, percent=lambda share: f"{share:.1%}")
    return environment.get_template(f"{template}.html.jinja").generate(values)


def inline(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=78, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getbuffer()).decode()


def in_context(image: Image.Image, box: Box, side: int) -> Image.Image:
    """A patch. One too small to recognise is shown with its surroundings, and outlined."""
    size, least = box[2] - box[0], image.width * 3 // 8
    if size >= least:
        return image.crop(box).resize((side, side))
    left, top = (min(max(0, start - (least - size) // 2), image.width - least) for start in box[:2])
    shown = image.crop((left, top, left + least, top + least)).resize((side, side))
    outline = [min(side - 1, (edge - start) * side / least) for edge, start in zip(box, (left, top) * 2)]
    ImageDraw.Draw(shown).rectangle(outline, outline="gold")
    return shown
