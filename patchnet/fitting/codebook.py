"""The semantic codebook, and which semantic classes become its codewords."""

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.fitting.gaussian import Gaussians, maximise
from patchnet.fitting.points import spread
from patchnet.ops import Moments, moments

VARIANCE_FLOOR = 1e-2  # higher than a mixture's, as nothing makes a semantic class cover many patches


def semantic_codebook(descriptors: Tensor, probabilities: Tensor) -> Gaussians:
    """π_k = Σp / N, μ_k = Σp·f / Σp and the weighted deviation σ_k, from (N, D) and (N, K)."""
    data = spread(descriptors)
    sums = moments(descriptors.detach()[None], probabilities.detach()[None], data.mean)
    if not sums.mass.isfinite().all() or probabilities.min() < 0:
        raise PatchNetError("probabilities must be finite and not negative; apply a softmax to the logits.")
    assert sums.second is not None
    return maximise(Moments(sums.mass[0], sums.first[0], sums.second[0]), data, data.mean, VARIANCE_FLOOR)


def select_codewords(responses: Tensor, codewords: int) -> Tensor:
    """The journal version's selection: K sorted indices, from each scene class's summed probabilities (C, S).

    Of the 2K objects with the largest overall response, keep those among some class's top T, raising T until K are
    kept. Where the last T brings too many, the larger overall response wins.
    """
    frequent = responses.sum(0).argsort(descending=True, stable=True)[: 2 * codewords]
    places = responses.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    entry = places[responses.sum(1) > 0].amin(0)  # the T at which each object first enters the union
    return frequent[entry[frequent].argsort(stable=True)[:codewords]].sort().values


def random_codewords(classes: int, codewords: int, seed: int) -> Tensor:
    """The control for `select_codewords`."""
    return torch.randperm(classes, generator=torch.Generator().manual_seed(seed))[:codewords].sort().values
