"""Average pooling, as an aggregation layer."""

from dataclasses import replace
from typing import Self

from torch import Tensor

from patchnet import functional
from patchnet.fitting.points import Points
from patchnet.nn.aggregation import Aggregation
from patchnet.settings import Branch


class AveragePooling(Aggregation):
    """The mean descriptor. It has nothing to fit or train."""

    def __init__(self, width: int, *, root: bool = True, per_codeword: bool = False) -> None:
        super().__init__(width, 1, 1, root, per_codeword, "matmul")

    @classmethod
    def adjusted(cls, settings: Branch) -> Branch:
        return replace(settings, width=None) if settings.region == "whole" else settings

    def encode(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.average(descriptors, mask)

    def fit(self, descriptors: Points, mask: Tensor | None = None, *, seed: int = 0) -> Self:
        return self
