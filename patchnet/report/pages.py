"""The page templates. Whatever they are given is escaped, so names stay text."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import jinja2
from PIL import Image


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
