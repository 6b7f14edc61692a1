"""Images of more than 8 bits. Pillow keeps only the high byte of deep colour, and cannot open some of them."""

import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import check_limit

FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
LEAST_CONTRAST = 1 / 8  # of a full scale
OUTLIERS = 0.001  # at each end, so that a hot pixel does not darken the rest
VALUES_SAMPLED = 2**20
TIFF_HEADS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2


class Deep(NamedTuple):
    image: Image.Image  # in 8 bits
    orientation: int = 1


def read(file: BinaryIO, head: bytes) -> Deep | None:
    """None for any file that Pillow reads in full. `head` is its first bytes."""
    file.seek(0)
    if head.startswith(TIFF_HEADS):
        return _read_tiff(file)
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" and head[25:26] != b"\0":
        import imagecodecs

        width, height = struct.unpack(">II", head[16:24])
        check_limit("pixels", width * height, "it")
        values, info = imagecodecs.png_decode(file.read()), Image.open(file).info
        image = _image_of(values, has_alpha=values.shape[2] != 3)
        image.info = {key: info[key] for key in ("icc_profile",) if key in info}
        return Deep(image)
    return None


def levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """0 to the smallest usual full scale that holds the values becomes 0 to 255.

    Values that are negative, beyond 16 bits or would get too little contrast are stretched over their own range.
    """
    sample = values.ravel()[:: values.size // VALUES_SAMPLED | 1]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return np.zeros(values.shape, np.uint8)
    low, high = map(float, np.quantile(sample, (OUTLIERS, 1 - OUTLIERS), method="nearest"))
    if low == high:  # a few marks on an even ground
        low, high = float(sample.min()), float(sample.max())
    scale = next((scale for scale in FULL_SCALES if high <= scale), high)
    if low == high or (low >= 0 and high - low >= LEAST_CONTRAST * scale):
        low, high = 0, scale
    scaled = np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low)))
    eight_bits: NDArray[np.uint8] = scaled.clip(0, 255).round().astype(np.uint8)
    return eight_bits


def levels_by_rule_1(values: NDArray[np.float32], is_float: bool) -> NDArray[np.uint8]:
    values = np.nan_to_num(values)
    white = 65535 if not is_float or values.max() > 255 else 255 if values.max() > 1 else 1
    return (values * (255 / white)).clip(0, 255).round().astype(np.uint8)


def _read_tiff(file: BinaryIO) -> Deep | None:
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
        image = _image_of(bands, has_alpha, inverted=page.photometric == WHITE_IS_ZERO)
        image.info = {"icc_profile": page.iccprofile}
        return Deep(image, page.tags.valueof("Orientation", 1))


def _image_of(values: NDArray[Any], has_alpha: bool, inverted: bool = False) -> Image.Image:
    """`values` is (height, width, bands). All colours share one scale."""
    colours = levels(values[..., : values.shape[2] - has_alpha])
    colours = 255 - colours if inverted else colours
    bands = np.dstack([colours, levels(values[..., -1])]) if has_alpha else colours
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)
