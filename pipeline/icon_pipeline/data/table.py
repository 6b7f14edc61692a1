"""The table of images. Every source is read into it, and a cache is written from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_core.scenarios import Indices, hold_out, hold_out_together, ranks_within_class
from icon_pipeline.data.images import image_digest
from icon_pipeline.data.labels import marks_of_no_label, natural_order, with_one_spelling
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import in_threads, progress
from icon_pipeline.io import Json
from icon_pipeline.options import ReadingOptions

Cells = NDArray[np.object_]

UNLABELLED = "unlabelled"
SPLITS = ("train", "test", UNLABELLED)
TEXT_COLUMNS = ("ids", "labels", "splits", "tasks", "groups")
COLUMNS = (*TEXT_COLUMNS, "images", "digests", "tuned_on")
FILES_A_THREAD = 64


@dataclass
class Origin:
    """Where a table is from, and how that was read, for its owner to check."""

    layout: str = "a published dataset"
    folder: Path | None = None  # that the ids are paths under
    split_source: list[str] = field(default_factory=list)
    has_images: bool = True  # imported features have not, and their rows are counted as in their file
    is_drawn: bool = False  # whether the test split is
    says_all_is_train: bool = False  # so that none is drawn
    passed_over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # each names the other reading, and the flag for it
    warnings_if_drawn: list[str] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)  # that gave the labels
    exemplars: int | None = None  # the memory size that a benchmark's protocol sets


@dataclass(frozen=True)
class ImageTable:
    """One row for each image. A label, a task or a group that a row lacks is empty."""

    ids: Cells  # what the dataset calls it: mostly its path there
    images: Cells  # each a `RawImage`
    labels: Cells
    splits: Cells  # one of `SPLITS`, or before `settled` also val
    tasks: Cells
    groups: Cells  # rows of one group, such as a patient, stay on one side of a drawn split
    digests: NDArray[np.int64]  # 0 until the image has been read
    tuned_on: NDArray[np.bool_]  # whether `--adapt` fits the backbone on it
    factors: dict[str, NDArray[np.float64]]
    classes: list[str]  # in the order in which a cache numbers them
    origin: Origin

    @classmethod
    def of(cls, images: Iterable[object] = (), origin: Origin | None = None, **columns: Any) -> "ImageTable":
        """By default without labels. A text stands for a column that has it in every row."""
        own = np.fromiter(images, object)
        blank = dict.fromkeys(TEXT_COLUMNS, np.full(len(own), "", object))
        zeros: Json = {"digests": np.zeros(len(own), np.int64), "tuned_on": np.zeros(len(own), bool)}
        table = cls(images=own, factors={}, classes=[], origin=origin or Origin(), **blank, **zeros)
        return table.changed(**{"splits": UNLABELLED} | columns)

    @classmethod
    def joined(cls, parts: Sequence["ImageTable"]) -> "ImageTable":
        """It has the first one's classes, and what each one's origin lists. A factor that a part lacks is NaN."""
        origins = [vars(part.origin) for part in parts]
        lists = [key for key, value in origins[0].items() if isinstance(value, list)]
        listed: Json = {key: list(dict.fromkeys(item for one in origins for item in one[key])) for key in lists}
        factors = {
            name: np.concatenate([part.factors.get(name, np.full(len(part), np.nan)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.factors)
        }
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS}
        return parts[0].changed(**columns, factors=factors, origin=replace(parts[0].origin, **listed))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "ImageTable":
        factors = {name: values[rows] for name, values in self.factors.items()}
        return self.changed(**{name: getattr(self, name)[rows] for name in COLUMNS}, factors=factors)

    def changed(self, **fields: Any) -> "ImageTable":
        for name in fields.keys() & TEXT_COLUMNS:
            cells = fields[name]
            fields[name] = np.full(len(self), cells, object) if isinstance(cells, str) else np.asarray(cells, object)
        return replace(self, **fields)

    def split(self, name: str) -> "ImageTable":
        return self[self.splits == name]

    @property
    def numbers(self) -> Indices:
        """Each row's class, or -1."""
        return positions_of(self.labels, self.classes)

    def in_order(self) -> "ImageTable":
        """Split after split, as a cache has them."""
        return self[np.argsort(positions_of(self.splits, SPLITS), kind="stable")]

    def first(self, per_class: int | None) -> "ImageTable":
        """Those of each class in each split, and all unlabelled rows."""
        ranks = ranks_within_class(2 * (self.numbers + 1) + (self.splits == "test"))
        return self[(ranks < (per_class or len(self))) | (self.splits == UNLABELLED)]

    def renamed(self, names: Mapping[str, str]) -> "ImageTable":
        classes = list(dict.fromkeys(names.get(name, name) for name in self.classes))
        return self.changed(labels=[names.get(label, label) for label in self.labels], classes=classes)

    def with_digests(self) -> "ImageTable":
        digests = self.digests.copy()
        unread = np.flatnonzero(digests == 0)
        with progress("Reading", len(unread), "files") as advance:

            def read(start: int) -> None:
                rows = unread[start : start + FILES_A_THREAD]
                digests[rows] = list(map(image_digest, self.images[rows]))
                advance(len(rows))

            in_threads(read, range(0, len(unread), FILES_A_THREAD))
        return self.changed(digests=digests)

    def settled(self, name: str, options: ReadingOptions, sorts: bool = False) -> "ImageTable":
        """As a source gives it, to one with classes and a test split: its own, its validation rows, or a drawn one."""
        origin = replace(self.origin, folder=self._folder())
        marks = marks_of_no_label(list(self.labels))
        given = ["" if label in marks else label for label in self.labels]
        labels = np.array(with_one_spelling(given) if origin.manifests else given, object)
        if respelt := sorted(set(given) - set(labels)):
            origin.warnings.append(f"These labels are taken for other spellings of a number: {some(respelt)}.")
        splits = np.where(labels == "", UNLABELLED, self.splits)
        trained = list(dict.fromkeys(labels[splits == "train"]))
        if any(labels) and not trained:
            raise IconError(f"{name} has no training images, only {some(dict.fromkeys(splits))}.")
        tested = "test" if "test" in splits else "val"
        if strangers := sorted(set(labels[splits == tested]) - set(trained)):
            raise IconError(f"The {tested} split of {name} has classes with no training images: {some(strangers)}.")
        splits[splits == tested] = "test"
        if unused := int((splits == "val").sum()):
            origin.passed_over.append(f"{plural(unused, 'validation image')}, since there is a test split")
        classes = sorted(trained, key=natural_order) if origin.manifests or sorts else trained
        table = self.changed(labels=labels, splits=splits, classes=classes, origin=origin)[splits != "val"]
        if any(table.tasks) and not all(table.tasks[table.labels != ""]):
            origin.passed_over.append("the tasks, which not every table gives")
            table = table.changed(tasks="")
        if shared := sorted(set(table.split("train").groups) & set(table.split("test").groups) - {""}):
            origin.warnings.append(f"The given split is kept, and it has these groups on both sides: {some(shared)}.")
        if origin.says_all_is_train and options.test_share:
            origin.warnings.append("Every row is marked for training, so none is tested. --column split=none draws.")
        elif trained and "test" not in splits:
            origin.warnings += origin.warnings_if_drawn if options.test_share else []
            return table.with_test_drawn(options.test_share, options.seed)
        return table

    def with_test_drawn(self, share: float, seed: int) -> "ImageTable":
        """Stratified by class and task. A row with no group is one by itself."""
        train = self.split("train")
        strata = train.numbers + np.unique(train.tasks, return_inverse=True)[1] * len(self.classes)
        if any(train.groups):
            groups = np.unique(np.where(train.groups == "", "/" + train.ids, train.groups), return_inverse=True)[1]
            held = hold_out_together(strata, groups, share, seed)
        else:
            held = hold_out(strata, share, seed)
        splits = self.splits.copy()
        splits[splits == "train"] = np.where(held, "test", "train")
        return self.changed(splits=splits, origin=replace(self.origin, is_drawn=True))

    def _folder(self) -> Path | None:
        for image, name in zip(self.images[:1], self.ids[:1], strict=True):
            parts = PurePosixPath(name).parts
            if isinstance(image, str) and Path(image).parts[-len(parts) :] == parts:
                return Path(*Path(image).parts[: -len(parts)])
        return None
