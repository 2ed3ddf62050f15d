# mypy: ignore-errors
"""Triton kernels for the moments and their gradients. No kernel stores a posterior.

Two polynomials of a centred descriptor x appear, each given as three pointers (constant, linear, quadratic):
the mixture's scores (W0, W1, W2), and the gradient with respect to an assignment, g0 + g1·x + g2·x², whose
coefficients (G0, G1, G2) are the gradients of one bag's three moments. An absent pointer is None.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(left, right, accumulator):
    return tl.dot(left, right, accumulator, input_precision="tf32x3")


@triton.jit
def _kept(MASK, rows, inside):
    if MASK is not None:
        inside = inside & (tl.load(MASK + rows, mask=inside, other=0) != 0)
    return inside


@triton.jit
def _matrix(POINTER, rows, keep, columns, WIDTH: tl.constexpr):
    inside = keep[:, None] & (columns[None, :] < WIDTH)
    return tl.load(POINTER + rows[:, None] * WIDTH + columns[None, :], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(POINTER, values, rows, keep, columns, WIDTH: tl.constexpr):
    inside = keep[:, None] & (columns[None, :] < WIDTH)
    tl.store(POINTER + rows[:, None] * WIDTH + columns[None, :], values.to(POINTER.dtype.element_ty), mask=inside)


@triton.jit
def _centred(X, CENTRE, rows, keep, d, D: tl.constexpr):
    centre = tl.load(CENTRE + d, mask=d < D, other=0.0)
    return tl.where(keep[:, None], _matrix(X, rows, keep, d, D) - centre[None, :], 0.0)


@triton.jit
def _polynomial(X, CENTRE, C0, C1, C2, rows, keep, base, k, K: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr):
    """c0 + c1·x + c2·x² for a tile of patches and codewords; the coefficients start at row `base`."""
    values = tl.zeros((rows.shape[0], k.shape[0]), tl.float32)
    for start in range(0, D, STEP):
        d = start + tl.arange(0, STEP)
        x = _centred(X, CENTRE, rows, keep, d, D)
        values = _dot(x, tl.trans(_matrix(C1, base + k, k < K, d, D)), values)
        if C2 is not None:
            values = _dot(x * x, tl.trans(_matrix(C2, base + k, k < K, d, D)), values)
    return values + tl.load(C0 + base + k, mask=k < K, other=0.0)[None, :]


@triton.jit
def _posteriors(X, CENTRE, W0, W1, W2, EVIDENCE, rows, keep, k, K: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr):
    joint = _polynomial(X, CENTRE, W0, W1, W2, rows, keep, 0, k, K, D, STEP)
    joint -= tl.load(EVIDENCE + rows, mask=keep, other=0.0)[:, None]
    return tl.exp(tl.where(keep[:, None] & (k[None, :] < K), joint, float("-inf")))


@triton.jit
def _derivative(weights, x, C1, C2, base, k, d, accumulator, K: tl.constexpr, D: tl.constexpr):
    """Adds Σ_k weights·(c1 + 2·c2·x): a polynomial's gradient with respect to x."""
    accumulator = _dot(weights, _matrix(C1, base + k, k < K, d, D), accumulator)
    if C2 is not None:
        accumulator += 2 * x * _dot(weights, _matrix(C2, base + k, k < K, d, D), tl.zeros(x.shape, tl.float32))
    return accumulator


@triton.jit
def _patch_tile(MASK, N, BN: tl.constexpr):
    tiles = tl.cdiv(N, BN)
    bag = (tl.program_id(0) // tiles).to(tl.int64)
    n = tl.program_id(0) % tiles * BN + tl.arange(0, BN)
    rows = bag * N + n
    return bag, rows, n < N, _kept(MASK, rows, n < N)


@triton.jit
def per_patch(
    X, CENTRE, MASK, W0, W1, W2, EVIDENCE, G0, G1, G2, OUT, N,
    K: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One number per patch: the scores' log-sum-exp or, given G, the posterior mean of the assignments' gradient."""
    bag, rows, inside, keep = _patch_tile(MASK, N, BN)
    peak = tl.full((BN,), -1e30, tl.float32)
    total = tl.zeros((BN,), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        if G0 is None:
            joint = _polynomial(X, CENTRE, W0, W1, W2, rows, keep, 0, k, K, D, STEP)
            joint = tl.where(k[None, :] < K, joint, float("-inf"))
            higher = tl.maximum(peak, tl.max(joint, 1))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(joint - higher[:, None]), 1)
            peak = higher
        else:
            q = _posteriors(X, CENTRE, W0, W1, W2, EVIDENCE, rows, keep, k, K, D, STEP)
            total += tl.sum(q * _polynomial(X, CENTRE, G0, G1, G2, rows, keep, bag * K, k, K, D, STEP), 1)
    if G0 is None:
        total = peak + tl.log(total)
    tl.store(OUT + rows, tl.where(keep, total, 0.0), mask=inside)


@triton.jit
def per_codeword(
    X, CENTRE, MASK, Q, W0, W1, W2, EVIDENCE, G0, G1, G2, BASELINE, S0, S1, S2, N, span, spans,
    K: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Moments over `span` patches of one bag, weighted by Q, by posteriors or, given G, by the scores' gradient."""
    part = tl.program_id(0).to(tl.int64)
    bag = part // spans
    k = tl.program_id(1) * BK + tl.arange(0, BK)
    d = tl.program_id(2) * BD + tl.arange(0, BD)
    mass = tl.zeros((BK,), tl.float32)
    first = tl.zeros((BK, BD), tl.float32)
    second = tl.zeros((BK, BD), tl.float32)
    for start in range(0, span, BN):
        n = part % spans * span + start + tl.arange(0, BN)
        rows = bag * N + n
        keep = _kept(MASK, rows, n < N)
        if Q is not None:
            q = _matrix(Q, rows, keep, k, K)
        else:
            q = _posteriors(X, CENTRE, W0, W1, W2, EVIDENCE, rows, keep, k, K, D, STEP)
            if G0 is not None:
                slope = _polynomial(X, CENTRE, G0, G1, G2, rows, keep, bag * K, k, K, D, STEP)
                q *= slope - tl.load(BASELINE + rows, mask=keep, other=0.0)[:, None]
        x = _centred(X, CENTRE, rows, keep, d, D)
        mass += tl.sum(q, 0)
        first = _dot(tl.trans(q), x, first)
        if S2 is not None:
            second = _dot(tl.trans(q), x * x, second)
    tl.store(S0 + part * K + k, mass, mask=(k < K) & (tl.program_id(2) == 0))
    _store(S1, first, part * K + k, k < K, d, D)
    if S2 is not None:
        _store(S2, second, part * K + k, k < K, d, D)


@triton.jit
def input_gradients(
    X, CENTRE, MASK, Q, W0, W1, W2, EVIDENCE, G0, G1, G2, BASELINE, DX, DQ, N,
    K: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The descriptors' gradient, and the assignments' where they are given."""
    bag, rows, inside, keep = _patch_tile(MASK, N, BN)
    d = tl.program_id(1) * BD + tl.arange(0, BD)
    x = _centred(X, CENTRE, rows, keep, d, D)
    dx = tl.zeros((BN, BD), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        if Q is not None:
            q = _matrix(Q, rows, keep, k, K)
            if DQ is not None:  # noqa: SIM102 (this test is made at compile time, the next at run time)
                if tl.program_id(1) == 0:
                    dq = _polynomial(X, CENTRE, G0, G1, G2, rows, keep, bag * K, k, K, D, STEP)
                    _store(DQ, tl.where(keep[:, None], dq, 0.0), rows, inside, k, K)
        else:
            q = _posteriors(X, CENTRE, W0, W1, W2, EVIDENCE, rows, keep, k, K, D, STEP)
            slope = _polynomial(X, CENTRE, G0, G1, G2, rows, keep, bag * K, k, K, D, STEP)
            slope -= tl.load(BASELINE + rows, mask=keep, other=0.0)[:, None]
            dx = _derivative(q * slope, x, W1, W2, 0, k, d, dx, K, D)
        dx = _derivative(q, x, G1, G2, bag * K, k, d, dx, K, D)
    _store(DX, dx, rows, inside, d, D)
