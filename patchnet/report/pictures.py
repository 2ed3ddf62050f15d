"""The photographs of a report: samples of the confusion matrix's cells, suspects, and each class's codewords."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image

from patchnet.data.plan import FitData
from patchnet.features.stream import FeatureStream
from patchnet.images import unit_range
from patchnet.images.decoding import photograph
from patchnet.inference.explanation import Codeword, explain_one
from patchnet.nn.model import SceneModel
from patchnet.report.pages import in_context
from patchnet.tasks.metrics import Scored

MISTAKES, SAMPLES = 24, 8  # photographs in the list of mistakes, and in one cell of the matrix
SAMPLED, EXPLAINED = 1200, 400  # images in all; this bounds the page's size and the time to make it
CODEWORDS, PATCHES, PATCH_SIDE = 4, 4, 64


class Shown(NamedTuple):
    image: Image.Image | None  # None where the page has no room for it
    caption: str
    path: str


class Gallery(NamedTuple):
    name: str
    contribution: float  # the mean over the explained images
    strip: Image.Image


class Photographs:
    """Of a fit's images; `scored` is always of its test images. Without a model there are no codewords."""

    def __init__(self, data: FitData, stream: FeatureStream | None = None, model: SceneModel | None = None) -> None:
        self.source, self.classes, self.rows = data.source, data.plan.classes, data.plan.scored
        self.stream, self.model = stream, model

    def of_row(self, row: int, side: int) -> Image.Image:
        """In its own shape, with this longer side."""
        if path := self.source.listing.paths[row]:
            return photograph(path, side, squash=False)
        images = unit_range(self.source.images(self.source.load([row]))[0]).cpu()
        return photograph(images.reshape(-1, *images.shape[-3:])[0].clamp(0, 1), side, squash=False)

    def mistakes(self, scored: Scored) -> list[Shown]:
        return [self._shown(scored, place, 160) for place in _surest_first(scored, ~scored.correct)[:MISTAKES]]

    def cells(self, scored: Scored) -> dict[tuple[int, int], list[Shown]]:
        """A sample of each cell of the confusion matrix. The commonest mistakes get their pictures first."""
        guesses, labels, members = scored.scores.argmax(1).tolist(), scored.labels.tolist(), defaultdict(list)
        for place in _surest_first(scored, torch.ones_like(scored.correct)):
            members[labels[place], guesses[place]].append(place)
        wanted = [
            (rank + (cell[0] == cell[1]) / 2 - len(places) / 4 * (cell[0] != cell[1]), place)
            for cell, places in members.items()
            for rank, place in enumerate(places[:SAMPLES])
        ]
        pictured = {place for _, place in sorted(wanted)[:SAMPLED]}
        return {
            cell: [self._shown(scored, place, 112 * (place in pictured)) for place in places[:SAMPLES]]
            for cell, places in members.items()
        }

    def galleries(self, scored: Scored) -> Iterator[tuple[str, list[Gallery]]]:
        """From the test images that each class scores highest."""
        model, stream = self.model, self.stream
        if model is None or stream is None or all(wanted.region == "whole" for _, wanted in model.encoder.inputs):
            return
        labels, chosen, side = scored.labels.unique()[:EXPLAINED].tolist(), [], model.encoder.grid.image_size
        for label in labels:
            places = (scored.labels == label).nonzero()[:, 0]
            best = places[scored.scores[places].log_softmax(1)[:, label].argsort(descending=True)]
            chosen.append(self.rows[best[: min(PATCHES, EXPLAINED // len(labels))]])
        found: dict[int, dict[str, list[tuple[Codeword, Image.Image]]]] = defaultdict(lambda: defaultdict(list))
        for rows, frozen in stream.batches(torch.cat(chosen), "report"):
            with stream.runtime.inference():
                features = model.encoder.compute(frozen)
            for index, row in enumerate(rows.tolist()):
                label, shown = self.source.listing.labels[row], self.of_row(row, 256)
                one = {name: bags[index : index + 1] for name, bags in features.items()}
                for codeword in explain_one(
                    model, one, torch.zeros(3, side, side), shown, self.classes[label]
                ).mattering():
                    found[label][codeword.name] += [(codeword, shown)] * (codeword.contribution > 0)
        for label, examples in zip(labels, chosen):
            means = {
                name: sum(c.contribution for c, _ in parts) / len(examples)
                for name, parts in found[label].items()
                if parts
            }
            strongest = sorted(means, key=lambda name: -means[name])[:CODEWORDS]
            yield (
                self.classes[label],
                [Gallery(name, means[name], _strip(found[label][name], side)) for name in strongest],
            )

    def _shown(self, scored: Scored, place: int, side: int) -> Shown:
        row, one = int(self.rows[place]), scored.subset(torch.tensor([place]))
        label, guess = self.classes[int(one.labels)], self.classes[int(one.scores.argmax())]
        caption = f"{label}{f', taken for {guess}' * (label != guess)} ({float(one.sureness):.0%})"
        return Shown(self.of_row(row, side) if side else None, caption, self.source.listing.paths[row])


def _surest_first(scored: Scored, mask: torch.Tensor) -> list[int]:
    order = scored.sureness.argsort(descending=True, stable=True)
    return order[mask[order]].tolist()


def _strip(parts: list[tuple[Codeword, Image.Image]], side: int) -> Image.Image:
    strip = Image.new("RGB", (len(parts) * (PATCH_SIDE + 2) - 2, PATCH_SIDE), "white")
    for place, (codeword, image) in enumerate(sorted(parts, key=lambda part: -part[0].contribution)):
        strip.paste(in_context(image, codeword.box, side, PATCH_SIDE), (place * (PATCH_SIDE + 2), 0))
    return strip
