"""Embedded colour profiles. Backbones were trained on sRGB."""

import functools
import io
from itertools import product

import numpy as np
from PIL import Image, ImageCms


def in_srgb(image: Image.Image, profile: bytes, mode: str) -> Image.Image:
    """`mode` is RGB or RGBA. A profile that is damaged, or is for other channels, is ignored, as browsers do."""
    channels = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if (transform := _transform(profile, channels)) is None:
        return image if image.mode == mode else image.convert(mode)
    converted = transform.apply(image.convert(channels))
    if mode == "RGBA":
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, channels: str) -> ImageCms.ImageCmsTransform | None:
    """None where it would change nothing, which a profile's name does not tell."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), channels, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], dtype=np.uint8)).convert(channels)
    changes = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(changes).max() > 1 else None
