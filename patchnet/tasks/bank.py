"""A loss that a wide code cannot drive to zero: each image is scored by the head that was fitted without it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from patchnet.fitting.ridge import gram_matrix, solve_dual
from patchnet.nn.head import LinearHead
from patchnet.ops import exact, product, widest
from patchnet.tasks.codes import Codes
from patchnet.tasks.sampling import stratified

ROWS = 2500


class Bank:
    """The training images' codes at the start of an epoch, with their ridge solution. Any batch size will do."""

    @torch.no_grad()
    def __init__(self, head: LinearHead, codes: Codes) -> None:
        rows = stratified(codes.split.labels, ROWS)
        self.head, self.labels = head, codes.split.labels[rows].to(codes.device)
        self.codes = head.weighted({name: codes.gather(name, rows) for name in head.widths})
        self.mean = self.codes.mean(0)
        gram = gram_matrix(self.codes.sub_(self.mean)).to(widest(codes.device))
        dual = solve_dual(gram, torch.nn.functional.one_hot(self.labels, len(head.bias)).to(gram))
        self.inverse, self.coefficients, self.intercept, self.shares = (part.float() for part in dual)
        self.lengths = gram.diagonal().float()

    def scores(self, codes: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """Calibrated scores (B, C) of fresh codes, differentiable with respect to them."""
        with exact(labels.device):
            similarity = product(self.head.weighted(codes) - self.mean, self.codes.T)  # (B, n)
            # An image's own row is the nearest of its class, which holds for augmented images and needs no index.
            closeness = (similarity.detach() - self.lengths / 2).masked_fill(labels[:, None] != self.labels, -torch.inf)
            own = closeness.argmax(1)
            # Leaving a row out is the same as moving its target by its leave-one-out residual.
            residual = self.coefficients[own] / self.inverse.diagonal()[own, None]
            influence = (similarity * self.inverse[own]).sum(1) + self.shares[own]
            scores = product(similarity, self.coefficients) + self.intercept - influence[:, None] * residual
            return self.head.calibrated(scores)
