"""Images and datasets that are given as Python objects: PyTorch's, Hugging Face's, or any sequence of pairs."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from icon_core.errors import IconError, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, Understood, distinct_names, natural_order
from icon_pipeline.datasets.images import ImageAtHand, RawImage, eight_bit_colour, upright
from icon_pipeline.datasets.naming import SPLIT_WORDS

IMAGE_KEYS, LABEL_KEYS = ("image", "img"), ("label", "labels", "fine_label", "class")


def as_raw_image(image: Any) -> ImageAtHand:
    if isinstance(image, Mapping) and {"bytes", "path"} <= image.keys():  # one that Hugging Face has not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        return _unconverted(image) or np.asarray(eight_bit_colour(upright(image), rule=1))
    pixels = np.asarray(image.detach().cpu() if isinstance(image, Tensor) else image)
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


@dataclass(frozen=True)
class Item:
    """Fetches one image when it is called."""

    dataset: Any
    index: int
    key: int | str

    def __call__(self) -> ImageAtHand:
        return as_raw_image(self.dataset[self.index][self.key])


def read_object(given: Any, test_share: float, seed: int) -> ImageDataset:
    """One dataset, or a mapping from the names of splits to datasets."""
    splits = {"train": given}
    if isinstance(given, Mapping):
        names_given = [name for name in SPLIT_WORDS if name in given]
        splits = {"train" if SPLIT_WORDS[name] == "train" else "test": given[name] for name in reversed(names_given)}
        if "train" not in splits:
            raise IconError(f"The dataset has no split called train, only {some(given)}.")
    read = {name: _images_and_labels(one) for name, one in splits.items()}
    names = sorted(set(read["train"][1]), key=natural_order)
    position = {name: label for label, name in enumerate(names)}

    def split(name: str) -> ImageSplit:
        images, labels = read[name]
        if strangers := sorted(set(labels) - position.keys()):
            raise IconError(f"The {name} split has classes with no training images: {some(strangers)}.")
        ids = [f"{name}/{index}" for index in range(len(labels))]
        return ImageSplit(images, ids, np.array([position[label] for label in labels], dtype=np.int64))

    train, test = (split("train"), split("test")) if "test" in read else split("train").cut(test_share, seed)
    kind = type(splits["train"]).__name__
    return ImageDataset(kind.lower(), names, train, test, understood=Understood(f"a Python object, {kind}"))


def _images_and_labels(dataset: Any) -> tuple[list[RawImage], list[str]]:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise IconError(f"This {type(dataset).__name__} is no dataset: it needs items, and access to them by number.")
    image_key, label_key = _keys(dataset[0])
    rows, columns = range(len(dataset)), getattr(dataset, "features", None)
    if isinstance(columns, Mapping):  # Hugging Face's, which gives a column without decoding any image
        labels, names = dataset[label_key], getattr(columns[label_key], "names", None)
    else:
        is_plain = hasattr(dataset, "targets") and not getattr(dataset, "target_transform", None)
        labels = dataset.targets if is_plain else [dataset[row][label_key] for row in rows]
        names = getattr(dataset, "classes", None)
    labels = [label.item() if hasattr(label, "item") else label for label in labels]
    if names and all(isinstance(label, int) for label in labels):
        if not 0 <= min(labels) <= max(labels) < len(names):
            raise IconError(f"The labels run from {min(labels)} to {max(labels)}, and there are {len(names)} names.")
        names = distinct_names([str(name) for name in names], range(len(names)))
        labels = [names[label] for label in labels]
    return [Item(dataset, row, image_key) for row in rows], [str(label) for label in labels]


def _keys(item: Any) -> tuple[int | str, int | str]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return 0, 1
    if isinstance(item, Mapping):
        image, label = (next((key for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image and label:
            return image, label
    raise IconError("A dataset's item must be a pair (image, label), or a dict with the keys 'image' and 'label'.")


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
