import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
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


def spoiled(values, value):
    values[3, 5] = value
    return values


DEEP = {
    "bytes in 16 bits": lambda x: x.astype(np.uint16),
    "10 bits": lambda x: (x * (1023 / 255)).round().astype(np.uint16),
    "12 bits": lambda x: (x * (4095 / 255)).round().astype(np.uint16),
    "12 bits, a hot pixel": lambda x: spoiled((x * (4095 / 255)).round().astype(np.uint16), 65535),
    "14 bits": lambda x: (x * (16383 / 255)).round().astype(np.uint16),
    "16 bits": lambda x: (x * 256 + 9).astype(np.uint16),
    "signed, whole range": lambda x: (x * 257 - 32768).astype(np.int16),
    "signed, upper half": lambda x: (x * 128).astype(np.int16),
    "signed, no data": lambda x: spoiled((x * 16).astype(np.int16), -9999),
    "signed bytes": lambda x: (x - 128).astype(np.int8),
    "32 bits": lambda x: (x * 0x01010101).astype(np.uint32),
    "floats": lambda x: (x / 255).astype(np.float32),
    "floats, a NaN": lambda x: spoiled((x / 255).astype(np.float32), np.nan),
    "floats, past white": lambda x: spoiled(x / 255, 1.02),
    "floats to 255": lambda x: spoiled(x.astype(np.float32), 258),
    "floats about zero": lambda x: (x / 127.5 - 1).astype(np.float32),
}


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("twin", [CLEAN, ImageOps.grayscale(CLEAN)], ids=["colour", "grey"])
def test_deep_samples_fill_the_range_from_black_to_white(tmp_path, kind, twin):
    samples = DEEP[kind](np.asarray(twin).astype(np.int64))
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb" if twin.mode == "RGB" else None, compression="lzw")
    if samples.dtype == np.uint16:
        (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
        assert (as_pixels(samples, 64).float() - as_pixels(twin, 64)).abs().mean() < 1
    assert max(distance(path, twin) for path in tmp_path.iterdir()) < 1


def test_a_dark_photograph_in_16_bits_stays_dark(tmp_path):
    dark = np.asarray(CLEAN) // 20
    tifffile.imwrite(tmp_path / "a.tif", dark.astype(np.uint16) * 257)
    assert distance(tmp_path / "a.tif", dark) == 0


def test_tiff_tags_say_what_deep_samples_mean(tmp_path):
    grey, colour = (np.asarray(image).astype(np.uint16) * 257 for image in (ImageOps.grayscale(CLEAN), CLEAN))
    tifffile.imwrite(tmp_path / "white.tif", 65535 - grey, photometric="miniswhite")
    assert distance(tmp_path / "white.tif", ImageOps.grayscale(CLEAN)) == 0
    tifffile.imwrite(tmp_path / "planes.tif", colour.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "turned.tif", np.rot90(colour), extratags=[(274, "H", 1, 6)])
    more = {"photometric": "rgb", "planarconfig": "contig", "extrasamples": ["unspecified"] * 2}
    tifffile.imwrite(tmp_path / "more.tif", np.dstack([colour, grey, grey]), **more)
    assert [distance(tmp_path / f"{name}.tif", CLEAN) for name in ("planes", "turned", "more")] == [0, 0, 0]


def test_what_cannot_be_read_gives_its_true_cause(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.ones((9, 9, 13), np.uint16), photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(UnreadableImage, match="13 bands"):
        read_image(tmp_path / "a.tif", 64)
    translucent = CLEAN.copy()
    translucent.putalpha(200)
    translucent.save(tmp_path / "a.avif")
    content = (tmp_path / "a.avif").read_bytes()
    place = content.index(b"auxl") + 8  # the item that the alpha plane belongs to, which some encoders write as 0
    (tmp_path / "a.avif").write_bytes(content[:place] + bytes(2) + content[place + 2 :])
    with pytest.raises(UnreadableImage, match="AVIF file that libavif cannot parse"):
        read_image(tmp_path / "a.avif", 64)


@pytest.mark.parametrize("tag", [0x011A, 0x0128], ids=["resolution", "unit"])
def test_a_number_stored_as_text_does_not_hide_the_orientation(tmp_path, tag):
    fields = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4sI", tag, 2, 3, b"72", 0)
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + fields)
    assert distance(tmp_path / "a.jpg", CLEAN) < 4


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_exif_that_cannot_be_parsed_is_ignored(tmp_path, suffix):
    CLEAN.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0not a directory")
    assert distance(tmp_path / f"a.{suffix}", CLEAN) < 4


def test_raw_files_beside_a_photograph_are_passed_over(tmp_path):
    for suffix in ("jpg", "NRW", "SR2", "3FR", "iiq", "erf"):
        CLEAN.save(tmp_path / f"a.{suffix}", "TIFF")
    tifffile.imwrite(tmp_path / "a.newraw", np.asarray(CLEAN), subfiletype=1)
    assert [path.name for path in find_images(tmp_path)] == ["a.jpg"]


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
