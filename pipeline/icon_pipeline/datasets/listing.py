"""Images with the names of their labels, as any layout gives them, and the dataset that they make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, Understood, natural_order
from icon_pipeline.datasets.images import RawImage
from icon_pipeline.datasets.labels import marks_of_no_label
from icon_pipeline.datasets.naming import with_one_spelling
from icon_pipeline.datasets.registry import DatasetRequest

BY_ROW = ("images", "ids", "labels", "splits")


@dataclass
class Listing:
    layout: str
    images: list[RawImage]
    ids: list[str]
    labels: list[str]
    splits: list[str]  # train, test or val
    split_source: list[str] = field(default_factory=list)
    tasks: list[str] | None = None
    factors: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)  # that were read
    passed_over: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    split_tables: list[Path] = field(default_factory=list)  # that were read for their splits alone
    groups: list[str] | None = None
    doubts_if_drawn: list[str] = field(default_factory=list)
    says_all_is_train: bool = False  # so that no test split is drawn
    pile: list[tuple[RawImage, str]] = field(default_factory=list)  # the images that have no label, with their ids

    @classmethod
    def joined(cls, parts: Sequence["Listing"]) -> "Listing":
        """Tasks, groups and factors stay if every part has them."""
        whole = cls("; ".join(dict.fromkeys(part.layout for part in parts)), [], [], [], [])
        for part in parts:
            for name in (*BY_ROW, "split_source", "tables", "passed_over", "doubts", "doubts_if_drawn", "pile"):
                getattr(whole, name).extend(getattr(part, name))
        whole.says_all_is_train = all(part.says_all_is_train for part in parts)
        if all(part.groups is not None for part in parts):
            whole.groups = [group for part in parts for group in part.groups or ()]
        if all(part.tasks is not None for part in parts):
            whole.tasks = [task for part in parts for task in part.tasks or ()]
        elif any(part.tasks for part in parts):
            whole.passed_over.append("the tasks, which not every table gives")
        for name in dict.fromkeys(name for part in parts for name in part.factors):
            columns = [part.factors.get(name, np.full(len(part.ids), np.nan)) for part in parts]
            whole.factors[name] = np.concatenate(columns)
        return whole

    def keep(self, rows: Sequence[int]) -> None:
        for name in (*BY_ROW, "tasks", "groups"):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, [values[row] for row in rows])
        self.factors = {name: values[rows] for name, values in self.factors.items()}

    def dataset(self, name: str, request: DatasetRequest, sorts_labels: bool = False) -> ImageDataset:
        """Tests on the test rows, or else the validation rows, or else a drawn share. A table's labels are sorted."""
        self._set_aside_unlabelled()
        pile = ImageSplit.without_labels(self.pile)
        if not self.labels:
            return ImageDataset.of_a_pile(name, pile)
        labels = with_one_spelling(self.labels) if self.tables else self.labels
        if respelt := sorted(set(self.labels) - set(labels)):
            self.doubts.append(f"These labels are taken for other spellings of a number: {some(respelt)}.")
        splits = np.array(self.splits)
        trained = list(dict.fromkeys(label for label, split in zip(labels, splits, strict=True) if split == "train"))
        if not trained:
            raise IconError(f"{request.name} has no training images, only {some(dict.fromkeys(self.splits))}.")
        names = sorted(trained, key=natural_order) if self.tables or sorts_labels else trained
        index = {name: label for label, name in enumerate(names)}
        numbers = np.array([index.get(label, -1) for label in labels], dtype=np.int64)
        rows = ImageSplit(self.images, self.ids, numbers, self.tasks, self.factors, groups=self.groups)

        tested = "test" if "test" in self.splits else "val"
        train, held = rows.take(np.flatnonzero(splits == "train")), np.flatnonzero(splits == tested)
        if strangers := sorted({labels[row] for row in held} - index.keys()):
            raise IconError(
                f"The {tested} split of {request.name} has classes with no training images: {some(strangers)}."
            )
        if tested == "test" and "val" in self.splits:
            self.passed_over.append(
                plural(self.splits.count("val"), "validation image") + ", since there is a test split"
            )
        test, source = rows.take(held), some(dict.fromkeys(self.split_source))
        if shared := sorted(set(train.groups or ()) & set(test.groups or ())):
            self.doubts.append(f"The given split is kept, and it has these groups on both sides: {some(shared)}.")
        if not len(held):
            (train, test), source = self._drawn(train, request), ""
        passed_over, doubts = (list(dict.fromkeys(texts)) for texts in (self.passed_over, self.doubts))
        return ImageDataset(name, names, train, test, None, Understood(self.layout, source, passed_over, doubts), pile)

    def _set_aside_unlabelled(self) -> None:
        marks = marks_of_no_label(self.labels)
        if pile := [(self.images[row], self.ids[row]) for row, label in enumerate(self.labels) if label in marks]:
            self.pile += pile
            self.keep([row for row, label in enumerate(self.labels) if label not in marks])

    def _drawn(self, rows: ImageSplit, request: DatasetRequest) -> tuple[ImageSplit, ImageSplit]:
        if self.says_all_is_train and request.test_share:
            self.doubts.append("Every row is marked for training, so none is tested. --column split=none draws some.")
            return rows, rows.take(np.zeros(0, np.int64))
        self.doubts += self.doubts_if_drawn if request.test_share else []
        return rows.cut(request.test_share, request.seed)
