"""Synthetic scenes for the demo and the tests: a class is a mix of objects, in a random layout."""

import io
import math
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from patchnet import files
from patchnet.cache import cache_folder
from patchnet.errors import PatchNetError
from patchnet.settings import Cache

SIDE = 256
DEMO_IMAGES = 15  # of each class
CLASSES = {
    "garden": ("flower", "tree"),
    "harbour": ("boat", "house"),
    "park": ("ball", "tree"),
    "playroom": ("ball", "clock"),
    "station": ("clock", "house"),
    "lake": ("boat", "flower"),
}
Pen = ImageDraw.ImageDraw


class Scene(NamedTuple):
    image: Image.Image
    objects: list[tuple[str, tuple[int, int, int, int]]]  # each one's name and box


def draw_scene(label: str, number: int) -> Scene:
    """Backgrounds and clutter are drawn alike for all classes, so only the objects tell them apart."""
    dice = random.Random(f"{label} {number}")
    image = Image.new("RGB", (SIDE, SIDE), _pale(dice))
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, dice.randint(60, 200), SIDE, SIDE), _pale(dice))
    for _ in range(14):
        x, y, reach = dice.randrange(SIDE), dice.randrange(SIDE), dice.randint(6, 30)
        dice.choice([pen.ellipse, pen.rectangle])((x, y, x + reach, y + dice.randint(6, 30)), _pale(dice))
    objects, cell = [], SIDE // 3
    for name, place in zip([*CLASSES[label], dice.choice(CLASSES[label])], dice.sample(range(9), 3)):
        side = dice.randint(52, cell)
        left, top = (cell * index + dice.randint(0, cell - side) for index in divmod(place, 3))
        sprite = Image.new("RGBA", (200, 200))
        OBJECTS[name](ImageDraw.Draw(sprite), f"hsl({dice.randrange(360)},75%,48%)")
        sprite = sprite.rotate(dice.uniform(-15, 15), Image.Resampling.BICUBIC).resize((side, side))
        image.paste(sprite, (left, top), sprite)
        objects.append((name, (left, top, left + side, top + side)))
    return Scene(image, objects)


def write_scenes(root: Path, count: int, classes: int = len(CLASSES)) -> Path:
    """Class folders of `count` scenes each."""
    for label in list(CLASSES)[:classes]:
        for number in range(count):
            if not (path := root / label / f"{number:03}.png").exists():
                buffer = io.BytesIO()
                draw_scene(label, number).image.save(buffer, "PNG", compress_level=1)
                files.write(path, buffer.getbuffer(), durable=False)
    return root


def demo_folder() -> Path:
    try:
        return write_scenes(cache_folder(Cache()) / f"demo-scenes-{DEMO_IMAGES}", DEMO_IMAGES)
    except PatchNetError:  # a home folder that cannot be written
        return write_scenes(Path(tempfile.mkdtemp(prefix="demo-scenes-")), DEMO_IMAGES)


def _pale(dice: random.Random) -> str:
    return f"hsl({dice.randrange(360)},{dice.randint(10, 35)}%,{dice.randint(62, 88)}%)"


def _around(count: int, radius: float) -> list[tuple[float, float]]:
    angles = [2 * math.pi * step / count for step in range(count)]
    return [(100 + radius * math.sin(angle), 100 - radius * math.cos(angle)) for angle in angles]


def _ball(pen: Pen, _: str) -> None:
    pen.circle((100, 100), 92, "white", "black", 5)
    pen.polygon(_around(5, 34), "black")
    for inner, outer in zip(_around(5, 34), _around(5, 74)):
        pen.line((inner, outer), "black", 5)
        pen.regular_polygon((outer, 19), 5, fill="black")


def _clock(pen: Pen, colour: str) -> None:
    pen.circle((100, 100), 94, "ivory", colour, 13)
    for ends in zip(_around(12, 62), _around(12, 76)):
        pen.line(ends, "black", 5)
    pen.line(((66, 72), (100, 100), (146, 62)), "black", 8)


def _flower(pen: Pen, colour: str) -> None:
    for ends in zip(_around(14, 20), _around(14, 84)):
        pen.line(ends, colour, 20)
        pen.circle(ends[1], 11, colour)
    pen.circle((100, 100), 30, "gold", "darkgoldenrod", 4)


def _tree(pen: Pen, _: str) -> None:
    pen.rectangle((88, 150, 112, 198), "saddlebrown")
    for top, half in ((70, 80), (36, 62), (2, 44)):
        pen.polygon(
            ((100, top), (100 + half, top + half + 12), (100 - half, top + half + 12)), "forestgreen", "darkgreen", 3
        )


def _house(pen: Pen, colour: str) -> None:
    pen.rectangle((30, 90, 170, 190), colour, "black", 3)
    pen.polygon(((10, 92), (100, 14), (190, 92)), "firebrick", "black", 3)
    pen.rectangle((46, 126, 82, 190), "saddlebrown")
    for left, top in ((106, 112), (130, 112), (106, 136), (130, 136)):
        pen.rectangle((left, top, left + 24, top + 24), "lightcyan", "black", 3)


def _boat(pen: Pen, colour: str) -> None:
    pen.polygon(((14, 152), (186, 152), (156, 188), (44, 188)), colour, "black", 3)
    pen.line(((100, 6), (100, 152)), "black", 6)
    pen.polygon(((106, 12), (176, 140), (106, 140)), "white", "black", 3)
    pen.polygon(((94, 36), (94, 140), (32, 140)), "white", "black", 3)


OBJECTS: dict[str, Callable[[Pen, str], None]] = {
    "ball": _ball,
    "boat": _boat,
    "clock": _clock,
    "flower": _flower,
    "house": _house,
    "tree": _tree,
}
