"""What the moments operations take and give."""

from typing import Literal, NamedTuple

from torch import Tensor

Order = Literal[1, 2]


class Moments(NamedTuple):
    """Sums over each bag's patches, of centred descriptors x under assignments q."""

    mass: Tensor  # (B, K): Σq
    first: Tensor  # (B, K, D): Σq·x
    second: Tensor | None  # (B, K, D): Σq·x², for order 2
    likelihood: Tensor | None = None  # (B): Σ log Σ_k exp(score)


class Scores(NamedTuple):
    """A mixture's log joint density as a polynomial of a centred descriptor x: bias + linear·x + quadratic·x²."""

    bias: Tensor  # (K)
    linear: Tensor  # (K, D)
    quadratic: Tensor | None = None  # (K, D)
