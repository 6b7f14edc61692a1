"""Datasets that are given as Python objects: PyTorch's, Hugging Face's, or any sequence of pairs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from icon_core.errors import IconError, some
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets.base import ImageDataset, distinct_names
from icon_pipeline.datasets.images import ImageAtHand
from icon_pipeline.datasets.in_memory import as_raw_image
from icon_pipeline.datasets.labels import SEVERAL
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.naming import SPLIT_WORDS, split_called
from icon_pipeline.datasets.registry import DatasetRequest
from icon_pipeline.datasets.tables.columns import doubts_about_groups, read_groups, read_splits, split_column
from icon_pipeline.datasets.tables.sheet import Sheet, column_for
from icon_pipeline.datasets.tables.text import cell_of

IMAGE_KEYS, LABEL_KEYS = ("image", "img"), ("label", "labels", "fine_label", "class")
UNDECODABLE = OSError, SyntaxError, Image.DecompressionBombError  # what Pillow raises for a bad file


@dataclass(frozen=True)
class Item:
    """Fetches one image when it is called."""

    dataset: Any
    index: int
    key: int | str

    def __call__(self) -> ImageAtHand:
        """One that its dataset cannot decode is an empty file, and is left out as such."""
        try:
            image = self.dataset[self.index][self.key]
            return b"" if image is None else as_raw_image(image)
        except UNDECODABLE:
            return b""


def read_object(given: Any, test_share: float, seed: int, choices: ReadingChoices) -> ImageDataset:
    """One dataset, or a mapping from the names of splits to datasets."""
    splits = given if isinstance(given, Mapping) else {"train": given}
    in_order = sorted(splits, key=lambda name: (*SPLIT_WORDS, name).index(name))
    names = {split: name for name in reversed(in_order) if (split := split_called(str(name)))}
    if "train" not in names:
        raise IconError(f"The dataset has no split called train, only {some(given)}.")
    parts = [_listing(splits[name], split, choices.columns) for split, name in reversed(names.items())]
    listing, kind = Listing.joined(parts), type(train := splits[names["train"]]).__name__
    if len(parts) == 1 and isinstance(getattr(train, "features", None), Mapping):
        _read_other_columns(listing, train, choices.columns)
    if strangers := [name for name in splits if name not in names.values()]:
        listing.passed_over.append(f"the splits {some(strangers)}")
    request = DatasetRequest(f"This {kind}", Path(), None, "", test_share, seed, choices)
    return listing.dataset(kind.lower(), request, sorts_labels=True)


def _listing(dataset: Any, split: str, chosen: Mapping[str, str]) -> Listing:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise IconError(f"This {type(dataset).__name__} is no dataset: it needs items, and access to them by number.")
    rows, columns = range(len(dataset)), getattr(dataset, "features", None)
    if isinstance(columns, Mapping):  # Hugging Face's, which gives a column without decoding any image
        image_key, label_key = _keys(columns, chosen)
        feature = getattr(columns[label_key], "feature", columns[label_key])  # that of a list's items
        labels, names = dataset[label_key], getattr(feature, "names", None)
    else:
        image_key, label_key = _keys(next(filter(None, (_item(dataset, row) for row in rows)), None), chosen)
        is_plain = hasattr(dataset, "targets") and not getattr(dataset, "target_transform", None)
        labels = (
            dataset.targets if is_plain else [(_item(dataset, row) or {label_key: None})[label_key] for row in rows]
        )
        names = getattr(dataset, "classes", None)
    return Listing(
        f"a Python object, {type(dataset).__name__}",
        [Item(dataset, row, image_key) for row in rows],
        [f"{'train' if split == 'train' else 'test'}/{row}" for row in rows],
        _named([_one_label(label, row) for row, label in enumerate(labels)], names),
        [split] * len(rows),
        ["the dataset's own"],
    )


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


def _read_other_columns(listing: Listing, dataset: Any, chosen: Mapping[str, str]) -> None:
    """Of a Hugging Face dataset that comes as one: those of the split and the groups, by a table's rules."""
    plain = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Value"]
    cells = zip(*(map(cell_of, dataset.with_format(None)[name]) for name in plain), strict=True)
    if "group" in chosen and chosen["group"] not in (*plain, "none"):
        raise IconError(f"The dataset has no column {chosen['group']!r} of plain values, only {some(plain, 8)}.")
    if others := [name for name in plain if name not in (*LABEL_KEYS, chosen.get("label"))]:
        sheet = Sheet(Path("The dataset"), plain, list(map(list, cells)), range(len(dataset)), "parquet")
        varying = [name for name in others if len(set(sheet.cells(name))) > 1]  # one value only says where it is from
        if column := split_column(sheet, varying, chosen):
            listing.splits, listing.split_source = read_splits(sheet, column), [f"the column {column!r}"]
        if group := column_for("group", plain, chosen):
            listing.groups = read_groups(sheet, group)
        listing.doubts_if_drawn = [] if "group" in chosen else doubts_about_groups(sheet, others)


def _keys(item: Any, chosen: Mapping[str, str]) -> tuple[int | str, int | str]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return 0, 1
    if isinstance(item, Mapping):
        wanted = IMAGE_KEYS, [chosen["label"]] if "label" in chosen else LABEL_KEYS
        image, label = (next((key for key in keys if key in item), None) for keys in wanted)
        if image and label:
            return image, label
    raise IconError("A dataset's item must be a pair (image, label), or a dict with the keys 'image' and 'label'.")
