"""What the aggregation layers share."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from patchnet import functional
from patchnet.errors import PatchNetError
from patchnet.fitting.gaussian import Gaussians
from patchnet.fitting.points import Points
from patchnet.ops import Backend, Order
from patchnet.settings import Branch


class Aggregation(nn.Module):
    """Bags of descriptors (B, N, D) to codes of unit length (B, K·orders·D), laid out codeword by codeword.

    A network's feature map (B, D, H, W) is a bag of its cells. Its code has the length `map_scale`, as a linear layer
    learns too slowly from a code of unit length.

    `encode` gives the code before normalisation, (B, K, orders, D). A layer starts random and trainable; `fit` sets it
    from data, and `requires_grad_(False)` freezes it.

    Args:
        width: D, the descriptors' width.
        codewords: K.
        root: Take the signed square root before L2.
        per_codeword: Also give each codeword's part unit length, before the final L2.
        backend: "matmul" for plain PyTorch, "triton" for the fused kernels, or "auto".
    """

    map_scale = 32.0
    takes_logits = False  # whether a network's classes are its codewords
    selected: Tensor  # which of them, if so

    def __init__(
        self, width: int, codewords: int, order: Order, root: bool, per_codeword: bool, backend: Backend
    ) -> None:
        super().__init__()
        if width < 1 or codewords < 1 or order not in (1, 2):
            raise PatchNetError(
                f"width and codewords must be positive and order 1 or 2, not {width, codewords, order}."
            )
        self.width, self.codewords, self.root, self.per_codeword = width, codewords, root, per_codeword
        self.order: Order = order
        self.backend: Backend = backend

    @property
    def code_width(self) -> int:
        return self.codewords * self.order * self.width

    def encode(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def fit(self, descriptors: Points, mask: Tensor | None = None, *, seed: int = 0) -> Self:
        raise NotImplementedError

    def forward(self, descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._code(descriptors, mask)

    def normalise(self, codes: Tensor) -> Tensor:
        return functional.normalise(codes, self.root, self.per_codeword)

    @classmethod
    def adjusted(cls, settings: Branch) -> Branch:
        """A branch's settings, with what this encoding fixes or ignores set so."""
        return settings

    @classmethod
    def borne_by(cls, settings: Branch, images: int) -> Branch:
        """A branch's settings at the sizes that this many training images can bear."""
        return settings

    @classmethod
    def of_branch(cls, settings: Branch, width: int, codewords: int) -> Self:
        """The layer, with those of a branch's settings that its constructor names."""
        named = inspect.signature(cls).parameters
        given = {**vars(settings), "width": width, "codewords": codewords, "soft": settings.encoding == "soft-vlad"}
        return cls(**{key: value for key, value in given.items() if key in named})

    def from_logits(self, logits: Tensor) -> Tensor:
        """The second input of a layer that `takes_logits`."""
        return logits

    def fit_in_branch(self, settings: Branch, inputs: list[Tensor], labels: Tensor, seed: int) -> None:
        self.fit(*inputs, seed=seed)

    def check_assignments(self, descriptors: Tensor, classes: Tensor) -> None:
        if classes.shape[:-1] != descriptors.shape[:-1] or classes.shape[-1] < self.codewords:
            raise PatchNetError(
                f"For descriptors {tuple(descriptors.shape)} and {self.codewords} codewords, the second input must"
                f" cover the same patches and at least that many classes, not {tuple(classes.shape)}."
            )

    def extra_repr(self) -> str:
        return f"width={self.width}, codewords={self.codewords}, order={self.order}"

    def _code(self, descriptors: Tensor, *others: Tensor | None) -> Tensor:
        codes = self.normalise(self.encode(*as_bags(self.width, descriptors, *others)))
        return self.map_scale * codes if descriptors.ndim == 4 else codes

    def _points(self, descriptors: Points, mask: Tensor | None) -> Points:
        """The descriptors that a fit should read."""
        if not isinstance(descriptors, Tensor):
            if mask is not None:
                raise PatchNetError("A mask needs one tensor of descriptors; drop the padding from each batch instead.")
            return descriptors
        descriptors, mask = as_bags(self.width, descriptors, mask)
        if descriptors.shape[-1] != self.width:
            raise PatchNetError(f"This layer has width={self.width}, but descriptors have D={descriptors.shape[-1]}.")
        return descriptors if mask is None else descriptors[mask.bool()]


def as_bags(width: int, descriptors: Tensor, *others: Tensor | None) -> list[Any]:
    """A feature map, channels first or last, as bags (B, H·W, D), and likewise its logits and its mask (B, H, W)."""
    if descriptors.ndim != 4:
        return [descriptors, *others]
    if width not in descriptors.shape[1::2]:
        raise PatchNetError(f"This layer has width={width}, but the map (B, D, H, W) is {tuple(descriptors.shape)}.")
    first = descriptors.shape[1] == width
    return [
        x if x is None or x.ndim < 3 else (x.movedim(1, 3) if first and x.ndim == 4 else x).flatten(1, 2)
        for x in (descriptors, *others)
    ]


class GaussianCodebook(nn.Module):
    """Priors, means and deviations that stay valid under any gradient step: a softmax, and a logarithm over a floor."""

    floor: Tensor

    def __init__(self, width: int, codewords: int) -> None:
        super().__init__()
        self.prior_logits = nn.Parameter(torch.zeros(codewords))
        self.means = nn.Parameter(torch.randn(codewords, width) / width**0.5)
        self.log_stds = nn.Parameter(torch.zeros(codewords, width))
        self.register_buffer("floor", torch.full((width,), 1e-3))
        # Selected codewords keep their share of all probability, so their priors add up to less than one.
        self.total: Tensor
        self.register_buffer("total", torch.ones(()))

    @property
    def priors(self) -> Tensor:
        return self.total * self.prior_logits.softmax(0)

    @property
    def stds(self) -> Tensor:
        return self.floor + self.log_stds.exp()

    @torch.no_grad()
    def assign(self, fitted: Gaussians) -> None:
        floor = 0.5 * fitted.stds.amin(0)
        self.floor.copy_(floor)
        self.total.copy_(fitted.priors.sum())
        self.prior_logits.copy_(fitted.priors.log())
        self.means.copy_(fitted.means)
        self.log_stds.copy_((fitted.stds - floor).log())
