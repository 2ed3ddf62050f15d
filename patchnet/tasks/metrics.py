"""Accuracies, their intervals and calibration."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

Z = 1.959964  # 95%
Figures = dict[str, Any]


class Scored(NamedTuple):
    scores: Tensor  # (n, C), whose softmax is the probabilities
    labels: Tensor  # (n)

    @property
    def correct(self) -> Tensor:
        return self.scores.argmax(1) == self.labels

    def by_class(self, classes: Sequence[str]) -> dict[str, Figures]:
        """Of each class that has images: their number, the accuracy and its 95% interval."""
        images, right = (x.bincount(minlength=len(classes)).tolist() for x in (self.labels, self.labels[self.correct]))
        return {
            name: {"images": count, "accuracy": hits / count, "interval": wilson_interval(hits / count, count)}
            for name, count, hits in zip(classes, images, right)
            if count
        }

    def figures(self) -> Figures:
        """What metrics.json holds for one model on one split."""
        scores, labels, classes = self.scores, self.labels, self.scores.shape[1]
        accuracy, counts = int(self.correct.sum()) / len(labels), labels.bincount()
        per_class = labels[self.correct].bincount(minlength=len(counts))[counts > 0] / counts[counts > 0]
        return {
            "accuracy": accuracy,
            "mean_class_accuracy": float(per_class.mean()),
            "top5_accuracy": float(multiclass_accuracy(scores, labels, classes, "micro", top_k=min(5, classes))),
            "interval": wilson_interval(accuracy, len(labels)),
            "calibration_error": float(multiclass_calibration_error(scores.softmax(1), labels, classes)),
            "loss": float(torch.nn.functional.cross_entropy(scores, labels)),
            "images": len(labels),
        }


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
    return {"difference": (wins - losses) / len(correct), "difference_interval": [centre - half, centre + half]}
