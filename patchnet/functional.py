"""The encodings as differentiable functions of the moments.

Shapes: B images, N patches, D descriptor width, K codewords. `mask` (B, N) is True for the patches that count.
Every encoding gives (B, K, orders, D) in float32 (float64 for float64 input), before `normalise`.
"""

import math

import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.ops import (
    Backend,
    Moments,
    Order,
    Scores,
    exact,
    mixture_moments,
    moments,
    product,
    widest,
    working,
)

LEAST_PRIOR = 1e-12
LEAST_ENERGY = 1e-3  # of a codeword that is normalised by itself, as a share of the mean
ABSENT = 0.3  # patches; in the presence code, a codeword with fewer fades out
ROOT_NODES = 56
ROOT_KNEE = 1e-6  # below this share of a code's mean magnitude, the signed root's slope stops growing


def vsad(
    descriptors: Tensor,
    probabilities: Tensor,
    priors: Tensor,
    means: Tensor,
    stds: Tensor,
    mask: Tensor | None = None,
    *,
    order: Order = 2,
    backend: Backend = "auto",
) -> Tensor:
    """The PatchNet paper's S_k = Σ p z / √π and G_k = Σ p (z² − 1) / √π, with z = (f − μ) / σ.

    `descriptors` (B, N, D), `probabilities` (B, N, K), `priors` (K), `means` and `stds` (K, D).
    """
    mask = _checked(descriptors, means, mask, priors, stds)
    if probabilities.shape != (*descriptors.shape[:2], len(means)):
        expected = (*descriptors.shape[:2], len(means))
        raise PatchNetError(f"probabilities must be (B, N, K) = {expected}, not {tuple(probabilities.shape)}.")
    priors, offsets, stds, centre = _centred(descriptors, priors, means, stds)
    sums = moments(descriptors, probabilities, centre, mask, order, backend)
    return _standardised(sums, offsets, stds, priors.rsqrt(), 1.0)


def presence(
    descriptors: Tensor, assignments: Tensor, mean: Tensor, mask: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """Σ q (x − μ) / √(Σ q + 0.3), with one `mean` (D) for all codewords and `assignments` q (B, N, K).

    The root lets a small object count for more than its area, and the constant keeps an absent one near zero.
    """
    mask = _checked(descriptors, mean[None], mask)
    if assignments.shape[:-1] != descriptors.shape[:2]:
        raise PatchNetError(
            f"assignments must be (B, N, K) with B, N = {descriptors.shape[:2]}, not {assignments.shape}."
        )
    mean = mean.to(working(descriptors))
    sums = moments(descriptors, assignments, mean, mask, 1, backend)
    return _residuals(sums, mean - mean.detach()) * (sums.mass + ABSENT).rsqrt()[..., None, None]


def fisher_vector(
    descriptors: Tensor,
    priors: Tensor,
    means: Tensor,
    stds: Tensor,
    mask: Tensor | None = None,
    *,
    order: Order = 2,
    backend: Backend = "auto",
) -> Tensor:
    """Σ q z / (N √w) and Σ q (z² − 1) / (N √(2w)), under the posteriors q of a diagonal Gaussian mixture."""
    mask = _checked(descriptors, means, mask, priors, stds)
    priors, offsets, stds, centre = _centred(descriptors, priors, means, stds)
    sums = mixture_moments(descriptors, gaussian_scores(priors, offsets, stds), centre, mask, order, backend)
    return _standardised(sums, offsets, stds, priors.rsqrt() / _counts(descriptors, mask), math.sqrt(0.5))


def vlad(descriptors: Tensor, centres: Tensor, mask: Tensor | None = None, *, backend: Backend = "auto") -> Tensor:
    """Σ (x − μ) over the descriptors nearest to each of `centres` (K, D)."""
    mask = _checked(descriptors, centres, mask)
    centres = centres.to(working(descriptors))
    centre = centres.detach().mean(0)
    offsets = centres - centre
    closest = nearest(descriptors.detach() - centre, offsets.detach())
    assignments = closest[..., None] == torch.arange(len(centres), device=centres.device)
    return _residuals(moments(descriptors, assignments.to(centres.dtype), centre, mask, 1, backend), offsets)


def soft_vlad(
    descriptors: Tensor,
    centres: Tensor,
    anchors: Tensor,
    sharpness: Tensor | float,
    bias: Tensor | float = 0.0,
    mask: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """NetVLAD: Σ q (x − μ), with q the softmax of bias − sharpness·|x − anchor|², which is affine in x."""
    mask = _checked(descriptors, centres, mask, None, anchors)
    centres, anchors = centres.to(working(descriptors)), anchors.to(working(descriptors))
    centre = anchors.detach().mean(0)
    anchors = anchors - centre
    scores = Scores(bias - sharpness * anchors.square().sum(1), 2 * sharpness * anchors)
    return _residuals(mixture_moments(descriptors, scores, centre, mask, 1, backend), centres - centre)


def dirichlet_scores(
    log_probabilities: Tensor, priors: Tensor, alphas: Tensor, mask: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """Equation 8 of the semantic FV paper: the mean log-likelihood's gradient with respect to `alphas` (K, D)."""
    mask = _checked(log_probabilities, alphas, mask, priors)
    dtype, wide = working(log_probabilities), widest(alphas.device)
    priors, alphas = priors.to(wide), alphas.to(wide)
    expected = alphas.digamma() - alphas.sum(1, keepdim=True).digamma()  # of log π, per component
    centre = _weighted_mean(expected, priors).to(dtype)
    scores, _ = dirichlet_mixture_scores(priors, alphas, centre)
    sums = mixture_moments(log_probabilities, scores, centre, mask, 1, backend)
    return _residuals(sums, (expected - centre).to(dtype)) / _counts(log_probabilities, mask)[..., None, None]


def dirichlet_fisher_vector(
    log_probabilities: Tensor, priors: Tensor, alphas: Tensor, mask: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """F^-½ times `dirichlet_scores`, with equation 9's Fisher information F = w (Λ − c·11ᵀ), Λ = ψ'(α), c = ψ'(Σα).

    No D x D matrix is formed. A^-½ = (2/π) ∫ (A + t²)⁻¹ dt, and Sherman–Morrison splits the integrand into a diagonal,
    whose integral is Λ^-½, and a rank-one term. In log t the trapezoid rule converges on that term geometrically, to
    below float32's rounding with these nodes.
    """
    scores = dirichlet_scores(log_probabilities, priors, alphas, mask, backend=backend)[:, :, 0]
    wide = widest(alphas.device)
    priors, alphas = priors.to(wide).clamp_min(LEAST_PRIOR)[:, None], alphas.to(wide)
    diagonal, coupling = alphas.polygamma(1), alphas.sum(1, keepdim=True).polygamma(1)
    tiny = torch.finfo(wide).eps
    with torch.no_grad():
        margin = (1 - coupling * diagonal.reciprocal().sum(1, keepdim=True)).clamp_min(tiny)
        low = 0.5 * (diagonal.amin(1, keepdim=True) * margin).log() - 6  # well past the eigenvalues on either side
        step = (0.5 * diagonal.amax(1, keepdim=True).log() + 6 - low) / (ROOT_NODES - 1)
        nodes = (low + step * torch.arange(ROOT_NODES, device=alphas.device)).exp()  # (K, nodes)
        tail = nodes[:, :1] / -torch.expm1(-step)  # the integrand is flat below the first node
        widths = (2 / math.pi) * step * torch.cat([tail, nodes[:, 1:]], dim=1)
    by_codeword, corrections = scores.transpose(0, 1).to(wide), []  # (K, B, D)
    for own, entries, places, weights, factor in zip(
        *(x.split(128) for x in (by_codeword, diagonal, nodes, widths, coupling))
    ):
        resolvents = (entries[:, None] + places.square()[..., None]).reciprocal()  # (128, nodes, D)
        gains = weights * factor / (1 - factor * resolvents.sum(2)).clamp_min(tiny)
        with exact(alphas.device):
            corrections.append((own @ resolvents.mT * gains[:, None]) @ resolvents)
    whitened = by_codeword * diagonal.rsqrt()[:, None] + torch.cat(corrections)
    return (whitened.transpose(0, 1) * priors.rsqrt()).to(scores.dtype)[:, :, None]


def average(descriptors: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean descriptor: the first moment of a single codeword."""
    mask = _checked(descriptors, None, mask)
    origin = descriptors.new_zeros(descriptors.shape[-1])
    sums = moments(descriptors, torch.ones_like(descriptors[..., :1]), origin, mask, 1)
    return (sums.first / sums.mass.clamp_min(1)[..., None])[:, :, None]


def normalise(codes: Tensor, root: bool = True, per_codeword: bool = False) -> Tensor:
    """Signed square root, L2 within each codeword if asked, then L2: (B, K, orders, D) to (B, K·orders·D)."""
    codes = codes.flatten(2)
    if root:
        codes = _signed_root(codes / _or_one(codes.abs().mean((1, 2), keepdim=True)))
    if per_codeword:
        # The floor keeps a codeword that no patch really uses from being blown up to full length.
        energy = codes.square().sum(2, keepdim=True)
        codes = codes * _or_one(torch.maximum(energy, LEAST_ENERGY * energy.mean(1, keepdim=True))).rsqrt()
    codes = codes.flatten(1)
    return codes * _or_one(codes.square().sum(1, keepdim=True)).rsqrt()


def gaussian_scores(priors: Tensor, offsets: Tensor, stds: Tensor) -> Scores:
    """log w + log N(x; μ, σ²), for x and the means `offsets` (K, D) measured from the same centre."""
    precisions = stds.square().reciprocal()
    linear = offsets * precisions
    constant = (0.5 * offsets * linear + stds.log()).sum(1) + 0.5 * offsets.shape[1] * math.log(2 * math.pi)
    return Scores(priors.clamp_min(LEAST_PRIOR).log() - constant, linear, -0.5 * precisions)


def dirichlet_mixture_scores(priors: Tensor, alphas: Tensor, centre: Tensor) -> tuple[Scores, Scores]:
    """Equation 7's log w + log Dir(π; α) for x = log π − centre: what differs among components, and what they share.

    The shared part is large and cancels in the posteriors, so float32 never sees it.
    """
    linear = alphas - 1
    bias = priors.clamp_min(LEAST_PRIOR).log() + alphas.sum(1).lgamma() - alphas.lgamma().sum(1)
    bias = bias + (linear * centre).sum(1)
    shared = Scores(bias.detach().mean(0), linear.detach().mean(0))
    return Scores(bias - shared.bias, linear - shared.linear), shared


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The index of the nearest of `centres` (K, D) to each of `points` (..., D). Centre both first."""
    with exact(points.device):
        return product(points, centres.mT).sub_(0.5 * centres.square().sum(1)).argmax(-1)


def _checked(
    descriptors: Tensor,
    means: Tensor | None,
    mask: Tensor | None,
    priors: Tensor | None = None,
    stds: Tensor | None = None,
) -> Tensor | None:
    """Check the shapes, and give the mask as booleans."""
    if descriptors.ndim != 3 or not descriptors.is_floating_point():
        found = f"{descriptors.dtype} {tuple(descriptors.shape)}"
        raise PatchNetError(f"descriptors must be a float tensor (B, N, D), not {found}; add [None] for one bag.")
    if means is not None:
        if means.shape[1:] != descriptors.shape[2:]:
            raise PatchNetError(f"The codebook is {tuple(means.shape)}, but descriptors have D={descriptors.shape[2]}.")
        if (priors is not None and priors.shape != means.shape[:1]) or (stds is not None and stds.shape != means.shape):
            raise PatchNetError(f"With means {tuple(means.shape)}, priors must be (K) and deviations (K, D).")
    if mask is not None and mask.shape != descriptors.shape[:2]:
        raise PatchNetError(f"mask must be (B, N) = {tuple(descriptors.shape[:2])}, not {tuple(mask.shape)}.")
    return None if mask is None else mask.bool()


def _weighted_mean(means: Tensor, priors: Tensor) -> Tensor:
    return ((means * priors[:, None]).sum(0) / priors.sum()).detach()


def _centred(descriptors: Tensor, priors: Tensor, means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Priors, means less their centre, deviations and that centre, all in the working type."""
    dtype = working(descriptors)
    priors, means = priors.to(dtype).clamp_min(LEAST_PRIOR), means.to(dtype)
    centre = _weighted_mean(means, priors)
    return priors, means - centre, stds.to(dtype), centre


def _counts(descriptors: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return descriptors.new_full((1, 1), max(1, descriptors.shape[1]), dtype=working(descriptors))
    return mask.sum(1, keepdim=True).clamp_min(1)


def _residuals(sums: Moments, offsets: Tensor) -> Tensor:
    return torch.addcmul(sums.first, sums.mass[..., None], offsets, value=-1)[:, :, None]


def _standardised(sums: Moments, offsets: Tensor, stds: Tensor, scale: Tensor, second_scale: float) -> Tensor:
    residuals = _residuals(sums, offsets)[:, :, 0]
    scale = scale[..., None] / stds
    if sums.second is None:
        return (residuals * scale)[:, :, None]
    # Σq (x − μ)² − σ² Σq, with Σq (x − μ)² = Σq·x² − μ (Σq·x + Σq (x − μ))
    excess = torch.addcmul(sums.second, offsets, sums.first + residuals, value=-1)
    excess = torch.addcmul(excess, sums.mass[..., None], stds.square(), value=-1)
    return torch.stack([residuals * scale, excess * (scale * (second_scale / stds))], dim=2)


def _or_one(divisor: Tensor) -> Tensor:
    return torch.where(divisor > 1e-20, divisor, 1)


def _signed_root(values: Tensor) -> Tensor:
    root = values.detach().abs().sqrt() * values.detach().sign()
    if not values.requires_grad:
        return root
    # Above the knee this is the root itself, so every derivative is right; below it, a line of the knee's slope.
    # As for abs(), the slope at an exact zero is zero: an unused codeword's gradient would overflow float16.
    size = values.abs()
    capped = values.sign() * torch.where(
        size > ROOT_KNEE, size.clamp_min(ROOT_KNEE).sqrt(), size * (0.5 / ROOT_KNEE**0.5)
    )
    return root + (capped - capped.detach())
