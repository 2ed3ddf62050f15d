"""predictions.csv and suspects.csv: what became of each image, and which labels deserve a second look."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from patchnet import files
from patchnet.data.plan import FitData
from patchnet.images.twins import conflicts
from patchnet.inference.writers import SheetWriter
from patchnet.tasks.metrics import Scored

LIKELY = 0.5  # the other class's probability from which a label counts as likely wrong


class Suspect(NamedTuple):
    row: int
    path: str
    label: str
    suggested: str
    probability: float  # of the suggested class
    label_probability: float
    split: str
    twin: str  # the path of the same photograph under another label


class Results:
    """Scores of these `rows`, each by a model that did not train on it."""

    def __init__(self, data: FitData, parts: Iterable[tuple[Tensor, Scored | None]]) -> None:
        rows, found = zip(*((rows, scored) for rows, scored in parts if scored is not None))
        self.data, self.rows, self.scored = data, torch.cat(rows), Scored.joined(found)

    def suspects(self) -> list[Suspect]:
        """Images that fit another class better than their own, the clearest first, and twins with different labels."""
        (source, plan), (scores, labels, _) = self.data, self.scored
        twins = conflicts(source.listing.signatures, source.listing.labels, plan.groups.tolist())
        probabilities, own = scores.softmax(1), scores.gather(1, labels[:, None])[:, 0]
        rival_scores, rivals = scores.scatter(1, labels[:, None], -torch.inf).max(1)
        found = []
        for place in (own - rival_scores).argsort(stable=True).tolist():
            row, label, rival = int(self.rows[place]), int(labels[place]), int(rivals[place])
            if own[place] < rival_scores[place] or row in twins:
                better = label if own[place] >= rival_scores[place] else rival
                names, shares = (
                    (plan.classes[label], plan.classes[better]),
                    probabilities[place, [better, label]].tolist(),
                )
                twin = self.path(twins[row]) if row in twins else ""
                found.append(Suspect(row, self.path(row), *names, shares[0], shares[1], source.splits[row], twin))
        return found

    def path(self, row: int) -> str:
        """Where there is no file, the image's place in its dataset."""
        source = self.data.source
        part = source.parts[source.splits[row]]
        return source.listing.paths[row] or f"{source.splits[row]}[{part.items[row - part.start]}]"

    def write(self, folder: Path, suspects: Sequence[Suspect]) -> None:
        """An image that a network has trained on has no prediction, as none would be honest."""
        source, plan = self.data
        answers = dict(
            zip(self.rows.tolist(), zip(self.scored.scores.argmax(1).tolist(), self.scored.sureness.tolist()))
        )
        lines = [
            (
                self.path(row),
                source.splits[row],
                plan.classes[label],
                "" if guess < 0 else plan.classes[guess],
                sureness,
            )
            for row, label in enumerate(source.listing.labels)
            if label >= 0
            for guess, sureness in [answers.get(row, (-1, ""))]
        ]
        _write(folder / files.PREDICTIONS, ("path", "split", "label", "predicted", "probability"), lines)
        _write(folder / files.SUSPECTS, Suspect._fields[1:], [suspect[1:] for suspect in suspects])


def count_likely(suspects: Sequence[Suspect]) -> int:
    return sum(bool(one.twin) or (one.probability >= LIKELY and one.label_probability < 0.1) for one in suspects)


def _write(path: Path, header: Sequence[str], lines: Iterable[Sequence[str | float]]) -> None:
    writer = SheetWriter(text := io.StringIO(), header)
    for line in lines:
        writer.write(line)
    files.write(path, text.getvalue())
