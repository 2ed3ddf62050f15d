import pytest
import torch
from torch.nn.functional import normalize

from patchnet.fitting.familiarity import fit_familiarity
from patchnet.fitting.head import Examples

WIDTH, KNOWN = 64, 5


def embeddings(concepts, labels):
    """As a network's: a direction that all photographs share, to a varying degree, and a weaker one for the class."""
    common = torch.eye(WIDTH)[0] * (2 + 4 * torch.rand(len(labels), 1))
    return normalize(common + concepts[labels] + 0.15 * torch.randn(len(labels), WIDTH))


@pytest.mark.parametrize("names", ["none", "right", "swapped"])
def test_other_classes_are_unfamiliar_however_ordinary_they_look(names):
    concepts, labels = normalize(torch.randn(40, WIDTH)), torch.arange(300) % KNOWN
    texts = {"none": None, "right": concepts[:KNOWN], "swapped": concepts[:KNOWN].roll(1, 0)}[names]
    every = torch.ones(len(labels), dtype=torch.bool)
    found = fit_familiarity(
        embeddings(concepts, labels), Examples(labels, torch.arange(300), every, every, KNOWN), texts
    )
    known, others = (
        (normalize(embeddings(concepts, new) - found.centre) @ found.directions + found.offsets).amax(1) > 0
        for new in (labels, torch.randint(KNOWN, 40, (300,)))
    )
    assert known.float().mean() > 0.96 and found.held_out.mean() > 0.96 and others.float().mean() < 0.25
