"""Accuracies, their intervals and calibration."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

Z = 1.959964  # 95%
THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
WANTED_ACCURACY = 0.95
Figures = dict[str, Any]


class Scored(NamedTuple):
    scores: Tensor  # (n, C), whose softmax is the probabilities among the classes
    labels: Tensor  # (n)
    familiar: Tensor | None = None  # (n): the probability of being of any class; None for 1

    @property
    def correct(self) -> Tensor:
        return self.scores.argmax(1) == self.labels

    @property
    def sureness(self) -> Tensor:
        """The top class's probability, as `predict` gives it."""
        return self.scores.softmax(1).amax(1) * (1 if self.familiar is None else self.familiar)

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        whole = [
            part._replace(familiar=torch.ones(len(part.labels))) if part.familiar is None else part for part in parts
        ]
        return cls._make(map(torch.cat, zip(*whole)))

    def subset(self, rows: Tensor) -> "Scored":
        return Scored(self.scores[rows], self.labels[rows], None if self.familiar is None else self.familiar[rows])

    def figures(self) -> Figures:
        """What metrics.json holds for one model on one split."""
        scores, labels = self.scores, self.labels
        accuracy, counts = int(self.correct.sum()) / len(labels), labels.bincount()
        per_class = labels[self.correct].bincount(minlength=len(counts))[counts > 0] / counts[counts > 0]
        among_five = (scores.topk(min(5, scores.shape[1])).indices == labels[:, None]).any(1)
        return {
            "accuracy": accuracy,
            "mean_class_accuracy": float(per_class.mean()),
            "top5_accuracy": int(among_five.sum()) / len(labels),
            "interval": wilson_interval(accuracy, len(labels)),
            "calibration_error": float(binary_calibration_error(self.sureness.clamp(0, 1), self.correct.long())),
            "loss": float(torch.nn.functional.cross_entropy(scores, labels)),
            "images": len(labels),
        }

    def by_class(self, classes: Sequence[str]) -> dict[str, Figures]:
        """Of each class that has images: their number, the accuracy and its 95% interval."""
        images, right = (x.bincount(minlength=len(classes)).tolist() for x in (self.labels, self.labels[self.correct]))
        return {
            name: {"images": count, "accuracy": hits / count, "interval": wilson_interval(hits / count, count)}
            for name, count, hits in zip(classes, images, right)
            if count
        }

    def by_threshold(self) -> list[Figures]:
        """How many images get an answer at each threshold, and how many of those answers are right."""
        answers = [(threshold, self.correct[self.sureness >= threshold]) for threshold in THRESHOLDS]
        return [{"threshold": at, "answered": len(right), "right": int(right.sum())} for at, right in answers]

    def suggested_threshold(self) -> float:
        """The lowest from 0.5 on at which 95% of the answers are right, as long as half of the images get one."""
        usable = [
            row for row in self.by_threshold() if row["threshold"] >= 0.5 and 2 * row["answered"] >= len(self.labels)
        ]
        enough = [row for row in usable if row["right"] >= WANTED_ACCURACY * row["answered"]]
        return float((enough or usable[::-1] or [{"threshold": 0.5}])[0]["threshold"])


def wilson_interval(accuracy: float, images: int) -> list[float]:
    pull = Z**2 / images
    half = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4)
    return [max(0.0, (accuracy + pull / 2 - half) / (1 + pull)), min(1.0, (accuracy + pull / 2 + half) / (1 + pull))]


def paired_difference(correct: Tensor, reference: Tensor) -> Figures:
    """The gain in accuracy over `reference` on the same images, with Agresti and Min's interval."""
    wins, losses = int((correct & ~reference).sum()), int((reference & ~correct).sum())
    padded = len(correct) + 2
    centre = (wins - losses) / padded
    half = Z * math.sqrt((wins + losses + 1) / padded - centre**2) / math.sqrt(padded)
    interval = [max(-1.0, centre - half), min(1.0, centre + half)]
    return {"difference": (wins - losses) / len(correct), "difference_interval": interval}
