# mypy: ignore-errors
"""Triton kernels for the moments and their gradients.

An H100 multiplies bfloat16 over ten times as fast as float32. So each factor is split into bfloat16 pieces that add up
to it, and the pieces' products are summed in float32. Three pieces hold all 24 bits, and two hold 16.

Two polynomials of a centred descriptor x appear: the mixture's scores, and the gradient with respect to an assignment,
whose coefficients are the gradients of one bag's moments. Both come as rows [c0, c1, c2] of 1 + order·D numbers, as the
moments do. Split rows leave the constant out, and are (pieces, order, PADDED). An absent pointer is None.
"""

import triton
import triton.language as tl

PIECE = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)  # the interpreter lacks its product


@triton.jit
def _load(POINTER, rows, keep, columns, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    inside = keep[:, None] & (columns[None, :] < WIDTH)
    return tl.load(POINTER + rows[:, None] * STRIDE + columns[None, :], mask=inside, other=0.0)


@triton.jit
def _store(POINTER, values, rows, keep, columns, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    inside = keep[:, None] & (columns[None, :] < WIDTH)
    tl.store(POINTER + rows[:, None] * STRIDE + columns[None, :], values.to(POINTER.dtype.element_ty), mask=inside)


@triton.jit
def _kept(MASK, rows, inside):
    if MASK is not None:
        inside = inside & (tl.load(MASK + rows, mask=inside, other=0) != 0)
    return inside


@triton.jit
def _patch_tile(MASK, N, BN: tl.constexpr):
    tiles = tl.cdiv(N, BN)
    bag = (tl.program_id(0) // tiles).to(tl.int64)
    n = tl.program_id(0) % tiles * BN + tl.arange(0, BN)
    rows = bag * N + n
    return bag, rows, n < N, _kept(MASK, rows, n < N)


@triton.jit
def _centred(X, CENTRE, rows, keep, d, D: tl.constexpr):
    centre = tl.load(CENTRE + d, mask=d < D, other=0.0)
    return tl.where(keep[:, None], _load(X, rows, keep, d, D, D).to(tl.float32) - centre[None, :], 0.0)


@triton.jit
def _split(values):
    high = values.to(tl.bfloat16).to(PIECE)
    rest = values - high.to(tl.float32)
    middle = rest.to(tl.bfloat16).to(PIECE)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16).to(PIECE)


@triton.jit
def _pieces(SPLIT, rows, keep, columns, WIDTH: tl.constexpr, STRIDE: tl.constexpr, PIECES: tl.constexpr):
    """The first WIDTH columns of split rows, whose pieces are STRIDE apart. With two pieces the last goes unused."""
    return (
        _load(SPLIT, rows, keep, columns, WIDTH, PIECES * STRIDE).to(PIECE),
        _load(SPLIT + STRIDE, rows, keep, columns, WIDTH, PIECES * STRIDE).to(PIECE),
        _load(SPLIT + (PIECES - 1) * STRIDE, rows, keep, columns, WIDTH, PIECES * STRIDE).to(PIECE),
    )


@triton.jit
def _transposed(pieces):
    return tl.trans(pieces[0]), tl.trans(pieces[1]), tl.trans(pieces[2])


@triton.jit
def _dot(left, right, total, PIECES: tl.constexpr):
    # Tensor cores truncate as they add, so at full accuracy the small terms go first, into a sum of their own.
    part = total
    if PIECES == 3:
        part = tl.dot(left[1], right[1], tl.dot(left[2], right[0], tl.dot(left[0], right[2])))
    part = tl.dot(left[0], right[0], tl.dot(left[1], right[0], tl.dot(left[0], right[1], part)))
    if PIECES == 3:
        part += total
    return part


@triton.jit
def _weights(Q, EVIDENCE, SLOPES, BASELINE, rows, keep, k, K: tl.constexpr):
    """Assignments Q; with EVIDENCE, the posteriors of scores Q; with SLOPES too, those scores' gradient."""
    q = _load(Q, rows, keep, k, K, K).to(tl.float32)
    if EVIDENCE is not None:
        q -= tl.load(EVIDENCE + rows, mask=keep, other=0.0)[:, None]
        q = tl.exp(tl.where(keep[:, None] & (k[None, :] < K), q, float("-inf")))
    if SLOPES is not None:
        q *= _load(SLOPES, rows, keep, k, K, K) - tl.load(BASELINE + rows, mask=keep, other=0.0)[:, None]
    return q


@triton.jit
def split(
    X, CENTRE, MASK, OUT, N,
    D: tl.constexpr, PADDED: tl.constexpr, ORDER: tl.constexpr, PIECES: tl.constexpr,
    BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Splits the powers [x, x²] of N descriptors or, without a CENTRE, N rows of coefficients."""
    _, rows, inside, keep = _patch_tile(MASK, N, BN)
    d = tl.program_id(1) * BD + tl.arange(0, BD)
    for power in tl.static_range(ORDER):
        if CENTRE is None:
            values = _load(X + 1 + power * D, rows, keep, d, D, 1 + ORDER * D)
        elif power == 0:
            values = _centred(X, CENTRE, rows, keep, d, D)
        else:
            values *= values
        pieces = _split(values)
        for piece in tl.static_range(PIECES):
            _store(
                OUT + (piece * ORDER + power) * PADDED, pieces[piece], rows, inside, d, PADDED, PIECES * ORDER * PADDED
            )


@triton.jit
def per_patch(
    POWERS, MASK, POLYNOMIAL, SPLIT, Q, EVIDENCE, OUT, TOTAL, N,
    K: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr, ORDER: tl.constexpr,
    PER_BAG: tl.constexpr, PIECES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """A polynomial for each patch and codeword. TOTAL gets its log-sum-exp or, given scores Q, its posterior mean."""
    bag, rows, inside, keep = _patch_tile(MASK, N, BN)
    peak = tl.full((BN,), -1e30, tl.float32)
    mass, mean = tl.zeros((BN,), tl.float32), tl.zeros((BN,), tl.float32)
    for first in range(0, K, BK):
        k = first + tl.arange(0, BK)
        own = bag * K * PER_BAG + k
        values = tl.zeros((BN, BK), tl.float32)
        for start in range(0, ORDER * PADDED, BD):
            d = start + tl.arange(0, BD)
            powers = _pieces(POWERS, rows, inside, d, ORDER * PADDED, STRIDE, PIECES)
            terms = _pieces(SPLIT, own, k < K, d, ORDER * PADDED, ORDER * PADDED, PIECES)
            values = _dot(powers, _transposed(terms), values, PIECES)
        values += tl.load(POLYNOMIAL + own * (1 + ORDER * D), mask=k < K, other=0.0)[None, :]
        _store(OUT, tl.where(keep[:, None], values, 0.0), rows, inside, k, K, K)
        if Q is not None:
            q = _weights(Q, EVIDENCE, None, None, rows, keep, k, K)
            mass, mean = mass + tl.sum(q, 1), mean + tl.sum(q * values, 1)
        elif TOTAL is not None:
            values = tl.where(k[None, :] < K, values, float("-inf"))
            higher = tl.maximum(peak, tl.max(values, 1))
            mass, peak = mass * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher[:, None]), 1), higher
    if TOTAL is not None:
        mass = tl.where(keep, mass, 1.0)
        tl.store(TOTAL + rows, tl.where(keep, peak + tl.log(mass) if Q is None else mean / mass, 0.0), mask=inside)


@triton.jit
def per_codeword(
    POWERS, MASK, Q, EVIDENCE, SLOPES, BASELINE, OUT, N, span, spans,
    K: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr, ORDER: tl.constexpr,
    PIECES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """The moments of `span` patches of one bag, under `_weights`. Neighbouring programs read the same patches."""
    across: tl.constexpr = (ORDER * PADDED + BD - 1) // BD
    down: tl.constexpr = (K + BK - 1) // BK
    part = (tl.program_id(0) // (across * down)).to(tl.int64)
    k = tl.program_id(0) // across % down * BK + tl.arange(0, BK)
    d = tl.program_id(0) % across * BD + tl.arange(0, BD)
    mass, sums = tl.zeros((BN, BK), tl.float32), tl.zeros((BK, BD), tl.float32)
    for start in range(0, span, BN):
        n = part % spans * span + start + tl.arange(0, BN)
        rows = part // spans * N + n
        q = _weights(Q, EVIDENCE, SLOPES, BASELINE, rows, _kept(MASK, rows, n < N), k, K)
        mass += q
        sums = _dot(_split(tl.trans(q)), _pieces(POWERS, rows, n < N, d, ORDER * PADDED, STRIDE, PIECES), sums, PIECES)
    own = part * K + k
    tl.store(OUT + own * (1 + ORDER * D), tl.sum(mass, 0), mask=(k < K) & (tl.program_id(0) % across == 0))
    columns = tl.where(d % PADDED < D, d // PADDED * D + d % PADDED, ORDER * D)
    _store(OUT + 1, sums, own, k < K, columns, ORDER * D, 1 + ORDER * D)


@triton.jit
def _add_derivative(
    sums, SPLIT, base, Q, EVIDENCE, SLOPES, BASELINE, rows, keep, d,
    K: tl.constexpr, PADDED: tl.constexpr, ORDER: tl.constexpr, PIECES: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Adds Σ_k weights·c1 and Σ_k weights·c2, for the coefficients that start at row `base`."""
    first, second = sums
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        q = _split(_weights(Q, EVIDENCE, SLOPES, BASELINE, rows, keep, k, K))
        first = _dot(q, _pieces(SPLIT, base + k, k < K, d, PADDED, ORDER * PADDED, PIECES), first, PIECES)
        if ORDER == 2:
            second = _dot(q, _pieces(SPLIT + PADDED, base + k, k < K, d, PADDED, 2 * PADDED, PIECES), second, PIECES)
    return first, second


@triton.jit
def per_descriptor(
    X, CENTRE, MASK, Q, EVIDENCE, SLOPES, BASELINE, SPLIT, SCORES, OUT, N,
    K: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, ORDER: tl.constexpr, SCORE_ORDER: tl.constexpr,
    PIECES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """The descriptors' gradient, through the moments, whose gradients are SPLIT, and through a mixture's SCORES."""
    bag, rows, inside, keep = _patch_tile(MASK, N, BN)
    d = tl.program_id(1) * BD + tl.arange(0, BD)
    sums = tl.zeros((BN, BD), tl.float32), tl.zeros((BN, BD), tl.float32)
    sums = _add_derivative(sums, SPLIT, bag * K, Q, EVIDENCE, None, None, rows, keep, d, K, PADDED, ORDER, PIECES, BK)
    if SCORES is not None:
        sums = _add_derivative(
            sums, SCORES, 0, Q, EVIDENCE, SLOPES, BASELINE, rows, keep, d, K, PADDED, SCORE_ORDER, PIECES, BK
        )
    gradient = sums[0]
    if ORDER == 2 or SCORE_ORDER == 2:
        gradient += 2 * _centred(X, CENTRE, rows, keep, d, D) * sums[1]
    _store(OUT, gradient, rows, inside, d, D, D)
