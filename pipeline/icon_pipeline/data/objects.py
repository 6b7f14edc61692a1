"""Images and datasets that are given as Python objects: PyTorch's, Hugging Face's, or any sequence of pairs."""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import IconError, some
from icon_pipeline.data.images import ImageAtHand, eight_bit_colour, turned_upright
from icon_pipeline.data.labels import SEVERAL, SPLIT_WORDS, distinct_names, split_called, whole_number
from icon_pipeline.data.manifests import images_listed, likely_groups, read_splits, split_column
from icon_pipeline.data.table import ImageTable, Origin
from icon_pipeline.data.tabular import TableFile, cell_of, column_for
from icon_pipeline.data.tags import renamed_tags, tags_in, tags_in_cells
from icon_pipeline.options import ReadingOptions

IMAGE_KEYS = ("image", "img")
LABEL_KEYS = ("label", "labels", "fine_label", "class", "tags")
UNDECODABLE = OSError, SyntaxError, Image.DecompressionBombError  # what Pillow raises for a bad file


def as_raw_image(image: Any) -> ImageAtHand:
    if isinstance(image, Mapping) and {"bytes", "path"} <= image.keys():  # one that Hugging Face has not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "read"):  # an open file, which may have just been written or read
        return bytes(image.getvalue() if hasattr(image, "getvalue") else image.read())
    if isinstance(image, Image.Image):
        image = turned_upright(image.copy())
        return _unconverted(image) or np.asarray(eight_bit_colour(image))
    try:
        pixels = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    except ValueError:
        raise IconError(f"This {type(image).__name__} is no image: its rows differ in length.") from None
    if pixels.dtype in (np.uint16, np.int16) and pixels.ndim == 2 and pixels.size:  # as a camera or a scanner gives it
        return as_raw_image(Image.fromarray(pixels.astype(np.int32)))
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind not in "uif" or pixels.ndim not in (2, 3) or not pixels.size or pixels.shape[2:] > (4,):
        raise IconError(f"This {type(image).__name__} is no image: it holds {pixels.dtype} in shape {pixels.shape}.")
    white = 1 if pixels.dtype.kind == "f" else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise IconError(
            f"An image has values from {pixels.min():.3g} to {pixels.max():.3g}. Give integers from 0 to 255 or floats "
            "from 0 to 1, not normalised: the backbone's preprocessing does that."
        )
    if white == 1 and 0 < pixels.max() <= 1.01 / 255:
        raise IconError(f"An image's values end at {pixels.max():.2g}, as if they had been divided by 255 twice.")
    levels: NDArray[np.uint8] = (pixels * (255 / white)).round().astype(np.uint8)
    return levels[..., 0] if levels.shape[2:] == (1,) else levels


def as_raw_images(given: Any) -> list[ImageAtHand]:
    """One image, or several."""
    innermost = given
    depth = 0
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
        depth += 1
    is_one = isinstance(given, str | bytes | bytearray | memoryview | os.PathLike | Image.Image | Mapping)
    is_one |= hasattr(given, "read") or getattr(given, "ndim", depth * isinstance(innermost, Number)) in (2, 3)
    return [as_raw_image(image) for image in ([given] if is_one else given)]


def _unconverted(image: Image.Image) -> bytes | None:
    """A deep image or one with a colour profile as a file, so that it is read as the encoder's description says."""
    if not (image.mode.startswith(("I", "F")) or image.info.get("icc_profile")):
        return None
    if image.mode == "P" or image.has_transparency_data:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    bare = Image.frombytes(image.mode, image.size, image.tobytes())  # without the EXIF that has been applied
    bare.save(file := io.BytesIO(), "TIFF", icc_profile=image.info.get("icc_profile"))
    return file.getvalue()


def read_object(given: Any, options: ReadingOptions) -> ImageTable:
    """One dataset, or a mapping from the names of splits to datasets."""
    splits = given if isinstance(given, Mapping) else {"train": given}
    in_order = sorted(splits, key=lambda name: (*SPLIT_WORDS, name).index(name))
    names = {split: name for name in reversed(in_order) if (split := split_called(str(name)))}
    if "train" not in names:
        raise IconError(f"The dataset has no split called train, only {some(given)}.")
    parts = [
        _frame(splits[name], split if splits is given else None, options)
        if hasattr(splits[name], "iloc")
        else _split_of(splits[name], split, options)
        for split, name in reversed(names.items())
    ]
    table = ImageTable.joined(parts)
    train = splits[names["train"]]
    if len(names) == 1 and isinstance(getattr(train, "features", None), Mapping):
        table = _with_other_columns(table, train, options.columns)
    if strangers := [name for name in splits if name not in names.values()]:
        table.origin.passed_over.append(f"the splits {some(strangers)}")
    return table


def _frame(frame: Any, split: str | None, options: ReadingOptions) -> ImageTable:
    """A DataFrame is a manifest. In place of paths, it may hold the images."""
    if not hasattr(frame, "columns"):
        raise IconError("A Series is no dataset. Give a DataFrame with the columns 'path' and 'label'.")
    columns = {str(name): values.astype(object).where(values.notna(), None).tolist() for name, values in frame.items()}
    name = column_for("path", list(columns), options.columns) or ""
    is_held = not all(isinstance(cell, str | os.PathLike | Number | None) for cell in columns.get(name, ()))
    images = [(image,) for image in columns.pop(name)] if is_held else None
    base = (options.root or Path()).absolute()
    file = TableFile.of_columns(Path(f"{split or 'The'} DataFrame"), columns, len(frame))
    file.embedded = None if images is None else [partial(_image, images, row, 0) for row in range(len(images))]
    others = tuple(text for text in options.column if not (is_held and text.startswith("path=")))
    table = images_listed(file, base, base, options.changed(column=others), split)
    table.origin.layout = table.origin.layout.replace(file.kind, "a DataFrame")
    return table


def _split_of(dataset: Any, split: str, options: ReadingOptions) -> ImageTable:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise IconError(f"This {type(dataset).__name__} is no dataset: it needs items, and access to them by number.")
    rows = range(len(dataset))
    columns = getattr(dataset, "features", None)
    if isinstance(columns, Mapping):  # Hugging Face's, which gives a column without decoding any image
        image_key, label_key = _keys(columns, options.columns)
        feature = getattr(columns[label_key], "feature", columns[label_key])  # that of a list's items
        labels = dataset[label_key]
        names = getattr(feature, "names", None)
    else:
        image_key, label_key = _keys(next(filter(None, (_item(dataset, row) for row in rows)), None), options.columns)
        is_plain = hasattr(dataset, "targets") and not getattr(dataset, "target_transform", None)
        items = (_item(dataset, row) or {label_key: None} for row in rows)
        labels = dataset.targets if is_plain else [item[label_key] for item in items]
        names = getattr(dataset, "classes", None)
    cells = list(map(cell_of, labels))
    tags = tags_in(tagged := tags_in_cells(cells, rows, str(label_key), options.tags) or [])
    if tags:
        named = dict(zip(tags, _named([whole_number(tag) for tag in tags], names), strict=True))
        tagged = renamed_tags(tagged, named if names and all(map(str.isdecimal, tags)) else {})
    return ImageTable.of(
        [partial(_image, dataset, row, image_key) for row in rows],
        Origin(f"a Python object, {type(dataset).__name__}", split_source=["the dataset's own"], tags=tags_in(tagged)),
        ids=[f"{'train' if split == 'train' else 'test'}/{row}" for row in rows],
        labels=tagged or _named([_one_label(label, row) for row, label in enumerate(labels)], names),
        splits=split,
    )


def _image(dataset: Any, row: int, key: int | str) -> ImageAtHand:
    """One that its dataset cannot decode is an empty file, and is left out as such."""
    with suppress(*UNDECODABLE):
        return b"" if (image := dataset[row][key]) is None else as_raw_image(image)
    return b""


def _item(dataset: Any, row: int) -> Any:
    with suppress(*UNDECODABLE):
        return dataset[row]
    return None


def _one_label(given: Any, row: int) -> Any:
    label = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(label, list | tuple | set):
        if len(label) > 1:
            raise IconError(f"Item {row} of the dataset: {SEVERAL}.")
        return _one_label(next(iter(label), None), row)
    return label if label == label else None  # NaN is none


def _named(labels: list[Any], names: Sequence[object] | None) -> list[str]:
    """A missing one is empty."""
    numbers = {label for label in labels if label not in (None, -1)}
    if not (names and all(isinstance(label, int | float) and label % 1 == 0 for label in numbers)):
        return ["" if label is None else str(label) for label in labels]
    if numbers and not 0 <= min(numbers) <= max(numbers) < len(names):
        raise IconError(f"The labels run from {min(numbers)} to {max(numbers)}, and there are {len(names)} names.")
    by_number = dict(enumerate(distinct_names([str(name) for name in names], range(len(names)))))
    return [by_number.get(label, "") for label in labels]


def _with_other_columns(table: ImageTable, dataset: Any, chosen: Mapping[str, str]) -> ImageTable:
    """Of a Hugging Face dataset that comes as one: those of the split and the groups, by a manifest's rules."""
    plain = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Value"]
    if "group" in chosen and chosen["group"] not in (*plain, "none"):
        raise IconError(f"The dataset has no column {chosen['group']!r} of plain values, only {some(plain, 8)}.")
    if not (others := [name for name in plain if name not in (*LABEL_KEYS, chosen.get("label"))]):
        return table
    columns = {name: dataset.with_format(None)[name] for name in plain}
    file = TableFile.of_columns(Path("The dataset"), columns, len(table))
    varying = [name for name in others if len(set(file.cells(name))) > 1]  # one value only says where it is from
    if column := split_column(file, varying, chosen):
        table = table.changed(splits=read_splits(file, column))
        table.origin.split_source = [f"the column {column!r}"]
    groups = column_for("group", plain, chosen) or likely_groups(file, others, list(table.labels), chosen, table.origin)
    return table.changed(groups=file.cells(groups))


def _keys(item: Any, chosen: Mapping[str, str]) -> tuple[int | str, int | str]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return 0, 1
    if isinstance(item, Mapping):
        wanted = IMAGE_KEYS, [chosen["label"]] if "label" in chosen else LABEL_KEYS
        image, label = (next((key for key in keys if key in item), None) for keys in wanted)
        if image and label:
            return image, label
    raise IconError("A dataset's item must be a pair (image, label), or a dict with the keys 'image' and 'label'.")
