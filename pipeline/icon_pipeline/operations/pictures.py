"""Small pictures of a cache's images, for pages and for telling copies."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from icon_pipeline.datasets.images import UnreadableImage, content_key, flatten, read_image
from icon_pipeline.environment.cores import cpu_count

SKETCH_SIDE, LEAST_CONTRAST = 16, 4  # in grey levels. A blank image is like any other
DECODED_SIDE = 80  # at less, the rounding of a reduced JPEG's size shifts the sketch
MOST_BYTES_SKETCHED, LEAST_BYTES_A_FILE = 4 * 10**8, 4 * 10**4


def thumbnail(path: str, key: int, side: int) -> bytes | None:
    """The whole image as a JPEG, no longer than `side`. None if the file is gone, or is no longer that image."""
    if content_key(path) != key:
        return None
    try:
        image = flatten(read_image(path, reduced_for=side))
    except UnreadableImage:
        return None
    image.thumbnail((side, side))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=75)
    return jpeg.getvalue()


def sketches(paths: Sequence[str], order: Sequence[int]) -> NDArray[np.float16]:
    """A grey sketch of each image, in standard deviations. Files are read in that `order` for a few seconds' worth.

    The rest, and what cannot be read, are NaN.
    """
    found, rows, read = np.full((len(paths), SKETCH_SIDE**2), np.nan, np.float16), [], 0
    for row in order:
        if read > MOST_BYTES_SKETCHED:
            break
        with suppress(OSError, ValueError):
            read += max(Path(paths[row]).stat().st_size, LEAST_BYTES_A_FILE)
            rows.append(row)

    def sketch(row: int) -> None:
        with suppress(UnreadableImage):
            image = flatten(read_image(paths[row], reduced_for=DECODED_SIDE)).convert("F")
            values = np.asarray(image.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)).ravel()
            if values.std() >= LEAST_CONTRAST:
                found[row] = (values - values.mean()) / values.std()

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(sketch, rows))
    return found
