"""Which epoch of end-to-end training to keep, and a validation figure that this choice does not flatter."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from patchnet.fitting.sampling import class_weights
from patchnet.tasks.metrics import Scored

PARTS = 5


def best_epoch(epochs: list[Scored], balanced: bool, mask: Tensor | None = None) -> int:
    """Of the validations that are as accurate as the first, within one standard error, the one of the lowest loss."""
    labels = epochs[0].labels
    mask = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask
    weights = class_weights(labels[mask], balanced)
    changes = torch.stack([(one.correct.float() - epochs[0].correct.float())[mask] * weights for one in epochs])
    losses = torch.stack([cross_entropy(one.scores[mask], labels[mask], reduction="none") @ weights for one in epochs])
    losses[changes.sum(1) < -changes.norm(dim=1)] = torch.inf
    return int((losses <= losses.min() * (1 + 1e-4)).int().argmax())  # the earliest of equals


def cross_validated(epochs: list[Scored], balanced: bool) -> Scored:
    """Each part of the validation images under the epoch that the other parts would keep."""
    scores, labels = epochs[0].scores.clone(), epochs[0].labels
    parts = labels.argsort(stable=True).argsort() % PARTS
    for part in parts.unique() if len(labels) > 1 else ():
        scores[parts == part] = epochs[best_epoch(epochs, balanced, parts != part)].scores[parts == part]
    return epochs[0]._replace(scores=scores)
