"""From an image file to 8-bit colour.

Features record the rule that they were read by. Rule 1 is kept for the caches and models that were made with it.
"""

import contextlib
import functools
import io
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from icon_core.errors import LIMITS, IconError, check_limit
from icon_pipeline.datasets import deep_images
from icon_pipeline.datasets.profiles import in_srgb
from icon_pipeline.environment.extras import require
from icon_pipeline.storage.digests import key_of, key_of_file
from icon_pipeline.storage.pointers import POINTER, POINTER_HEAD

ImageAtHand = str | bytes | NDArray[np.uint8]
"""A file's path, a file's bytes, or pixels (height, width, channels)."""

RawImage = ImageAtHand | Callable[[], ImageAtHand]
"""Or a function that fetches one, so that a dataset object is not held in memory."""

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1")
LEAST_OVERSAMPLING = 1.5  # what a reduced JPEG keeps of the backbone's side, so that the resize still filters it
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own pixel limit applies instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(IconError):
    pass


def as_text(name: str) -> str:
    """A file name that may hold bytes of any encoding, as valid Unicode."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def at_hand(raw: RawImage) -> ImageAtHand:
    return raw() if callable(raw) else raw


def content_key(raw: RawImage) -> int:
    """Of every byte. All files that cannot be read have one key."""
    image = at_hand(raw)
    if not isinstance(image, str):
        return key_of(image)
    try:
        return key_of_file(Path(image)) if Path(image).is_file() else key_of(b"")
    except (OSError, ValueError):
        return key_of(b"")


def begins_as_an_image(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(12)[4:] in HEIC_BRANDS or bool(Image.open(file, formats=pillow_formats()))
    except Exception:  # Pillow's parsers raise many kinds.
        return False


def is_reducible(raw: RawImage, side: int) -> bool:
    """Whether it is a JPEG that `read_image` can decode at half its size or less, for that short side."""
    raw = at_hand(raw)
    if isinstance(raw, np.ndarray) or (isinstance(raw, str) and not Path(raw).is_file()):
        return False
    try:
        with Image.open(io.BytesIO(raw) if isinstance(raw, bytes) else raw, formats=["JPEG"]) as image:
            return min(image.size) >= 2 * math.ceil(LEAST_OVERSAMPLING * side)
    except (OSError, Image.DecompressionBombError):
        return False


def read_image(raw: RawImage, rule: int = 2, reduced_for: int | None = None) -> Image.Image:
    """The image upright with 8 bits a channel: RGBA if it has transparency, otherwise RGB.

    With `reduced_for`, a JPEG may be decoded at a fraction of its size that still serves for that short side.
    """
    raw = at_hand(raw)
    if isinstance(raw, np.ndarray):
        return eight_bit_colour(Image.fromarray(raw), rule)
    if isinstance(raw, str) and not Path(raw).is_file():
        raise UnreadableImage("missing, or not a regular file")
    try:
        with io.BytesIO(raw) if isinstance(raw, bytes) else Path(raw).open("rb") as file:
            head = file.read(32)
            if head.startswith(POINTER_HEAD):
                raise UnreadableImage(POINTER)
            if head[4:12] in HEIC_BRANDS:
                _enable_heic()
            if rule > 1 and (deep := deep_images.read(file, head)):
                return eight_bit_colour(_turned(deep.image, deep.orientation), rule)
            # Opened by its path, a rotated TIFF can come out scrambled, and rule 1 opened it so.
            return _read_with_pillow(raw if rule == 1 and isinstance(raw, str) else file, rule, reduced_for)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has too many pixels; the limit is {LIMITS['pixels']:,}") from None
    except Exception as error:  # the decoders raise many kinds
        raise UnreadableImage(str(error).rstrip(".") or type(error).__name__) from error


def upright(image: Image.Image) -> Image.Image:
    """Only the orientation is read from EXIF, and a block that cannot be parsed has none."""
    image.load()
    with contextlib.suppress(Exception):
        return _turned(image, image.getexif().get(ExifTags.Base.Orientation, 1))
    return image


def eight_bit_colour(image: Image.Image, rule: int = 2) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        levels = deep_images.levels_by_rule_1(values, image.mode == "F") if rule == 1 else deep_images.levels(values)
        image = Image.fromarray(levels)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if rule > 1 and (profile := image.info.get("icc_profile")):
        return in_srgb(image, profile, mode)
    return image if image.mode == mode else image.convert(mode)


def flatten(image: Image.Image, background: tuple[int, int, int] = (255, 255, 255)) -> Image.Image:
    """RGB, with whatever is transparent painted over."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _read_with_pillow(file: str | BinaryIO, rule: int, reduced_for: int | None) -> Image.Image:
    with Image.open(file, formats=pillow_formats()) as image:
        check_limit("pixels", image.width * image.height, "it")
        if reduced_for:
            image.draft(None, (math.ceil(LEAST_OVERSAMPLING * reduced_for),) * 2)
        return eight_bit_colour(upright(image), rule)


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def pillow_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@functools.cache
def _enable_heic() -> None:
    require("heic", "A HEIC photo")
    from pillow_heif import register_heif_opener

    register_heif_opener()
