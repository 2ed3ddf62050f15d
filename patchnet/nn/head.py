"""The linear head over the joined codes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from patchnet.fitting.calibration import link
from patchnet.ops import exact, product


class LinearHead(nn.Module):
    """Codes by branch to calibrated class scores (B, C): link(codes·weight + bias) / temperature.

    The branch weights are part of `weight` already. `gains` keeps their squares, over the ridge strength, for refits
    and embeddings.
    """

    temperature: Tensor
    knee: Tensor
    gains: Tensor

    def __init__(self, widths: Mapping[str, int], classes: int) -> None:
        super().__init__()
        self.widths = dict(widths)
        self.weight = nn.Parameter(torch.zeros(sum(widths.values()), classes))
        self.bias = nn.Parameter(torch.zeros(classes))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("knee", torch.ones(()))
        self.register_buffer("gains", torch.ones(len(widths)))

    def forward(self, codes: Mapping[str, Tensor]) -> Tensor:
        return self.calibrated(self.outputs(codes))

    def calibrated(self, outputs: Tensor) -> Tensor:
        return link(outputs, self.knee) / self.temperature

    def outputs(self, codes: Mapping[str, Tensor]) -> Tensor:
        joined = torch.cat([codes[name] for name in self.widths], dim=1)
        with exact(joined.device):
            return product(joined.to(self.weight.dtype), self.weight) + self.bias

    def by_branch(self) -> dict[str, Tensor]:
        """Each branch's rows of `weight`."""
        return dict(zip(self.widths, self.weight.split(list(self.widths.values()))))

    def weighted(self, codes: Mapping[str, Tensor]) -> Tensor:
        """The joined code (B, W), each branch scaled by its weight."""
        return torch.cat([codes[name] * gain.sqrt() for name, gain in zip(self.widths, self.gains)], dim=1)
