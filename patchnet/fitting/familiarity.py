"""How likely a picture is to be of any known class, learned without an example of one that is not.

A code's similarity to a class is its mean cosine to the class's images. A picture is familiar if its highest similarity
is within the range that held-out images of the known classes have. Most of the mean code is taken away first, or the
cosine would only measure how ordinary a photograph is.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchnet import ranks
from patchnet.fitting.head import Examples
from patchnet.fitting.sampling import FOLDS, assign_folds, evenly
from patchnet.ops import product

MOST_ROWS = 20_000
LOST = 0.01  # the share of real images that lie below the threshold
CENTRING = 0.85  # the rest keeps what all the classes have in common
NAMES = 0.6  # the spread of a trusted name's term, over that of the images' term
SOFTNESS = 0.15  # of the threshold, in deviations of the similarity
PULL = 3  # images' worth of belief that a class is as varied as the others


class Familiarity(NamedTuple):
    """The logit of being familiar is the highest of normalize(code − centre)·directions + offsets."""

    centre: Tensor  # (W)
    directions: Tensor  # (W, C)
    offsets: Tensor  # (C)
    held_out: Tensor  # (n): each row's probability, from the other folds' images


def fit_familiarity(codes: Tensor, examples: Examples, texts: Tensor | None = None) -> Familiarity | None:
    """`codes` has this rank's share of the rows, and `texts` (C, W) the class names in their space.

    None if too few images can be held out.
    """
    rows, own = evenly(2 * examples.labels + examples.tuned, MOST_ROWS), ranks.share(torch.arange(len(examples.labels)))
    chosen = torch.isin(own, rows)
    sample = ranks.in_order(own[chosen], codes[chosen.to(codes.device)]).cpu()
    labels, groups, fitted, tuned, classes, *_ = examples.subset(rows)
    folds = torch.full_like(labels, FOLDS)
    folds[fitted] = assign_folds(labels[fitted], groups[fitted])
    if texts is not None:  # names count as far as they alone beat chance
        right = float(((sample @ texts.T).argmax(1) == labels)[fitted].float().mean())
        texts = normalize(texts) * (max(0, classes * right - 1) / (classes - 1)) ** 2
    centre = CENTRING * sample[fitted].mean(0)
    sample = normalize(sample.sub_(centre), out=sample)
    members, similarity = torch.eye(classes)[labels] * fitted[:, None], torch.zeros(len(rows), classes)
    sums, counts = product(sample.T, members), members.sum(0)
    for held in (folds == fold for fold in folds.unique()):
        rest = counts - members[held].sum(0)
        without = (sums - product(sample[held].T, members[held])) / rest.clamp_min(1)
        similarity[held] = torch.where(rest > 0, product(sample[held], without), -torch.inf)
    to_own = similarity.gather(1, labels[:, None])[:, 0]
    if (judged := tuned & to_own.isfinite()).sum() < 4:
        return None
    means = sums / counts.clamp_min(1)
    if texts is not None:
        spread = (sample * normalize(texts)[labels]).sum(1)[judged].std().clamp_min(1e-4)
        named = texts.T * (NAMES * to_own[judged].std() / spread)
        means, similarity = means + named, similarity + sample @ named
        to_own = similarity.gather(1, labels[:, None])[:, 0]
    # A varied class is less like its own images than a uniform one is, and must not lose more of them for that.
    excess, judged_labels = to_own[judged] - to_own[judged].mean(), labels[judged]
    totals, sizes = torch.zeros(classes).index_add_(0, judged_labels, excess), judged_labels.bincount(minlength=classes)
    others = totals - excess[:, None] * torch.eye(classes)[judged_labels]
    highest = (similarity[judged] - others / (sizes + PULL)).amax(1)
    spread = highest.std().clamp_min(1e-4)
    # Few images do not show the lowest that real ones reach, so the threshold then lies further below them.
    threshold = highest.quantile(LOST) - spread * 3 / len(highest) ** 0.75
    scale, offsets = 1 / (SOFTNESS * spread), torch.where(counts > 0, -totals / (sizes + PULL) - threshold, -2.0)
    parts = [normalize(part - centre.to(part)) @ means.to(part) for part in codes.split(4096)]
    held_out = scale * (ranks.in_order(own, torch.cat(parts).cpu()) + offsets)
    held_out[rows] = scale * (similarity + offsets)
    return Familiarity(centre, scale * means, scale * offsets, held_out.amax(1).sigmoid())
