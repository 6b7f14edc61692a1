"""From an image file to 8-bit colour."""

import functools
import importlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from icon_core.errors import LIMITS, IconError, check_limit
from icon_pipeline.digests import as_int64, digest, file_digest
from icon_pipeline.environment import cause_of, require
from icon_pipeline.io import LFS_POINTER, LFS_POINTER_HEAD

ImageAtHand = str | bytes | NDArray[np.uint8]
"""A file's path, a file's bytes, or pixels (height, width, channels)."""
RawImage = ImageAtHand | Callable[[], ImageAtHand]
"""Or a function that fetches one, so that a dataset is not held in memory."""

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1")
TIFF_HEADS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
DICOM_MARK = slice(128, 132)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)
UNREADABLE = as_int64(digest(b""))  # the digest of every file that cannot be opened
LEAST_OVERSAMPLING = 1.5  # what a reduced JPEG keeps of the backbone's side, so that the resize still filters it
FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
LEAST_CONTRAST = 1 / 8  # of a full scale
LEAST_SHARED_CONTRAST = 1 / 2
ODD_IMAGES = 0.01
OUTLIERS = 0.001  # at each end, so that a hot pixel does not darken the rest
VALUES_SAMPLED = 2**20
PICTURE_SIDE = 224  # in a page

# Our own pixel limit applies instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(IconError):
    pass


@dataclass
class Levels:
    """Which values of an image of more than 8 bits become black and white. By default each image has its own."""

    black: float | None = None  # None beside a `white` is 0, and leaves floats of up to 1 or 255 as they are
    white: float | None = None
    seen: list[tuple[float, float]] = field(default_factory=list)  # the own range of each image so far

    def eight_bits(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        low = self.black or 0
        if (high := self.white) is None:
            self.seen.append(_range_of(values))
            low, high = _scale_for(*self.seen[-1], LEAST_CONTRAST)
        elif self.black is None and values.dtype.kind == "f":
            high = next((scale for scale in FULL_SCALES[:2] if np.nan_to_num(values).max() <= scale), high)
        scaled = np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low)))
        return np.asarray(scaled.clip(0, 255).round(), np.uint8)

    def shared(self) -> tuple[float, float] | None:
        """Black and white for all the images seen, but for the odd one."""
        if not self.seen:
            return None
        lows, highs = np.transpose(self.seen)
        low = float(np.quantile(lows, ODD_IMAGES, method="lower"))
        return _scale_for(low, float(np.quantile(highs, 1 - ODD_IMAGES, method="higher")), LEAST_SHARED_CONTRAST)


class ImageHeader(NamedTuple):
    size: tuple[int, int]
    format: str | None = None
    part_read: str | None = None  # if not all of the file is


def at_hand(raw: RawImage) -> ImageAtHand:
    return raw() if callable(raw) else raw


def image_digest(raw: RawImage) -> int:
    """Of every byte."""
    if not isinstance(image := at_hand(raw), str):
        return as_int64(digest(image))
    with suppress(OSError, ValueError):
        return as_int64(file_digest(Path(image))) if Path(image).is_file() else UNREADABLE
    return UNREADABLE


def picture_digest(raw: RawImage) -> int:
    """Of how many pixels have each colour, which no change to a file's metadata moves. 0 if it cannot be read."""
    with suppress(UnreadableImage):
        return as_int64(digest(read_image(raw, colour_profiles=False).histogram()))
    return 0


def read_image(
    raw: RawImage, reduced_for: int | None = None, levels: Levels | None = None, colour_profiles: bool = True
) -> Image.Image:
    """The image upright with 8 bits a channel: RGBA if it has transparency, otherwise RGB.

    With `reduced_for`, a JPEG may be decoded at a fraction of its size that still serves for that short side.
    The others are as in `Preprocessing`.
    """
    if isinstance(raw := at_hand(raw), np.ndarray):
        return eight_bit_colour(Image.fromarray(raw))
    levels = levels or Levels()
    try:
        with _opened(raw) as (file, head):
            # Pillow keeps only the high byte of deep colour, which is right only where white is 65,535.
            deep = None if levels == Levels(None, FULL_SCALES[-1]) else _read_deep(file, head, levels)
            image = deep or Image.open(file, formats=_pillow_formats())
            check_limit("pixels", image.width * image.height, "it")
            if reduced_for:
                image.draft(None, (math.ceil(LEAST_OVERSAMPLING * reduced_for),) * 2)
            return eight_bit_colour(turned_upright(image), levels, colour_profiles)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has too many pixels; the limit is {LIMITS['pixels']:,}") from None
    except Exception as error:  # the decoders raise many kinds
        raise UnreadableImage(cause_of(error)) from error


def read_header(raw: RawImage) -> ImageHeader | None:
    """Without decoding. None for what is no image."""
    if isinstance(raw := at_hand(raw), np.ndarray):
        return ImageHeader((raw.shape[1], raw.shape[0]))
    with suppress(Exception), _opened(raw) as (file, head):  # the parsers raise many kinds
        if head[DICOM_MARK] == b"DICM":
            tags = importlib.import_module("pydicom").dcmread(file, stop_before_pixels=True)
            frames = int(tags.get("NumberOfFrames") or 1)
            return ImageHeader((tags.Columns, tags.Rows), "DICOM", _first_of(frames))
        if head.startswith(TIFF_HEADS):
            return _tiff_header(file)
        image = Image.open(file, formats=_pillow_formats())
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's further ones are previews
        return ImageHeader(image.size, image.format, _first_of(frames))
    return None


def _first_of(frames: int) -> str | None:
    return f"the first of {frames:,} frames" if frames > 1 else None


def is_an_image(path: str) -> bool:
    """By its content. Without the decoder for HEIC or DICOM such a file counts too, so that it is reported."""
    with suppress(OSError):
        if Path(path).is_file():  # opening a pipe would wait for ever
            with Path(path).open("rb") as file:
                head = file.read(DICOM_MARK.stop)
            return head[4:12] in HEIC_BRANDS or head[DICOM_MARK] == b"DICM" or bool(read_header(path))
    return False


def is_reducible(raw: RawImage, side: int) -> bool:
    """Whether it is a JPEG that `read_image` can decode at half its size or less, for that short side."""
    header = read_header(raw)
    return bool(header and header.format in ("JPEG", "MPO") and min(header.size) >= 2 * LEAST_OVERSAMPLING * side)


def turned_upright(image: Image.Image) -> Image.Image:
    """In place."""
    image.load()
    with suppress(Exception):  # an EXIF block that cannot be parsed, or written again, costs no photo
        ImageOps.exif_transpose(image, in_place=True)
    return image


def eight_bit_colour(image: Image.Image, levels: Levels | None = None, colour_profiles: bool = True) -> Image.Image:
    """A profile that is damaged, or is for other channels, is ignored, as browsers do."""
    if image.mode.startswith("I") or image.mode == "F":
        image = Image.fromarray((levels or Levels()).eight_bits(np.asarray(image)))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    channels = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    profile = colour_profiles and image.info.get("icc_profile")
    if not (profile and (transform := _to_srgb(profile, channels))):
        return image if image.mode == mode else image.convert(mode)
    converted = transform.apply(image.convert(channels))
    if mode == "RGBA":
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def flatten(image: Image.Image, ground: str | None = None) -> Image.Image:
    """RGB, with whatever is transparent painted in that colour, or else white."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, ground or "white"), image).convert("RGB")


def thumbnail(path: str, expected_digest: int, side: int = PICTURE_SIDE) -> bytes | None:
    """The whole image as a JPEG, no longer than `side`. None if the file is gone, or is no longer that image."""
    with suppress(UnreadableImage):
        if image_digest(path) == expected_digest:
            image = flatten(read_image(path, reduced_for=side))
            image.thumbnail((side, side))
            image.save(jpeg := io.BytesIO(), "JPEG", quality=75)
            return jpeg.getvalue()
    return None


@contextmanager
def _opened(raw: str | bytes) -> Iterator[tuple[BinaryIO, bytes]]:
    """The file and its first bytes. Opened by its path, Pillow can scramble a rotated TIFF."""
    if isinstance(raw, str) and not Path(raw).is_file():
        raise UnreadableImage("missing, or not a regular file")
    with io.BytesIO(raw) if isinstance(raw, bytes) else Path(raw).open("rb") as file:
        head = file.read(DICOM_MARK.stop)
        if head.startswith(LFS_POINTER_HEAD):
            raise UnreadableImage(LFS_POINTER)
        if head[4:12] in HEIC_BRANDS:
            require("heic", "A HEIC photo")
            importlib.import_module("pillow_heif").register_heif_opener()
        file.seek(0)
        yield file, head


def _pillow_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, channels: str) -> ImageCms.ImageCmsTransform | None:
    """None where it would change nothing, which a profile's name does not tell."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), channels, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], dtype=np.uint8)).convert(channels)
    changes = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(changes).max() > 1 else None


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    sample = values.ravel()[:: values.size // VALUES_SAMPLED | 1]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0, 0
    low, high = map(float, np.quantile(sample, (OUTLIERS, 1 - OUTLIERS), method="nearest"))
    return (float(sample.min()), float(sample.max())) if low == high else (low, high)  # a few marks on an even ground


def _scale_for(low: float, high: float, least_contrast: float) -> tuple[float, float]:
    """From 0 to the smallest usual full scale that holds the values.

    Values that are negative, beyond 16 bits or would get too little contrast are stretched over their own range.
    """
    scale = next((scale for scale in FULL_SCALES if high <= scale), high)
    return (0, scale) if low == high or (low >= 0 and high - low >= least_contrast * scale) else (low, high)


def _read_deep(file: BinaryIO, head: bytes, levels: Levels) -> Image.Image | None:
    """A TIFF, or a PNG in colour, of more than 8 bits, or a DICOM file. None for any other."""
    if head[DICOM_MARK] == b"DICM":
        return _read_dicom(file, levels)
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" and head[25:26] != b"\0":
        import imagecodecs

        header = Image.open(file)
        check_limit("pixels", header.width * header.height, "it")
        file.seek(0)
        values = imagecodecs.png_decode(file.read())
        return _from_bands(values, values.shape[2] != 3, levels, header.info.get("icc_profile"))
    if not head.startswith(TIFF_HEADS):
        return None
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        is_deep = page.dtype is not None and (page.dtype.itemsize > 1 or page.dtype.kind == "i")
        if not is_deep or page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
            return None
        check_limit("pixels", page.size // min(page.samplesperpixel, 4), "it")
        values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        has_alpha = any(page.extrasamples[:1])
        if values.shape[2] - has_alpha not in (1, 3) and page.photometric != RGB:
            raise ValueError(f"it has {values.shape[2]} bands, and does not say which are red, green and blue")
        bands = values[..., : 3 + has_alpha] if page.photometric == RGB else values
        image = _from_bands(bands, has_alpha, levels, page.iccprofile, inverted=page.photometric == WHITE_IS_ZERO)
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return image


def _read_dicom(file: BinaryIO, levels: Levels) -> Image.Image:
    """Its first frame, in its own units, and through its own window if it names one."""
    require("dicom", "A DICOM file")
    pixels = importlib.import_module("pydicom.pixels")
    dataset = importlib.import_module("pydicom").dcmread(file)
    check_limit("pixels", dataset.Rows * dataset.Columns, "it")
    values = pixels.apply_modality_lut(pixels.pixel_array(dataset, index=0), dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)
        levels = Levels()
    if dataset.get("WindowWidth") and values.ndim == 2:
        centre, width = (float(np.ravel(dataset.get(f"Window{key}") or 0)[0]) for key in ("Center", "Width"))
        levels = Levels(centre - width / 2, centre + width / 2)
    elif values.dtype == np.uint8:
        levels = Levels(0, 255)
    return _from_bands(np.atleast_3d(values), False, levels, None, dataset.PhotometricInterpretation == "MONOCHROME1")


def _from_bands(
    values: NDArray[Any], has_alpha: bool, levels: Levels, profile: bytes | None, inverted: bool = False
) -> Image.Image:
    """`values` is (height, width, bands). All colours share one scale."""
    colours = levels.eight_bits(values[..., : values.shape[2] - has_alpha])
    colours = 255 - colours if inverted else colours
    bands = np.dstack([colours, Levels().eight_bits(values[..., -1])]) if has_alpha else colours
    image = Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)
    image.info["icc_profile"] = profile
    return image


def _tiff_header(file: BinaryIO) -> ImageHeader:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        bands = page.samplesperpixel - any(page.extrasamples[:1])
        part = f"three of {bands} bands" if bands > 3 and page.photometric == RGB else None
        if (pages := page.imagedepth * sum(other.shape == page.shape for other in tiff.pages)) > 1:
            part = f"the first of {pages:,} pages"
        return ImageHeader((page.imagewidth, page.imagelength), "TIFF", part)
