"""How likely a picture is to be of any known class, learned without an example of one that is not.

A code's similarity to a class is its mean cosine to the class's images. A picture is familiar if its highest similarity
is within the range that held-out images of the known classes have.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from patchnet import ranks
from patchnet.fitting.head import Examples
from patchnet.fitting.sampling import FOLDS, assign_folds, evenly
from patchnet.ops import product

MOST_ROWS = 20_000
LOST = 0.025  # the share of real images that lie below the threshold
SOFTNESS = 0.15  # of the threshold, in deviations of the similarity
PULL = 3  # images' worth of belief that a class is as varied as the others


class Familiarity(NamedTuple):
    """The logit of being familiar is the highest of code·directions + offsets."""

    directions: Tensor  # (W, C)
    offsets: Tensor  # (C)
    held_out: Tensor  # (n): each row's probability, from the other folds' images


def fit_familiarity(codes: Tensor, examples: Examples) -> Familiarity | None:
    """`codes` has this rank's share of the rows. None if too few images can be held out."""
    rows, own = evenly(2 * examples.labels + examples.tuned, MOST_ROWS), ranks.share(torch.arange(len(examples.labels)))
    chosen = torch.isin(own, rows)
    sample = ranks.in_order(own[chosen], codes[chosen.to(codes.device)]).cpu()
    labels, groups, fitted, tuned, classes, *_ = examples.subset(rows)
    folds = torch.full_like(labels, FOLDS)
    folds[fitted] = assign_folds(labels[fitted], groups[fitted])
    members, similarity = torch.eye(classes)[labels] * fitted[:, None], torch.zeros(len(rows), classes)
    sums, counts = product(sample.T, members), members.sum(0)
    for held in (folds == fold for fold in folds.unique()):
        rest = counts - members[held].sum(0)
        means = (sums - product(sample[held].T, members[held])) / rest.clamp_min(1)
        similarity[held] = torch.where(rest > 0, product(sample[held], means), -torch.inf)
    to_own = similarity.gather(1, labels[:, None])[:, 0]
    if (judged := tuned & to_own.isfinite()).sum() < 4:
        return None
    # A varied class is less like its own images than a uniform one is, and must not lose more of them for that.
    excess, judged_labels = to_own[judged] - to_own[judged].mean(), labels[judged]
    totals, sizes = torch.zeros(classes).index_add_(0, judged_labels, excess), judged_labels.bincount(minlength=classes)
    others = totals - excess[:, None] * torch.eye(classes)[judged_labels]
    highest = (similarity[judged] - others / (sizes + PULL)).amax(1)
    spread = highest.std().clamp_min(1e-4)
    # Few images do not show the lowest that real ones reach, so the threshold then lies further below them.
    threshold = highest.quantile(LOST) - spread * 3 / len(highest) ** 0.75
    scale, offsets = 1 / (SOFTNESS * spread), torch.where(counts > 0, -totals / (sizes + PULL) - threshold, -2.0)
    directions = scale * sums / counts.clamp_min(1)
    held_out = ranks.in_order(own, (codes @ directions.to(codes.device)).cpu()) + scale * offsets
    held_out[rows] = scale * (similarity + offsets)
    return Familiarity(directions, scale * offsets, held_out.amax(1).sigmoid())
