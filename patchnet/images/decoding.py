"""Finding and decoding photographs. Training and prediction share this one decoder."""

import io
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from patchnet.errors import PatchNetError, first_line

MOST_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"})
SUFFIXES |= {".heic", ".heif", ".hif", ".ppm", ".pgm", ".jp2"}
# Previews and raw twins that lie beside a photograph, and whose header is that of a picture.
SIDECARS = frozenset(".thm .dng .cr2 .nef .arw .orf .pef .rw2 .srw".split())  # noqa: SIM905
LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})

Picture = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class UnreadableImage(PatchNetError):
    """A file that should be a photograph and cannot be decoded."""


def entries(folder: Path) -> list[Path]:
    """What `folder` holds, sorted, without hidden files and system litter."""
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in LITTER)


def is_image(path: Path) -> bool:
    """Whether the file is meant as a photograph: by its extension or, with any other, by its header."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return True
    if suffix in SIDECARS or not path.is_file():
        return False
    try:
        _open(path).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # a video, a note, a database: Pillow's plugins each refuse in their own way
        return False
    return True


def find_images(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """The photographs under `folder` at any depth, in sorted order. Links are followed, to each folder once."""
    seen = set() if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in entries(folder):
        if path.is_dir():
            yield from find_images(path, seen)
        elif is_image(path):
            yield path


def read_image(path: str | os.PathLike[str], size: int) -> Tensor:
    """The upright photograph in sRGB, squashed to (3, size, size) bytes."""
    try:
        with _open(path) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (size, size))  # a JPEG then decodes at a half, a quarter or an eighth of its size
            return _squashed(image, size)
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{path} (over the limit of {MOST_PIXELS // 10**6} megapixels)") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{path} (not an image, or damaged)") from None
    except Exception as error:  # decoders raise anything from EOFError to SyntaxError on a damaged file
        raise UnreadableImage(f"{path} ({getattr(error, 'strerror', None) or first_line(error)})") from error


def as_pixels(picture: Picture, size: int) -> Tensor:
    """Any one picture as (3, size, size) bytes.

    Arrays and tensors are (H, W), (H, W, channels) or (channels, H, W), of bytes or of floats in [0, 1].
    """
    if isinstance(picture, str | os.PathLike):
        return read_image(picture, size)
    if not isinstance(picture, Image.Image):
        picture = _from_array(picture)
    return _squashed(picture, size)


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


@cache
def _prepare_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()
    # Pillow's own guard, which is global, would refuse a 200-megapixel phone photograph.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def _open(path: str | os.PathLike[str]) -> Image.Image:
    _prepare_pillow()
    return Image.open(path, formats=FORMATS)


def _from_array(picture: np.ndarray | Tensor) -> Image.Image:
    is_tensor = isinstance(picture, Tensor)
    pixels = picture.detach().cpu() if isinstance(picture, Tensor) else torch.from_numpy(np.array(picture))
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and (is_tensor or pixels.shape[2] not in (1, 3, 4)):
        pixels = pixels.permute(1, 2, 0)
    if not pixels.numel() or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise PatchNetError(f"An image must be (H, W), (H, W, 3) or (3, H, W), not {tuple(picture.shape)}.")
    check_range(pixels)
    if pixels.is_floating_point():
        pixels = (pixels.float() * 255).round().clamp(0, 255).byte()
    elif pixels.dtype == torch.uint16:
        pixels = (pixels.float() / 257).round().byte()
    elif pixels.dtype != torch.uint8:
        raise PatchNetError(f"An image must hold uint8, uint16 or floats in [0, 1], not {picture.dtype}.")
    return Image.fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).contiguous().numpy())


def _squashed(image: Image.Image, size: int) -> Tensor:
    profile = image.info.get("icc_profile")
    image = _opaque_bytes(ImageOps.exif_transpose(image))
    image = image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3.0)
    if profile and image.mode in ("RGB", "CMYK"):
        image = _in_srgb(image, profile)
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1).contiguous()


def _opaque_bytes(image: Image.Image) -> Image.Image:
    """Eight bits a channel, over white where it is transparent."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        values = np.asarray(image, dtype=np.float32)
        peak = 65535 if image.mode.startswith("I;16") else next((p for p in (1, 255) if values.max() <= p), 65535)
        return Image.fromarray((values * (255 / peak)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):  # viewers ignore a broken profile too
        return image
