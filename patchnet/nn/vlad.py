"""The vector of locally aggregated descriptors, hard or with NetVLAD's learned assignment."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from patchnet import functional
from patchnet.fitting.kmeans import fit_kmeans
from patchnet.fitting.points import Points, draw, spread
from patchnet.nn.aggregation import Aggregation
from patchnet.ops import Backend

ODDS = 100  # of the nearest centre against the second nearest, after a soft layer's fit


class VLAD(Aggregation):
    """Residuals to the nearest centre or, if `soft`, under a softmax with anchors and biases of its own."""

    def __init__(
        self,
        width: int,
        codewords: int = 256,
        *,
        soft: bool = False,
        root: bool = True,
        per_codeword: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(width, codewords, 1, root, per_codeword, backend)
        self.soft = soft
        self.centres = nn.Parameter(torch.randn(codewords, width) / width**0.5)
        if soft:
            self.anchors = nn.Parameter(self.centres.detach().clone())
            self.bias = nn.Parameter(torch.zeros(codewords))
            self.log_sharpness = nn.Parameter(torch.zeros(()))

    def encode(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        if not self.soft:
            return functional.vlad(descriptors, self.centres, mask, backend=self.backend)
        sharpness = self.log_sharpness.exp()
        return functional.soft_vlad(
            descriptors, self.centres, self.anchors, sharpness, self.bias, mask, backend=self.backend
        )

    @torch.no_grad()
    def fit(self, descriptors: Points, mask: Tensor | None = None, *, seed: int = 0) -> Self:
        """Fit the centres by k-means to descriptors (..., D), or to batches of them."""
        points = self._points(descriptors, mask)
        centres = fit_kmeans(points, self.codewords, seed=seed)
        self.centres.copy_(centres)
        if self.soft:
            size, mean, _ = spread(points)
            sample = draw(points, size, 4096, torch.Generator().manual_seed(seed))
            distances = torch.cdist(sample - mean, centres - mean).square().sort(1).values[:, :2]
            gap = float((distances[:, -1] - distances[:, 0]).mean())
            self.anchors.copy_(centres)
            self.bias.zero_()
            self.log_sharpness.fill_(math.log(math.log(ODDS) / gap) if gap > 1e-12 else 0.0)
        return self
