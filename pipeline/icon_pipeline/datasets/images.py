"""Finding and decoding image files."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from icon_core.errors import IconError
from icon_core.limits import LIMITS, check_limit
from icon_pipeline.storage.digests import key_of

ImageAtHand = str | bytes | NDArray[np.uint8]
"""A file's path, a file's bytes, or pixels (height, width, channels)."""

RawImage = ImageAtHand | Callable[[], ImageAtHand]
"""Or a function that fetches one, so that a dataset object is not held in memory."""

# HEIC and JPEG XL are listed so that they are reported as unreadable instead of being passed over.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"),
)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__", "lost+found"}

# Our own pixel limit applies instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(IconError):
    pass


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in LITTER


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_litter(entry.name))


def find_images(folder: Path, ancestors: tuple[Path, ...] = ()) -> list[str]:
    """The image files at any depth under `folder`, by name. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return []
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            found += find_images(Path(entry.path), (*ancestors, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            found.append(entry.path)
    return found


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
        return key_of(Path(image).read_bytes() if Path(image).is_file() else b"")
    except (OSError, ValueError):
        return key_of(b"")


def read_image(raw: RawImage) -> Image.Image:
    """The image upright with 8 bits a channel: RGBA if it has transparency, otherwise RGB."""
    raw = at_hand(raw)
    if isinstance(raw, np.ndarray):
        return eight_bit_colour(Image.fromarray(raw))
    if isinstance(raw, str) and not Path(raw).is_file():
        raise UnreadableImage("missing, or not a regular file")
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with Image.open(io.BytesIO(raw) if isinstance(raw, bytes) else raw, formats=formats) as image:
            check_limit("pixels", image.width * image.height, "it")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return eight_bit_colour(image)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has too many pixels; the limit is {LIMITS['pixels']:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnreadableImage(str(error).rstrip(".") or type(error).__name__) from error


def eight_bit_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def flatten(image: Image.Image, background: tuple[int, int, int] = (255, 255, 255)) -> Image.Image:
    """RGB, with whatever is transparent painted over."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
