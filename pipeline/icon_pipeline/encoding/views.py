"""Augmentations, and interventions that move one factor of an image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from icon_pipeline.datasets.images import flatten

Random = np.random.Generator
BILINEAR = Image.Resampling.BILINEAR


def rotate(image: Image.Image, degrees: float, random: Random) -> Image.Image:
    return image.rotate(degrees, BILINEAR)


def move(image: Image.Image, share: float, random: Random) -> Image.Image:
    return image.rotate(0, translate=(round(share * image.width), 0))


def turn_hue(image: Image.Image, degrees: float, random: Random) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    turned = hue.point([(level + round(degrees / 360 * 255)) % 255 for level in range(256)])
    return Image.merge("HSV", (turned, saturation, value)).convert("RGB")


def blur(image: Image.Image, percent: float, random: Random) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(percent / 100 * image.width))


def add_texture(image: Image.Image, opacity: float, random: Random) -> Image.Image:
    y, x = np.mgrid[: image.height, : image.width] / image.width
    angles, cycles = random.uniform(0, np.pi, 2), random.uniform(6, 20, 2)
    waves = [np.sin(2 * np.pi * n * (x * np.cos(a) + y * np.sin(a))) for a, n in zip(angles, cycles, strict=True)]
    weave = Image.fromarray((127.5 + 63.5 * (waves[0] + waves[1])).astype(np.uint8))
    return Image.blend(image, weave.convert("RGB"), opacity)


def add_background(image: Image.Image, strength: float, random: Random) -> Image.Image:
    colours = Image.fromarray(random.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(image.size, BILINEAR)
    ground = Image.blend(Image.new("RGB", image.size, "white"), colours, strength)
    return Image.alpha_composite(ground.convert("RGBA"), image.convert("RGBA")).convert("RGB")


def augment(image: Image.Image, _: float, random: Random) -> Image.Image:
    """A random crop and flip, and each further change with even odds."""
    side = random.uniform(0.6, 1.0) * image.width
    left, top = random.uniform(0, image.width - side, 2)
    image = image.resize(image.size, BILINEAR, box=(left, top, left + side, top + side))
    flip, recolour, soften, tilt = random.random(4) < 0.5
    image = ImageOps.mirror(image) if flip else image
    if recolour:
        image = turn_hue(image, random.uniform(-36, 36), random)
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.6, 1.4))
    image = blur(image, random.uniform(0, 2), random) if soften else image
    return rotate(image, random.uniform(-60, 60), random) if tilt else image


@dataclass(frozen=True)
class Factor:
    change: Callable[[Image.Image, float, Random], Image.Image]
    grid: tuple[float, ...]  # the values that test images get; 0 leaves an image as it is


FACTORS = {
    "rotation": Factor(rotate, (-60, -40, -20, 0, 20, 40, 60)),
    "location": Factor(move, (-0.4, -0.2, 0, 0.2, 0.4)),
    "hue": Factor(turn_hue, (-150, -60, 0, 60, 150)),
    "blur": Factor(blur, (0, 1, 2, 3, 4)),
    "texture": Factor(add_texture, (0, 0.1, 0.2, 0.3, 0.4)),
    "background": Factor(add_background, (0, 0.25, 0.5, 0.75, 1)),
}
AUGMENT = "augment"


@dataclass(frozen=True)
class View:
    """One change to one image: an augmentation, or a factor moved to a value."""

    factor: str
    value: float
    seed: tuple[int, ...]

    def apply(self, image: Image.Image, fit: Callable[[Image.Image], Image.Image]) -> Image.Image:
        """`fit` resizes and crops. It comes first, so that a value means the same for any image size."""
        random = np.random.default_rng(self.seed)
        if self.value == 0:
            return fit(flatten(image))
        change = augment if self.factor == AUGMENT else FACTORS[self.factor].change
        return change(fit(image if change is add_background else flatten(image)), self.value, random)
