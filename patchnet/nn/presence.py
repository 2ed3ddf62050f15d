"""The presence code: VSAD's assignments, with one mean for all codewords."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from patchnet import functional
from patchnet.errors import PatchNetError
from patchnet.fitting.points import spread
from patchnet.nn.aggregation import Aggregation, as_bags
from patchnet.ops import Backend, working


class PresenceCode(Aggregation):
    """Descriptors (B, N, D), aggregated under class or word logits (B, N, S); see `functional.presence`.

    VSAD subtracts each codeword's own mean, so an ordinary bed adds nothing to its code. Here it does. The K codewords
    are the classes in `selected`, and a patch is assigned by a softmax over their logits times `sharpness`, after
    `fit` has centred those on their means.
    """

    takes_logits = True

    def __init__(
        self,
        width: int,
        codewords: int = 64,
        *,
        sharpness: float = 0.4,
        per_codeword: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(width, codewords, 1, False, per_codeword, backend)
        self.mean, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(codewords))
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(sharpness)))
        self.register_buffer("selected", torch.arange(codewords))

    def assignments(self, logits: Tensor) -> Tensor:
        """(B, N, K)"""
        return (
            (logits.index_select(-1, self.selected).to(working(logits)) + self.bias) * self.log_sharpness.exp()
        ).softmax(-1)

    def encode(self, descriptors: Tensor, logits: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        self.check_assignments(descriptors, logits)
        logits = logits if mask is None else torch.where(mask.bool()[..., None], logits, 0)
        return functional.presence(descriptors, self.assignments(logits), self.mean, mask, backend=self.backend)

    def forward(self, descriptors: Tensor, logits: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._code(descriptors, logits, mask)

    @torch.no_grad()
    def fit(self, descriptors: Tensor, logits: Tensor, mask: Tensor | None = None, *, seed: int = 0) -> Self:  # type: ignore[override]
        """Take the mean descriptor and logits, and select the K classes that get the most patches."""
        descriptors, logits, mask = as_bags(self.width, descriptors, logits, mask)
        self.check_assignments(descriptors, logits)
        self.mean.copy_(spread(self._points(descriptors, mask)).mean)
        logits = (logits.flatten(0, -2) if mask is None else logits[mask.bool()]).to(working(logits))
        if not logits.isfinite().all():
            raise PatchNetError("The logits hold NaN or infinity; mask those patches, or check the network's weights.")
        means = logits.mean(0)
        shares = ((logits - means) * self.log_sharpness.exp()).softmax(1).sum(0)
        self.selected.copy_(shares.argsort(descending=True, stable=True)[: self.codewords].sort().values)
        self.bias.copy_(-means[self.selected])
        return self
