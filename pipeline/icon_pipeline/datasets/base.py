"""Labelled images, whatever they were read from."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.scenarios import hold_out, hold_out_together, ranks_within_class
from icon_pipeline.datasets.images import RawImage, at_hand, content_key
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.environment.terminal import progress
from icon_pipeline.storage.digests import digest

FILES_HASHED_IN_FULL = 256
FILES_A_THREAD = 64


@dataclass(frozen=True)
class ImageSplit:
    images: Sequence[RawImage]
    ids: list[str]
    labels: NDArray[np.int64]
    tasks: list[str] | None = None
    factors: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    contents: NDArray[np.int64] | None = None  # each image's `content_key`, once they have been read
    drawn_from: "tuple[ImageSplit, NDArray[np.bool_]] | None" = None  # of a test split that `cut` made: all, and which
    groups: list[str] | None = None  # rows of one group, such as a patient, stay on one side of a drawn split

    @classmethod
    def without_labels(cls, pile: Sequence[tuple[RawImage, str]] = ()) -> "ImageSplit":
        """From images and their ids."""
        return cls([image for image, _ in pile], [name for _, name in pile], np.full(len(pile), -1, dtype=np.int64))

    def take(self, rows: NDArray[np.int64]) -> "ImageSplit":
        return ImageSplit(
            [self.images[row] for row in rows],
            [self.ids[row] for row in rows],
            self.labels[rows],
            None if self.tasks is None else [self.tasks[row] for row in rows],
            {name: values[rows] for name, values in self.factors.items()},
            None if self.contents is None else self.contents[rows],
            groups=None if self.groups is None else [self.groups[row] for row in rows],
        )

    def with_contents(self) -> "ImageSplit":
        if self.contents is not None:
            return self
        blocks = [self.images[start : start + FILES_A_THREAD] for start in range(0, len(self.images), FILES_A_THREAD)]
        keys: list[int] = []
        with ThreadPoolExecutor(cpu_count()) as pool, progress("Reading", len(self.images), "files") as advance:
            for block in pool.map(lambda images: list(map(content_key, images)), blocks):
                keys += block
                advance(len(block))
        return replace(self, contents=np.array(keys, dtype=np.int64))

    def folder(self) -> Path | None:
        """The one that the ids are paths under, if they are."""
        if not self.ids:
            return None
        image, parts = self.images[0], PurePosixPath(self.ids[0]).parts
        is_under = isinstance(image, str) and Path(image).parts[-len(parts) :] == parts
        return Path(*Path(str(image)).parts[: -len(parts)]) if is_under else None

    def cut(self, test_share: float, seed: int) -> tuple["ImageSplit", "ImageSplit"]:
        """A seeded split, stratified by class and task."""
        strata = self.labels
        if self.tasks is not None:
            strata = strata + np.unique(self.tasks, return_inverse=True)[1] * (strata.max() + 1)
        if self.groups is None:
            return self.divided(hold_out(strata, test_share, seed))
        return self.divided(hold_out_together(strata, np.unique(self.groups, return_inverse=True)[1], test_share, seed))

    def divided(self, held: NDArray[np.bool_]) -> tuple["ImageSplit", "ImageSplit"]:
        return self.take(np.flatnonzero(~held)), replace(self.take(np.flatnonzero(held)), drawn_from=(self, held))

    def fingerprint(self) -> str:
        """Covers every name, label and file size, and the content of an evenly spread sample."""
        sizes = [_size(image) for image in self.images]
        sample = self.images[:: max(1, -(-len(self.images) // FILES_HASHED_IN_FULL))]
        contents = [digest(_content(image)) for image in sample]
        factors = {name: digest(values) for name, values in self.factors.items()}
        return digest(self.ids, self.labels, self.tasks, factors, sizes, contents)


@dataclass(frozen=True)
class Understood:
    """How an input was read, for its owner to check."""

    layout: str = "a published dataset"
    split_source: str = "the dataset's own"
    passed_over: Sequence[str] = ()
    doubts: Sequence[str] = ()  # each names the other reading, and the flag for it
    renamed: Sequence[str] = ()  # by `--class-names`, each as "label → name"


@dataclass(frozen=True)
class ImageDataset:
    name: str
    class_names: list[str]
    train: ImageSplit
    test: ImageSplit
    exemplars: int | None = None  # the memory size that the benchmark's protocol sets
    understood: Understood = field(default_factory=Understood)
    unlabelled: ImageSplit = field(default_factory=ImageSplit.without_labels)
    folder: Path | None = None  # that the ids are paths under, where the training images do not show it

    @classmethod
    def of_a_pile(cls, name: str, pile: ImageSplit) -> "ImageDataset":
        nothing = ImageSplit.without_labels()
        return cls(name, [], nothing, nothing, None, Understood("images without labels"), pile, pile.folder())

    @property
    def splits(self) -> dict[str, ImageSplit]:
        return {"train": self.train, "test": self.test} | (
            {"unlabelled": self.unlabelled} if self.unlabelled.ids else {}
        )

    @property
    def examples(self) -> ImageSplit:
        """Where a backbone is checked or taught: the training images, or without any the unlabelled ones."""
        return self.train if self.train.ids else self.unlabelled

    def with_contents(self) -> "ImageDataset":
        train, test, pile = (split.with_contents() for split in (self.train, self.test, self.unlabelled))
        return replace(self, train=train, test=test, unlabelled=pile)

    def joined(self) -> ImageSplit:
        """All splits in turn. A row without a task gets the last one, and a factor that it lacks is NaN."""
        splits, tasks = self.splits.values(), self.train.tasks
        assert all(split.contents is not None for split in splits)
        return ImageSplit(
            [image for split in splits for image in split.images],
            [name for split in splits for name in split.ids],
            np.concatenate([split.labels for split in splits]),
            tasks and [task for split in splits for task in split.tasks or tasks[-1:] * len(split.ids)],
            {
                name: np.concatenate([split.factors.get(name, np.full(len(split.ids), np.nan)) for split in splits])
                for name in self.train.factors
            },
            np.concatenate([np.asarray(split.contents, np.int64) for split in splits]),
        )

    def first(self, per_class: int) -> "ImageDataset":
        train, test = (split.take(first_rows(split.labels, per_class)) for split in (self.train, self.test))
        return replace(self, train=train, test=test)

    def fingerprint(self) -> str:
        return digest(self.class_names, *(split.fingerprint() for split in self.splits.values()))


def first_rows(labels: NDArray[np.int64], per_class: int | None) -> NDArray[np.int64]:
    """The first `per_class` rows of each class, in their original order."""
    return np.flatnonzero(ranks_within_class(labels) < (per_class or len(labels)))


def natural_order(name: str) -> tuple[int, int, str]:
    return (0, int(name), name) if name.isdecimal() else (1, 0, name)


def distinct_names(names: Sequence[str], keys: Sequence[object]) -> list[str]:
    """Adds its key to each name that several classes share."""
    uses = Counter(names)
    return [f"{name} ({key})" if uses[name] > 1 else name for name, key in zip(names, keys, strict=True)]


def _size(image: RawImage) -> int:
    if callable(image):
        return -1
    if not isinstance(image, str):
        return len(image)
    try:
        return Path(image).stat().st_size
    except (OSError, ValueError):
        return -1


def _content(image: RawImage) -> NDArray[Any] | bytes:
    image = at_hand(image)
    if not isinstance(image, str):
        return image
    if not Path(image).is_file():
        return b""
    try:
        with Path(image).open("rb") as file:
            return file.read(2**20)
    except OSError:
        return b""
