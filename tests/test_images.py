import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps

from datamodules.scenes import draw_scene
from patchnet import PatchNetError
from patchnet.images import UnreadableImage, as_pixels, find_images, read_image

pillow_heif.register_heif_opener()
CLEAN = draw_scene("park", 0).image.resize((160, 120))
UNDO = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}
UNDO[8] = "ROTATE_270"


def distance(path, twin):
    return float((read_image(path, 64).float() - as_pixels(twin, 64)).abs().mean())


@pytest.mark.parametrize("orientation", UNDO)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {} if suffix == "tiff" else {"quality": 95}
    CLEAN.transpose(Image.Transpose[UNDO[orientation]]).save(tmp_path / f"a.{suffix}", exif=exif.tobytes(), **quality)
    assert distance(tmp_path / f"a.{suffix}", CLEAN) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
@pytest.mark.parametrize("name", ["photo.JPG", "été [1] (copy).png", "no extension", "photo.txt"])
def test_any_format_under_any_name(tmp_path, kind, name):
    CLEAN.save(tmp_path / name, kind)
    assert list(find_images(tmp_path)) == [tmp_path / name]
    assert distance(tmp_path / name, CLEAN) < 4


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tiff"), ("CMYK", "jpg")]
)
def test_pixel_modes(tmp_path, mode, suffix):
    (CLEAN.quantize() if mode == "P" else CLEAN.convert(mode)).save(tmp_path / f"a.{suffix}")
    assert distance(tmp_path / f"a.{suffix}", ImageOps.grayscale(CLEAN) if mode[0] == "L" else CLEAN) < 3


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits(tmp_path, suffix):
    grey = ImageOps.grayscale(CLEAN)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert distance(tmp_path / f"a.{suffix}", grey) == 0


def test_transparency_shows_white_whatever_lies_under_it():
    assert as_pixels(Image.new("RGBA", (9, 9), (200, 0, 0, 0)), 8).min() == 255


def test_arrays_and_tensors_equal_their_image():
    array = np.array(CLEAN)
    for picture in (array, array / 255, torch.from_numpy(array).permute(2, 0, 1) / 255):
        assert torch.equal(as_pixels(picture, 64), as_pixels(CLEAN, 64))
    with pytest.raises(PatchNetError, match=r"\[0, 1\]"):
        as_pixels(array.astype(float), 64)


def test_litter_is_passed_over_and_links_are_followed_once(tmp_path):
    for name in (
        "a/real.png",
        "a/.hidden.png",
        "a/.trash/b.png",
        "a/__MACOSX/b.png",
        "a/@eaDir/b.png",
        "a/b.THM",
        "b/linked.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        CLEAN.save(tmp_path / name, "PNG")
    for name in ("Thumbs.db", "desktop.ini", "IMG_1.AAE", "._real.png", "real.png.json"):
        (tmp_path / "a" / name).write_text("not a picture")
    (tmp_path / "a/IMG_1.MOV").write_bytes(b"\0\0\0\x14ftypqt  \0\0\0\0qt  ")
    (tmp_path / "a/IMG_2.mp4").write_bytes(b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom")
    (tmp_path / "a/link").symlink_to(tmp_path / "b")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    assert [path.name for path in find_images(tmp_path / "a")] == ["linked.png", "real.png"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_cut_off_file_is_named(tmp_path, suffix, kept):
    CLEAN.save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=path.name):
        read_image(path, 64)


def test_two_hundred_megapixels_work(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "large.jpg")
    assert read_image(tmp_path / "large.jpg", 64).unique().tolist() == [90]


@pytest.mark.parametrize("side", [18_000, 90_000])
def test_more_are_refused_from_the_header(tmp_path, side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(UnreadableImage, match="300 megapixels"):
        read_image(tmp_path / "huge.png", 64)
