"""What a pixel's number means: which value is black, and which is white."""

import numpy as np
import torch
from torch import Tensor

from patchnet.errors import PatchNetError

DEPTHS = (8, 10, 12, 14, 16, 24, 32)  # bits that cameras and scanners fill
OVERSHOOT = 1.5  # resampling and highlights take floats a little past white


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Samples of any type as bytes. A file states their type but not how much of it they fill, so they show that."""
    if values.dtype == np.uint8:
        return values
    black, white = _range(values)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled, copy=False).round().clip(0, 255).astype(np.uint8)


def unit_range(images: Tensor) -> Tensor:
    """A batch (..., 3, H, W) of bytes or of floats in [0, 1], as floats in [0, 1]."""
    if images.ndim < 4 or images.shape[-3] != 3 or not (images.is_floating_point() or images.dtype == torch.uint8):
        found = f"{images.dtype} {tuple(images.shape)}"
        raise PatchNetError(f"Images must be RGB, (B, 3, H, W), as bytes or floats in [0, 1], not {found}.")
    return images / 255 if images.dtype == torch.uint8 else images


def check_range(images: Tensor) -> None:
    """Refuse floats that were normalised already or never divided by 255."""
    if images.is_floating_point() and not (images.min() >= -0.1 and images.max() <= 1.1):
        found = f"{float(images.min()):.3g} to {float(images.max()):.3g}"
        raise PatchNetError(f"Float images must lie in [0, 1], not {found}; the model normalises them itself.")


def _range(values: np.ndarray) -> tuple[float, float]:
    floats, known = values.dtype.kind == "f", values[np.isfinite(values)]
    if values.dtype == np.uint16 and not (known % 257).any():  # bytes that were widened to 16 bits, however dark
        return 0, 65535
    inner = known[(known > known.min()) & (known < known.max())] if known.size else known
    if inner.size > known.size // 4:  # the two extremes may be marks for "no data", or a hot pixel
        known = inner
    low, high = np.quantile(known, (0.001, 0.999) if floats else (0.0, 1.0)).tolist() if known.size else (0, 0)
    signed = low < -0.1 * abs(high)  # a few values just below zero are noise
    reach = max(-low - (not floats), high) if signed else high
    if floats and reach <= OVERSHOOT:
        return (-1 if signed else 0), 1
    depths = sorted({*DEPTHS, 8 * values.itemsize - (values.dtype.kind == "i" and not signed)})
    slack = 1.1 if floats else 1
    steps = next((2**bits for bits in depths if reach < slack * 2 ** (bits - signed)), 2 * reach)
    return (-steps / 2, steps / 2 - 1) if signed else (0, steps - 1)
