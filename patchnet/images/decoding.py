"""A file, a PIL image or an array as an upright sRGB photograph."""

import io
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from patchnet.errors import PatchNetError, first_line
from patchnet.images.levels import as_bytes, check_range

MOST_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
UPRIGHT = {  # by EXIF orientation
    "2": Image.Transpose.FLIP_LEFT_RIGHT,
    "3": Image.Transpose.ROTATE_180,
    "4": Image.Transpose.FLIP_TOP_BOTTOM,
    "5": Image.Transpose.TRANSPOSE,
    "6": Image.Transpose.ROTATE_270,
    "7": Image.Transpose.TRANSVERSE,
    "8": Image.Transpose.ROTATE_90,
}

Picture = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class UnreadableImage(PatchNetError):
    """A file that should be a photograph and cannot be decoded."""


def read_image(path: str | os.PathLike[str], size: int) -> Tensor:
    """The upright photograph in sRGB, squashed to (3, size, size) bytes."""
    return as_pixels(path, size)


def as_pixels(picture: Picture, size: int) -> Tensor:
    """Any one picture as (3, size, size) bytes."""
    # NumPy copies in this thread, where torch would start a pool of its own in each decoding thread.
    return torch.from_numpy(np.asarray(photograph(picture, size)).transpose(2, 0, 1).copy())


def photograph(picture: Picture, size: int, squash: bool = True) -> Image.Image:
    """Any one picture in RGB, squashed to a square or else in its own shape with a longer side of `size`.

    Arrays and tensors are (H, W), (H, W, channels) or (channels, H, W), of bytes or of floats in [0, 1].
    """
    if not isinstance(picture, str | os.PathLike):
        return _finished(picture if isinstance(picture, Image.Image) else _from_array(picture), size, squash)
    try:
        with _from_file(Path(picture)) as image:
            image.draft(None, (size, size))  # a JPEG then decodes at a half, a quarter or an eighth of its size
            return _finished(image, size, squash)
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{picture} (over the limit of {MOST_PIXELS // 10**6} megapixels)") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{picture} (not an image, or damaged)") from None
    except Exception as error:  # decoders raise anything from EOFError to SyntaxError on a damaged file
        raise UnreadableImage(f"{picture} ({getattr(error, 'strerror', None) or first_line(error)})") from error


def open_image(path: Path) -> Image.Image:
    _prepare_pillow()
    return Image.open(path, formats=FORMATS)


@cache
def _prepare_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()
    # Pillow's own guard, which is global, would refuse a 200-megapixel phone photograph.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def _from_file(path: Path) -> Image.Image:
    """Pillow keeps only the high byte of a colour sample, so deeper TIFF and PNG files go to other decoders."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[:4] in TIFF_STARTS and (deep := _deep_tiff(path)):
        return deep
    try:
        image = open_image(path)
    except Image.UnidentifiedImageError:
        if start[4:8] == b"ftyp" and b"avif" in start:
            raise ValueError("an AVIF file that libavif cannot parse; save it again as PNG or JPEG") from None
        raise
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    if image.format != "PNG" or start[24] != 16:  # the header's bit depth
        return image
    import imagecodecs

    with image:
        return _from_samples(imagecodecs.png_decode(path.read_bytes()), image.info)


def _deep_tiff(path: Path) -> Image.Image | None:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page, kinds = tiff.pages.first, tifffile.PHOTOMETRIC
        colours = {kinds.MINISBLACK: 1, kinds.MINISWHITE: 1, kinds.RGB: 3}.get(kinds(page.photometric))
        has_alpha = page.extrasamples[:1] in ((1,), (2,))
        if colours == 1 and page.samplesperpixel == 3:  # three bands without a stated meaning
            colours = 3
        if colours == 1 and page.samplesperpixel > 1 + has_alpha:
            raise ValueError(
                f"a TIFF of {page.samplesperpixel} bands, none marked as red, green or blue; save it as RGB"
            )
        is_plain = (
            page.bitspersample <= 8 and page.sampleformat == 1 and page.samplesperpixel == (colours or 0) + has_alpha
        )
        if colours is None or (is_plain and (colours == 1 or page.photometric == kinds.RGB)):
            return None
        if page.size > 4 * MOST_PIXELS or page.imagewidth * page.imagelength > MOST_PIXELS:
            raise Image.DecompressionBombError
        samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        info = {"icc_profile": page.iccprofile, "orientation": int(page.tags.valueof("Orientation", 1))}
        return _from_samples(samples[..., : colours + has_alpha], info, page.photometric == kinds.MINISWHITE)


def _from_samples(samples: np.ndarray, info: dict, inverted: bool = False) -> Image.Image:
    """(H, W) or (H, W, channels) of any type. A second or fourth channel is alpha, which has its own range."""
    samples = np.atleast_3d(samples)
    colours = as_bytes(samples[..., : 1 if samples.shape[2] < 3 else 3])
    parts = [255 - colours if inverted else colours]
    pixels = np.dstack(parts + ([as_bytes(samples[..., -1])] if samples.shape[2] % 2 == 0 else []))
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.info.update({key: value for key, value in info.items() if key != "transparency"})
    return image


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
    elif pixels.dtype not in (torch.uint8, torch.uint16):
        raise PatchNetError(f"An image must hold uint8, uint16 or floats in [0, 1], not {picture.dtype}.")
    return _from_samples(pixels.numpy(), {})


def _finished(image: Image.Image, size: int, squash: bool) -> Image.Image:
    image.load()
    profile, turn = image.info.get("icc_profile"), UPRIGHT.get(str(_orientation(image)))
    image = _opaque_bytes(image if turn is None else image.transpose(turn))
    shape = [size if squash else max(1, round(size * side / max(image.size))) for side in image.size]
    image = image.resize((shape[0], shape[1]), Image.Resampling.BICUBIC, reducing_gap=3.0)
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a broken profile too
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image.convert("RGB")


def _orientation(image: Image.Image) -> object:
    """Only this one tag is read. `ImageOps.exif_transpose` writes all the others back, and fails on an odd one."""
    try:
        return image.info.get("orientation") or image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers ignore EXIF data that they cannot parse
        return None


def _opaque_bytes(image: Image.Image) -> Image.Image:
    """Eight bits a channel, over white where it is transparent."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        return Image.fromarray(as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
