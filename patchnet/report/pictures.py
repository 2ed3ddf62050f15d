"""The photographs of a report: its most confident mistakes, and each class's codewords with their patches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from patchnet.data.plan import FitData
from patchnet.features.stream import FeatureStream
from patchnet.grid import resize
from patchnet.images import unit_range
from patchnet.inference.explanation import Box, explain_one
from patchnet.nn.model import SceneModel
from patchnet.report.pages import in_context
from patchnet.tasks.metrics import Scored

MISTAKES = 24
EXPLAINED = 800  # images in all; this bounds the page's size and the time to make it
CODEWORDS, PATCHES, PATCH_SIDE = 4, 4, 64


class Mistake(NamedTuple):
    image: Image.Image
    caption: str


class Gallery(NamedTuple):
    name: str
    contribution: float  # the mean over the explained images
    strip: Image.Image


class Photographs:
    """Of the scored test images. Without a model and its features there are no codewords."""

    def __init__(self, data: FitData, stream: FeatureStream | None = None, model: SceneModel | None = None) -> None:
        self.source, self.rows, self.classes, self.stream, self.model = (
            data.source,
            data.plan.scored,
            data.plan.classes,
            stream,
            model,
        )

    def mistakes(self, scored: Scored | None) -> list[Mistake]:
        if scored is None:
            return []
        sureness, guesses = scored.scores.softmax(1).max(1)
        wrong, names = (~scored.correct).nonzero()[:, 0], self.classes
        return [
            Mistake(
                as_image(self._image(int(self.rows[place])), 160),
                f"{names[scored.labels[place]]}, taken for {names[guesses[place]]} ({sureness[place]:.0%})",
            )
            for place in wrong[sureness[wrong].argsort(descending=True)[:MISTAKES]].tolist()
        ]

    def galleries(self, scored: Scored | None) -> Iterator[tuple[str, list[Gallery]]]:
        """From the test images that each class scores highest."""
        model, stream = self.model, self.stream
        if (
            scored is None
            or model is None
            or stream is None
            or all(f.region == "whole" for _, f in model.encoder.inputs)
        ):
            return
        labels, chosen = scored.labels.unique()[:EXPLAINED].tolist(), []
        for label in labels:
            places = (scored.labels == label).nonzero()[:, 0]
            best = places[scored.scores[places].log_softmax(1)[:, label].argsort(descending=True)]
            chosen.append(self.rows[best[: min(PATCHES, EXPLAINED // len(labels))]])
        found: dict[int, dict[str, list[tuple[float, Image.Image, Box]]]] = defaultdict(lambda: defaultdict(list))
        for rows, frozen in stream.batches(torch.cat(chosen), "report"):
            with torch.no_grad():
                features = model.encoder.compute(frozen)
            for index, row in enumerate(rows.tolist()):
                label, image = self.source.listing.labels[row], self._image(row)
                one = {name: bags[index : index + 1] for name, bags in features.items()}
                shown = as_image(image, model.encoder.grid.image_size)
                for codeword in explain_one(model, one, image, self.classes[label]).nameable():
                    found[label][codeword.name].append((codeword.contribution, shown, codeword.box))
        for label, rows_of_class in zip(labels, chosen):
            totals = {name: sum(part[0] for part in parts) / len(rows_of_class) for name, parts in found[label].items()}
            strongest = sorted((name for name in totals if totals[name] > 0), key=lambda name: -totals[name])
            yield self.classes[label], [Gallery(n, totals[n], _strip(found[label][n])) for n in strongest[:CODEWORDS]]

    def _image(self, row: int) -> Tensor:
        return self.source.images(self.source.load([row]))[0][0].cpu()


def as_image(pixels: Tensor, side: int) -> Image.Image:
    """Bytes or floats (3, H, W); of a stack of patches, the first."""
    squashed = resize(unit_range(pixels.reshape(-1, *pixels.shape[-3:])[:1]).float(), side)[0]
    return Image.fromarray((255 * squashed).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def _strip(parts: list[tuple[float, Image.Image, Box]]) -> Image.Image:
    shown = sorted((part for part in parts if part[0] > 0), key=lambda part: -part[0])[:PATCHES]
    strip = Image.new("RGB", (len(shown) * (PATCH_SIDE + 2) - 2, PATCH_SIDE), "white")
    for place, (_, image, box) in enumerate(shown):
        strip.paste(in_context(image, box, PATCH_SIDE), (place * (PATCH_SIDE + 2), 0))
    return strip
