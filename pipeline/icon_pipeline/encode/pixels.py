"""From an image, or a changed view of it, to a backbone's input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor

from icon_pipeline.data.images import Levels, RawImage, UnreadableImage, flatten, read_image
from icon_pipeline.description import Preprocessing
from icon_pipeline.environment import in_threads

Random = np.random.Generator
BILINEAR = Image.Resampling.BILINEAR
AUGMENT = "augment"
Pixels = NDArray[np.uint8]
"""One image, (size, size, 3)."""

LONGEST_ASPECT_RESIZED_WHOLE = 32
PADDING = (128, 128, 128)


def shifted(image: Image.Image, factor: str, value: float, random: Random) -> Image.Image:
    """The units are in docs/stability.md."""
    if factor == "rotation":
        return image.rotate(value, BILINEAR)
    if factor == "location":
        return image.rotate(0, translate=(round(value * image.width), 0))
    if factor == "blur":
        return image.filter(ImageFilter.GaussianBlur(value / 100 * image.width))
    if factor == "hue":
        hue, saturation, brightness = image.convert("HSV").split()
        turned = hue.point([(level + round(value / 360 * 255)) % 255 for level in range(256)])
        return Image.merge("HSV", (turned, saturation, brightness)).convert("RGB")
    if factor == "texture":
        y, x = np.mgrid[: image.height, : image.width] / image.width
        angles = random.uniform(0, np.pi, 2)
        cycles = random.uniform(6, 20, 2)
        waves = [np.sin(2 * np.pi * n * (x * np.cos(a) + y * np.sin(a))) for a, n in zip(angles, cycles, strict=True)]
        weave = Image.fromarray((127.5 + 63.5 * (waves[0] + waves[1])).astype(np.uint8))
        return Image.blend(image, weave.convert("RGB"), value)
    colours = Image.fromarray(random.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(image.size, BILINEAR)
    ground = Image.blend(Image.new("RGB", image.size, "white"), colours, value)
    return Image.alpha_composite(ground.convert("RGBA"), image.convert("RGBA")).convert("RGB")


def augmented(image: Image.Image, random: Random) -> Image.Image:
    """A random crop and flip, and each further change with even odds."""
    side = random.uniform(0.6, 1.0) * image.width
    left, top = random.uniform(0, image.width - side, 2)
    image = image.resize(image.size, BILINEAR, box=(left, top, left + side, top + side))
    flip, recolour, soften, tilt = random.random(4) < 0.5
    image = ImageOps.mirror(image) if flip else image
    if recolour:
        image = shifted(image, "hue", random.uniform(-36, 36), random)
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.6, 1.4))
    image = shifted(image, "blur", random.uniform(0, 2), random) if soften else image
    return shifted(image, "rotation", random.uniform(-60, 60), random) if tilt else image


GRIDS: dict[str, tuple[float, ...]] = {  # the values that test images get; 0 leaves an image as it is
    "rotation": (-60, -40, -20, 0, 20, 40, 60),
    "location": (-0.4, -0.2, 0, 0.2, 0.4),
    "hue": (-150, -60, 0, 60, 150),
    "blur": (0, 1, 2, 3, 4),
    "texture": (0, 0.1, 0.2, 0.3, 0.4),
    "background": (0, 0.25, 0.5, 0.75, 1),
}


@dataclass(frozen=True)
class View:
    """An image under one change: an augmentation, or a factor moved to a value."""

    image: RawImage
    factor: str
    value: float
    seed: tuple[int, ...]


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Pads, squashes, or resizes the short side and crops the centre, pixel for pixel as torchvision does."""
    size = preprocessing.size
    resample = Image.Resampling[preprocessing.interpolation.upper()]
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
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    return image.resize((width, height), resample).crop((left, top, left + size, top + size))


def decode(given: RawImage | View, preprocessing: Preprocessing) -> Pixels | str:
    """The image at the backbone's size, or why there is none."""
    raw = given.image if isinstance(given, View) else given
    reduced_for = (preprocessing.cropped_from or preprocessing.size) if preprocessing.reduces_jpegs else None
    levels = Levels(preprocessing.black, preprocessing.white)
    try:
        image = read_image(raw, reduced_for, levels, preprocessing.colour_profiles)
    except UnreadableImage as error:
        return str(error)
    if not isinstance(given, View) or given.value == 0:
        return np.asarray(fit(flatten(image, preprocessing.ground), preprocessing))
    # It is resized first, so that a value means the same for any image size.
    image = fit(image if given.factor == "background" else flatten(image, preprocessing.ground), preprocessing)
    random = np.random.default_rng(given.seed)
    changed = augmented(image, random) if given.factor == AUGMENT else shifted(image, given.factor, given.value, random)
    return np.asarray(changed)


def decode_readable(images: Iterable[RawImage], preprocessing: Preprocessing) -> dict[int, Pixels]:
    """By their positions."""
    decoded = in_threads(partial(decode, preprocessing=preprocessing), images)
    return {row: pixels for row, pixels in enumerate(decoded) if not isinstance(pixels, str)}


class Uploader:
    """Images to one normalised batch on a device, (images, 3, size, size)."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (preprocessing.mean, preprocessing.std))
        self.device = device
        self.scale = (1 / (255 * std)).to(device)
        self.offset = (-mean / std).to(device)

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        is_cuda = self.device.type == "cuda"
        staged = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=is_cuda)
        np.stack(images, out=staged.numpy())
        pixels = staged.to(self.device, non_blocking=is_cuda).permute(0, 3, 1, 2)
        return torch.addcmul(self.offset, pixels, self.scale)


def patterns(size: int) -> Tensor:
    """Two smooth random images, as a network takes them. Stored int8 features depend on their exact values."""
    random = torch.Generator().manual_seed(0)
    noise = [torch.randn(1, 3, side, side, generator=random) / 2 for side in (6, 24)]
    return torch.cat([F.interpolate(coarse, size=size, mode="bicubic") for coarse in noise])
