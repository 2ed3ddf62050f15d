"""The Fisher vector of a Dirichlet mixture."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from patchnet import functional
from patchnet.fitting.dirichlet import LEAST_ALPHA, fit_dirichlet_mixture
from patchnet.fitting.points import Points
from patchnet.nn.aggregation import Aggregation
from patchnet.ops import Backend
from patchnet.settings import Branch

FLOOR = LEAST_ALPHA / 2


class DirichletFisherVector(Aggregation):
    """Equations 8 and 9 of the semantic FV paper. Its descriptors are log probabilities, `logits.log_softmax(-1)`."""

    def __init__(
        self,
        width: int,
        codewords: int = 50,
        *,
        root: bool = True,
        per_codeword: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(width, codewords, 1, root, per_codeword, backend)
        self.prior_logits = nn.Parameter(torch.zeros(codewords))
        self.log_alphas = nn.Parameter(torch.randn(codewords, width) / width**0.5)

    @classmethod
    def adjusted(cls, settings: Branch) -> Branch:
        return replace(settings, descriptor="log-probabilities", width=None)

    @property
    def priors(self) -> Tensor:
        return self.prior_logits.softmax(0)

    @property
    def alphas(self) -> Tensor:
        return FLOOR + self.log_alphas.exp()

    def encode(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.dirichlet_fisher_vector(descriptors, self.priors, self.alphas, mask, backend=self.backend)

    @torch.no_grad()
    def fit(self, descriptors: Points, mask: Tensor | None = None, *, seed: int = 0) -> Self:
        """Fit the mixture by EM to log probabilities (..., D), or to batches of them."""
        points = self._points(descriptors, mask)
        fitted, _ = fit_dirichlet_mixture(points, self.codewords, seed=seed, backend=self.backend)
        self.prior_logits.copy_(fitted.priors.log())
        self.log_alphas.copy_((fitted.alphas - FLOOR).log())
        return self
