"""Seeded choices of images, which are the same for any number of processes."""

import torch
from torch import Tensor


def stratified(labels: Tensor, most: int, seed: int = 0) -> Tensor:
    """At most `most` sorted rows, with the classes in their own proportions, and each of them if there is room."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    place = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    return by_class[(place / counts[labels[by_class]]).argsort(stable=True)[:most]].sort().values
