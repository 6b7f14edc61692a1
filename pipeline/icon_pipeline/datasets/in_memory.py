"""An image that is given as a Python object: a path, bytes, a PIL image, an array or a tensor."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import IconError
from icon_pipeline.datasets.images import ImageAtHand, eight_bit_colour, upright


def as_raw_image(image: Any) -> ImageAtHand:
    if isinstance(image, Mapping) and {"bytes", "path"} <= image.keys():  # one that Hugging Face has not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        return _unconverted(image) or np.asarray(eight_bit_colour(upright(image), rule=1))
    pixels = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind not in "uif" or pixels.ndim not in (2, 3) or not pixels.size or pixels.shape[2:] > (4,):
        raise IconError(
            f"This {type(image).__name__} is no image: it holds {pixels.dtype} in the shape {pixels.shape}."
        )
    white = 1 if pixels.dtype.kind == "f" else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise IconError(
            f"An image has values from {pixels.min():.3g} to {pixels.max():.3g}. Give integers from 0 to 255 or floats "
            "from 0 to 1, not normalised: the backbone's preprocessing does that."
        )
    levels: NDArray[np.uint8] = (pixels * (255 / white)).round().astype(np.uint8)
    return levels[..., 0] if levels.shape[2:] == (1,) else levels


def _unconverted(image: Image.Image) -> bytes | None:
    """A deep image or one with a colour profile as a file, so that it is read by the features' own rule."""
    if not (image.mode.startswith(("I", "F")) or image.info.get("icc_profile")):
        return None
    turned = upright(image)
    if turned.mode == "P" or turned.has_transparency_data:
        turned = turned.convert("RGBA" if turned.has_transparency_data else "RGB")
    bare = Image.frombytes(turned.mode, turned.size, turned.tobytes())  # without the EXIF that has been applied
    bare.save(file := io.BytesIO(), "TIFF", icc_profile=image.info.get("icc_profile"))
    return file.getvalue()
