"""The Fisher vector of a diagonal Gaussian mixture."""

from dataclasses import replace
from typing import Self

from torch import Tensor

from patchnet import functional
from patchnet.fitting.gaussian import fit_gaussian_mixture, regularised
from patchnet.fitting.points import Points
from patchnet.nn.aggregation import Aggregation, GaussianCodebook
from patchnet.ops import Backend, Order
from patchnet.settings import Branch


class FisherVector(Aggregation):
    """Gradients with respect to the means (`order=1`) or the means and deviations; see `functional.fisher_vector`."""

    def __init__(
        self,
        width: int,
        codewords: int = 256,
        *,
        order: Order = 2,
        root: bool = True,
        per_codeword: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(width, codewords, order, root, per_codeword, backend)
        self.codebook = GaussianCodebook(width, codewords)

    def encode(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        book = self.codebook
        return functional.fisher_vector(
            descriptors, book.priors, book.means, book.stds, mask, order=self.order, backend=self.backend
        )

    def fit(self, descriptors: Points, mask: Tensor | None = None, *, seed: int = 0) -> Self:
        """Fit the mixture by EM to descriptors (..., D), or to batches of them."""
        points = self._points(descriptors, mask)
        self.codebook.assign(fit_gaussian_mixture(points, self.codewords, seed=seed, backend=self.backend)[0])
        return self

    @classmethod
    def borne_by(cls, settings: Branch, images: int) -> Branch:
        codewords, width = min(settings.codewords, max(16, images // 2)), settings.width
        return replace(settings, codewords=codewords, width=width and min(width, max(64, images)))

    def fit_in_branch(self, settings: Branch, inputs: list[Tensor], labels: Tensor, seed: int) -> None:
        fitted = fit_gaussian_mixture(inputs[0], self.codewords, seed=seed, backend=self.backend)[0]
        self.codebook.assign(regularised(fitted, inputs[0], self.backend) if settings.adapt else fitted)
