"""Finding, decoding and recognising photographs. Training and prediction share this one decoder."""

from patchnet.images.decoding import Picture, UnreadableImage, as_pixels, read_image
from patchnet.images.finding import entries, find_images, is_image
from patchnet.images.levels import check_range, unit_range

__all__ = [
    "Picture",
    "UnreadableImage",
    "as_pixels",
    "check_range",
    "entries",
    "find_images",
    "is_image",
    "read_image",
    "unit_range",
]
