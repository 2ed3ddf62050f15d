"""The linear head over the joined codes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from patchnet.fitting.calibration import link
from patchnet.ops import exact, product

SURE = 30.0  # a logit whose probability rounds to 1


class LinearHead(nn.Module):
    """Codes by branch to calibrated class scores (B, C): link(codes·weight + bias) / temperature.

    The branch weights are part of `weight` already. `gains` keeps their squares, over the ridge strength, for
    embeddings. The first branch's code also says how `familiar` a picture is.
    """

    temperature: Tensor
    knee: Tensor
    gains: Tensor
    centre: Tensor
    class_means: Tensor
    class_offsets: Tensor

    def __init__(self, widths: Mapping[str, int], classes: int) -> None:
        super().__init__()
        self.widths = dict(widths)
        self.weight = nn.Parameter(torch.zeros(sum(widths.values()), classes))
        self.bias = nn.Parameter(torch.zeros(classes))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("knee", torch.ones(()))
        self.register_buffer("gains", torch.ones(len(widths)))
        self.register_buffer("centre", torch.zeros(self.widths[self.first]))
        self.register_buffer("class_means", torch.zeros(self.widths[self.first], classes))
        self.register_buffer("class_offsets", torch.full((classes,), SURE))

    @property
    def first(self) -> str:
        return next(iter(self.widths))

    def forward(self, codes: Mapping[str, Tensor]) -> Tensor:
        return self.calibrated(self.outputs(codes))

    def calibrated(self, outputs: Tensor) -> Tensor:
        return link(outputs, self.knee) / self.temperature

    def outputs(self, codes: Mapping[str, Tensor]) -> Tensor:
        joined = torch.cat([codes[name] for name in self.widths], dim=1)
        with exact(joined.device):
            return product(joined.to(self.weight.dtype), self.weight) + self.bias

    def familiar(self, codes: Mapping[str, Tensor]) -> Tensor:
        """(B): the probability that a picture is of any of the classes; see `fitting.familiarity`."""
        with exact(self.bias.device):
            centred = nn.functional.normalize(codes[self.first].to(self.bias.dtype) - self.centre)
            logits = product(centred, self.class_means) + self.class_offsets
        return logits.amax(1).sigmoid()

    def probabilities(self, codes: Mapping[str, Tensor]) -> Tensor:
        """(B, C). They add up to less than one for a picture that is unlike every class."""
        return self(codes).softmax(1) * self.familiar(codes)[:, None]

    def by_branch(self) -> dict[str, Tensor]:
        """Each branch's rows of `weight`."""
        return dict(zip(self.widths, self.weight.split(list(self.widths.values()))))

    def weighted(self, codes: Mapping[str, Tensor]) -> Tensor:
        """The joined code (B, W), each branch scaled by its weight."""
        return torch.cat([codes[name] * gain.sqrt() for name, gain in zip(self.widths, self.gains)], dim=1)
