import io
import os
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms

from icon_pipeline.data.folders import find_images
from icon_pipeline.data.images import UnreadableImage, flatten, read_image
from icon_pipeline.description import Preprocessing
from icon_pipeline.encode.pixels import fit
from samples import picture

RED = Image.new("RGB", (8, 6), (200, 0, 0))
RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))


@pytest.mark.parametrize(
    ("name", "image", "file_format", "colour"),
    [
        ("png.JPEG", RED, "PNG", (200, 0, 0)),
        ("cmyk.jpg", RED.convert("CMYK"), "JPEG", (200, 0, 0)),
        ("grey.png", Image.new("L", (8, 6), 90), "PNG", (90, 90, 90)),
        ("palette.gif", RED.quantize(), "GIF", (200, 0, 0)),
        ("deep.png", Image.fromarray(np.full((6, 8), 100 * 257, dtype=np.uint16)), "PNG", (100, 100, 100)),
        ("float.tif", Image.new("F", (8, 6), 0.5), "TIFF", (128, 128, 128)),
        ("hidden.png", Image.new("RGBA", (8, 6), (200, 0, 0, 0)), "PNG", (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 6), (0, 128)), "PNG", (127, 127, 127)),
        ("web.webp", RED, "WEBP", (200, 0, 0)),
        ("bare", RED, "JPEG", (200, 0, 0)),
        ("stereo.mpo", RED, "JPEG", (200, 0, 0)),
    ],
)
def test_ordinary_files_read_right(name, image, file_format, colour):
    image.save(name, file_format)
    assert find_images(Path()) == [f"./{name}"]
    assert flatten(read_image(name)).getpixel((3, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        *((0, 2**bits - 1, "uint16") for bits in (8, 10, 12, 14, 16)),
        *((-1024, 3071, "int16"), (-128, 127, "int8"), (0, 10**6, "int32"), (30_000, 30_500, "uint16")),
        *((0, 1, "float32"), (0, 1.01, "float32"), (-1, 1, "float32"), (0, 255, "float64"), (0, 1e-3, "float32")),
    ],
)
def test_deep_images_keep_their_contrast(low, high, kind, bands):
    values = np.dstack([low + (high - low) * RAMP] * bands).squeeze().astype(kind)
    tifffile.imwrite("deep.tif", values, photometric="rgb" if bands == 3 else "minisblack")
    for image in ["deep.tif", *([bytes(imagecodecs.png_encode(values))] if kind == "uint16" else [])]:
        np.testing.assert_allclose(np.asarray(read_image(image))[..., 1], 255 * RAMP, atol=1.5)


def test_a_dim_image_stays_dim_and_a_hot_pixel_darkens_nothing():
    values = (2047 * 0.75 * RAMP).astype(np.uint16)
    values[0, 0] = 65_535
    tifffile.imwrite("deep.tif", values)
    assert read_image("deep.tif").getpixel((63, 9)) == (96, 96, 96)


@pytest.mark.parametrize("kind", ["uint8", "uint16"])
def test_tiffs_that_are_turned_or_have_white_as_zero(kind):
    values = (np.iinfo(kind).max * RAMP).astype(kind)
    tifffile.imwrite("turned.tif", values, extratags=[(274, "H", 1, 6)])
    tifffile.imwrite("negative.tif", values, photometric="miniswhite")
    for name, expected in (("turned.tif", RAMP.T), ("negative.tif", 1 - RAMP)):
        for image in (name, Path(name).read_bytes()):
            np.testing.assert_allclose(np.asarray(read_image(image))[..., 0], 255 * expected, atol=1.5)


def test_a_colour_profile_is_applied_unless_it_is_damaged():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    swapped = bytearray(profile)
    swapped[red], swapped[blue] = swapped[blue], swapped[red]
    for content, colour in ((bytes(swapped), (0, 0, 200)), (profile, (200, 0, 0)), (profile[:99], (200, 0, 0))):
        RED.save("profiled.png", icc_profile=content)
        assert read_image("profiled.png").getpixel((3, 3)) == pytest.approx(colour, abs=3)


def test_odd_exif_costs_no_photo():
    RED.save("unparsable.png", exif=b"Exif\0\0" + bytes(12))
    assert read_image("unparsable.png").size == (8, 6)
    turned, negative_resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHII", 282, 10, 1, 38)
    block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + negative_resolution + struct.pack("<Iii", 0, -1, 0)
    RED.save("odd.jpg", exif=block)
    assert read_image("odd.jpg").size == (6, 8)


def test_heic_is_found_by_its_content():
    pillow_heif.from_pillow(RED.resize((64, 48))).save(content := io.BytesIO())
    Path("IMG_0001").write_bytes(content.getvalue())
    (found,) = find_images(Path())
    assert read_image(found).getpixel((3, 3)) == pytest.approx((200, 0, 0), abs=4)


def test_exif_rotation():
    upright, exif = picture((9, 99, 200)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    assert np.array_equal(read_image("turned.png"), upright)


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    RED.save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImage, match="limit is 150,000,000"):
        read_image(bytes(content))


def test_broken_files():
    picture((1, 2, 3), size=(200, 200)).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:2000])
    Path("empty.jpg").touch()
    os.mkfifo("pipe.jpg")
    for name, cause in (("cut.jpg", "truncated"), ("empty.jpg", "not an image"), ("pipe.jpg", "regular file")):
        with pytest.raises(UnreadableImage, match=cause):
            read_image(name)


def test_litter_and_circular_links_are_passed_over():
    for name in ("a/x.png", "a/._x.png", "a/Thumbs.db", "a/__MACOSX/x.png", "a/.cache/x.png", "a/deep/x.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("a/deep/loop").symlink_to("..")
    assert find_images(Path("a")) == ["a/deep/x.png", "a/x.png"]


def test_a_sliver_is_cropped_before_it_is_enlarged():
    fitted = fit(
        Image.new("RGB", (1, 3_000_000), "red"), Preprocessing(size=224, interpolation="bicubic", mean=(), std=())
    )
    assert (fitted.size, fitted.getpixel((9, 9))) == ((224, 224), (255, 0, 0))
