"""Images with the names of their labels, as any layout gives them, and the dataset that they make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, Understood, natural_order
from icon_pipeline.datasets.images import RawImage
from icon_pipeline.datasets.naming import with_one_spelling
from icon_pipeline.datasets.registry import DatasetRequest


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

    @classmethod
    def joined(cls, parts: Sequence["Listing"]) -> "Listing":
        """Tasks and factors stay if every part has them."""
        whole = cls("; ".join(dict.fromkeys(part.layout for part in parts)), [], [], [], [])
        for part in parts:
            for name in ("images", "ids", "labels", "splits", "split_source", "tables", "passed_over", "doubts"):
                getattr(whole, name).extend(getattr(part, name))
        if all(part.tasks is not None for part in parts):
            whole.tasks = [task for part in parts for task in part.tasks or ()]
        elif any(part.tasks for part in parts):
            whole.passed_over.append("the tasks, which not every table gives")
        for name in dict.fromkeys(name for part in parts for name in part.factors):
            columns = [part.factors.get(name, np.full(len(part.ids), np.nan)) for part in parts]
            whole.factors[name] = np.concatenate(columns)
        return whole

    def dataset(self, name: str, request: DatasetRequest) -> ImageDataset:
        """Tests on the test rows, or else the validation rows, or else a drawn share."""
        labels = with_one_spelling(self.labels) if self.tables else self.labels
        splits, passed_over, doubts = np.array(self.splits), list(self.passed_over), list(self.doubts)
        if respelt := sorted(set(self.labels) - set(labels)):
            doubts.append(f"These labels are taken for other spellings of a number: {some(respelt)}.")
        trained = list(dict.fromkeys(label for label, split in zip(labels, splits, strict=True) if split == "train"))
        if not trained:
            raise IconError(f"{request.name} has no training images, only {some(dict.fromkeys(self.splits))}.")
        names = sorted(trained, key=natural_order) if self.tables else trained
        index = {name: label for label, name in enumerate(names)}
        numbers = np.array([index.get(label, -1) for label in labels], dtype=np.int64)
        rows = ImageSplit(self.images, self.ids, numbers, self.tasks, self.factors)

        tested = "test" if "test" in self.splits else "val"
        train, held = rows.take(np.flatnonzero(splits == "train")), np.flatnonzero(splits == tested)
        if strangers := sorted({labels[row] for row in held} - index.keys()):
            raise IconError(
                f"The {tested} split of {request.name} has classes with no training images: {some(strangers)}."
            )
        if tested == "test" and "val" in self.splits:
            passed_over.append(f"{self.splits.count('val'):,} validation images, since there is a test split")
        if len(held):
            test, source = rows.take(held), some(dict.fromkeys(self.split_source))
        else:
            (train, test), source = train.cut(request.test_share, request.seed), ""
        understood = Understood(self.layout, source, list(dict.fromkeys(passed_over)), list(dict.fromkeys(doubts)))
        return ImageDataset(name, names, train, test, understood=understood)
