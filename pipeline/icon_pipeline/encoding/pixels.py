"""From an image to a backbone's input."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from icon_pipeline.datasets.images import RawImage, UnreadableImage, flatten, read_image
from icon_pipeline.encoding.views import View
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.schema.features import Preprocessing

Pixels = NDArray[np.uint8]
"""One image, (size, size, 3)."""

LONGEST_ASPECT_RESIZED_WHOLE = 32
PADDING = (128, 128, 128)


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Pads, squashes, or resizes the short side and crops the centre, pixel for pixel as torchvision does."""
    size, resample = preprocessing.size, Image.Resampling[preprocessing.interpolation.upper()]
    side = preprocessing.cropped_from or size
    short = min(image.size)
    if preprocessing.resize == "pad":
        width, height = (max(1, round(size * length / max(image.size))) for length in image.size)
        square = Image.new(image.mode, (size, size), PADDING)
        square.paste(image.resize((width, height), resample), (round((size - width) / 2), round((size - height) / 2)))
        return square
    if preprocessing.resize == "squash":
        width = height = side
    elif max(image.size) > LONGEST_ASPECT_RESIZED_WHOLE * short:  # a sliver would swell to gigabytes
        kept = short * size / side
        left, top = ((length - kept) / 2 for length in image.size)
        return image.resize((size, size), resample, box=(left, top, left + kept, top + kept))
    else:
        width, height = (int(side * length / short) for length in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), resample).crop((left, top, left + size, top + size))


def decode(raw: RawImage, preprocessing: Preprocessing, view: View | None = None) -> Pixels | str:
    """The image at the backbone's size, or why there is none."""
    try:
        side = preprocessing.cropped_from or preprocessing.size
        image = read_image(raw, preprocessing.decoding, side if preprocessing.reduces_jpegs else None)
    except UnreadableImage as error:
        return str(error)
    fitted = partial(fit, preprocessing=preprocessing)
    return np.asarray(view.apply(image, fitted) if view else fitted(flatten(image)))


def decode_all(images: Sequence[RawImage], preprocessing: Preprocessing) -> list[Pixels | str]:
    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(partial(decode, preprocessing=preprocessing), images))


class Uploader:
    """Images to one normalised batch on a device, (images, 3, size, size)."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (preprocessing.mean, preprocessing.std))
        self.device, self.scale, self.offset = device, (1 / (255 * std)).to(device), (-mean / std).to(device)

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        staged = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(images, out=staged.numpy())
        pixels = staged.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
        return torch.addcmul(self.offset, pixels, self.scale)


def patterns(size: int) -> Tensor:
    """Two smooth random images, as a network takes them. Stored int8 features depend on their exact values."""
    random = torch.Generator().manual_seed(0)
    noise = [torch.randn(1, 3, side, side, generator=random) / 2 for side in (6, 24)]
    return torch.cat([F.interpolate(coarse, size=size, mode="bicubic") for coarse in noise])
