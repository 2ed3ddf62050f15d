"""The photographs of a report: its most confident mistakes, and each class's codewords with their patches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from patchnet.grid import resize
from patchnet.images import unit_range
from patchnet.inference.explanation import Box, Codeword, explain_one
from patchnet.nn.model import SceneModel
from patchnet.progress import progress
from patchnet.report.pages import in_context
from patchnet.tasks import loaders
from patchnet.tasks.cache import digest
from patchnet.tasks.features import Features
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
    """The test images by row. A stream has no rows, and a PatchClassifier no codewords; they give nothing."""

    def __init__(
        self,
        loader: loaders.Loader | None,
        classes: list[str],
        model: SceneModel | None = None,
        features: Features | None = None,
    ) -> None:
        self.loader, self.classes, self.model, self.features = loader, classes, model, features
        self.items = None if loader is None else loaders.indices(loader)

    def mistakes(self, scored: Scored | None) -> list[Mistake]:
        if scored is None or not self.items:
            return []
        sureness, guesses = scored.scores.softmax(1).max(1)
        wrong = (~scored.correct).nonzero()[:, 0]
        return [
            Mistake(
                as_image(self._image(row), 160),
                f"{self.classes[scored.labels[row]]}, taken for {self.classes[guesses[row]]} ({sureness[row]:.0%})",
            )
            for row in wrong[sureness[wrong].argsort(descending=True)[:MISTAKES]].tolist()
        ]

    def galleries(self, scored: Scored | None) -> Iterator[tuple[str, list[Gallery]]]:
        """From the test images that each class scores highest."""
        model = self.model
        if scored is None or not self.items or model is None:
            return
        if all(branch.settings.region == "whole" for branch in model.encoder.branches.values()):
            return
        labels = scored.labels.unique()[:EXPLAINED].tolist()
        for label in progress(labels, "report", unit="class"):
            rows = (scored.labels == label).nonzero()[:, 0]
            best = rows[scored.scores[rows].log_softmax(1)[:, label].argsort(descending=True)]
            chosen = best[: min(PATCHES, EXPLAINED // len(labels))].tolist()
            found: dict[str, list[tuple[float, Image.Image, Box]]] = defaultdict(list)
            for row in chosen:
                image, codewords = self._explained(model, row, self.classes[label])
                for codeword in codewords:
                    found[codeword.name].append((codeword.contribution, image, codeword.box))
            totals = {name: sum(part for part, _, _ in parts) / len(chosen) for name, parts in found.items()}
            strongest = sorted((name for name in totals if totals[name] > 0), key=lambda name: -totals[name])
            yield self.classes[label], [Gallery(n, totals[n], _strip(found[n])) for n in strongest[:CODEWORDS]]

    def _image(self, row: int) -> Tensor:
        assert self.loader is not None and self.items is not None
        return loaders.unpack(self.loader.collate_fn([self.loader.dataset[self.items[row]]]))[0][0]

    def _explained(self, model: SceneModel, row: int, label: str) -> tuple[Image.Image, list[Codeword]]:
        assert self.features is not None
        image = self._image(row)
        frozen = self.features.cache.read([digest(image)])
        batch = image[None].to(model.device) if frozen is None else {e: x.to(model.device) for e, x in frozen.items()}
        with torch.no_grad():
            explanation = explain_one(model, model.encoder.read(batch), image, label)
        return as_image(image, model.encoder.grid.image_size), explanation.nameable()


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
