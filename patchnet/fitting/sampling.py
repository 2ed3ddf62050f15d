"""Seeded choices of images, which are the same for any number of processes."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

FOLDS = 10


def evenly(labels: Tensor, most: int, seed: int = 0) -> Tensor:
    """At most `most` sorted rows, with as many of each class as can be."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class, counts = shuffled[labels[shuffled].argsort(stable=True)], labels.bincount()
    place = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    return by_class[place.argsort(stable=True)[:most]].sort().values


def assign_folds(labels: Tensor, groups: Tensor, count: int = FOLDS) -> Tensor:
    """Each row's fold. A group lies in one fold, and each fold takes as much from every class as can be.

    Leaving out one image alone would leave its class the smallest, and so the least likely: with two images a class,
    every one would be called wrong.
    """
    members = defaultdict(list)
    for row in torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist():
        members[int(groups[row])].append(row)
    classes, folds = labels.numpy(), np.zeros(len(labels), dtype=np.int64)
    held = np.zeros((classes.max() + 1, count))
    for rows in sorted(members.values(), key=len, reverse=True):
        folds[rows] = fold = held[classes[rows]].sum(0).argmin()
        np.add.at(held[:, fold], classes[rows], 1)
    return torch.from_numpy(folds)


def class_weights(labels: Tensor, balanced: bool) -> Tensor:
    """A weight for each row, of mean 1, under which the classes count the same or else as they are."""
    weights = 1 / labels.bincount()[labels] if balanced else torch.ones(len(labels))
    return weights / weights.mean()
