import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from icon_pipeline.datasets.images import UnreadableImage, flatten, read_image
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.encoding.pixels import fit
from icon_pipeline.schema.features import Preprocessing
from samples import picture

RED = Image.new("RGB", (8, 6), (200, 0, 0))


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
    ],
)
def test_ordinary_files_read_right(name, image, file_format, colour):
    image.save(name, file_format)
    assert find_images(Path()) == [f"./{name}"]
    assert flatten(read_image(name)).getpixel((3, 3)) == pytest.approx(colour, abs=3)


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
