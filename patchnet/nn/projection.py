"""PCA as a trainable layer."""

from typing import Self

import torch
from torch import Tensor, nn

from patchnet.fitting.pca import fit_pca
from patchnet.fitting.points import Points
from patchnet.nn.aggregation import as_bags
from patchnet.ops import exact, product, working


class Projection(nn.Module):
    """Descriptors (..., D) to (..., width). `whiten` is the power of whitening: 0 for none, 1 for unit variances.

    The output's mean variance is 1, so that learning rates mean the same for any backbone. A feature map
    (B, D, H, W) gives one of `width` channels.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: int, width: int, whiten: float = 0.0) -> None:
        super().__init__()
        self.whiten = whiten
        self.directions = nn.Parameter(torch.eye(inputs, width))
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, descriptors: Tensor) -> Tensor:
        axis = 1 if descriptors.ndim == 4 and descriptors.shape[1] == len(self.mean) else -1
        with exact(descriptors.device):
            centred = descriptors.movedim(axis, -1).to(working(descriptors)) - self.mean
            return (product(centred, self.directions.to(centred.dtype)) * self.scale).movedim(-1, axis)

    @torch.no_grad()
    def fit(self, descriptors: Points) -> Self:
        descriptors = as_bags(len(self.mean), descriptors)[0] if isinstance(descriptors, Tensor) else descriptors
        mean, directions, variances = fit_pca(descriptors, len(self.scale))
        # Directions that the data does not span hold only rounding error, which must not be scaled up.
        spanned = variances > 1e-7 * variances[0]
        scale = torch.where(spanned, (variances + 1e-4 * variances.mean()) ** (-self.whiten / 2), 0)
        self.mean.copy_(mean)
        self.directions.copy_(directions)
        self.scale.copy_(scale / (variances * scale.square()).mean().sqrt().clamp_min(1e-20))
        return self
