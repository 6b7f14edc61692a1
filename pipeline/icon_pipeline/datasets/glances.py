"""What an image's header says, without decoding it."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from icon_pipeline.datasets.deep_images import RGB, TIFF_HEADS
from icon_pipeline.datasets.images import RawImage, at_hand, pillow_formats


class Glance(NamedTuple):
    size: tuple[int, int]
    part_read: str | None = None  # if not all of the file is


def glance_at(raw: RawImage) -> Glance | None:
    """None for an image that cannot be read, which is reported when it is decoded."""
    image = at_hand(raw)
    if isinstance(image, np.ndarray):
        return Glance((image.shape[1], image.shape[0]))
    if isinstance(image, str) and not Path(image).is_file():
        return None
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            is_tiff = file.read(4) in TIFF_HEADS
            file.seek(0)
            return _at_tiff(file) if is_tiff else _with_pillow(file)
    except Exception:  # the parsers raise many kinds
        return None


def _with_pillow(file: BinaryIO) -> Glance:
    with Image.open(file, formats=pillow_formats()) as image:
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's further ones are previews
        return Glance(image.size, f"the first of {frames:,} frames" if frames > 1 else None)


def _at_tiff(file: BinaryIO) -> Glance:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        size, bands = (page.imagewidth, page.imagelength), page.samplesperpixel - any(page.extrasamples[:1])
        if (pages := page.imagedepth * sum(other.shape == page.shape for other in tiff.pages)) > 1:
            return Glance(size, f"the first of {pages:,} pages")
        return Glance(size, f"three of {bands} bands" if bands > 3 and page.photometric == RGB else None)
