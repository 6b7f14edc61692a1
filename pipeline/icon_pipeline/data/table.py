"""The table of images. Every source is read into it, and a cache is written from it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_core.scenarios import Indices, Mask, dealt_by_tags, hold_out, joined_sets, ranks_within_class
from icon_pipeline.data import labels as spelling
from icon_pipeline.data import tags as tagging
from icon_pipeline.data.images import UNREADABLE, image_digest
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import in_threads, progress
from icon_pipeline.io import Json
from icon_pipeline.options import ReadingOptions

Cells = NDArray[np.object_]

UNLABELLED = "unlabelled"
SPLITS = ("train", "test", UNLABELLED)
ASIDE = "aside"
TABLES = (*SPLITS, ASIDE)
# Why an image is set aside. These are stored.
BY_A_CORRECTION = "left out by a correction"
WITH_ITS_CLASS = "of a class with no training image"
IN_TWO_CLASSES = "in more than one class"
TEST_COPY = "a copy of a training image"
TEXT_COLUMNS = ("ids", "labels", "splits", "tasks", "groups", "reasons")
COLUMNS = (*TEXT_COLUMNS, "images", "digests", "copy_of", "tuned_on")
FEW_IN_TWO_CLASSES = 10
FILES_A_THREAD = 64


@dataclass
class Origin:
    """Where a table is from, and how that was read, for its owner to check."""

    layout: str = "a published dataset"
    folder: Path | None = None  # that the ids are paths under
    split_source: list[str] = field(default_factory=list)
    has_images: bool = True  # imported features have not, and their rows are counted as in their file
    is_published: bool = False
    is_drawn: bool = False  # whether the test split is
    says_all_is_train: bool = False  # so that none is drawn
    passed_over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # each names the other reading, and the flag for it
    notes: list[tuple[str, str]] = field(default_factory=list)  # each a title and a text
    warnings_if_drawn: list[str] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)  # that gave the labels
    tags: list[str] = field(default_factory=list)  # as they were read, if the labels are tags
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
    reasons: Cells  # why it is set aside, and so neither learned nor tested
    digests: NDArray[np.int64]  # 0 until the image has been read
    copy_of: NDArray[np.int64]  # a digest that the copies of one picture share, or 0
    tuned_on: NDArray[np.bool_]  # whether `--adapt` fits the backbone on it
    factors: dict[str, NDArray[np.float64]]
    classes: list[str]  # in the order in which a cache numbers them
    origin: Origin

    @classmethod
    def of(cls, images: Iterable[object] = (), origin: Origin | None = None, **columns: Any) -> "ImageTable":
        """By default without labels. A text stands for a column that has it in every row."""
        own = np.fromiter(images, object)
        blank = dict.fromkeys(TEXT_COLUMNS, np.full(len(own), "", object))
        zeros: Json = {name: np.zeros(len(own), np.int64) for name in ("digests", "copy_of")}
        zeros["tuned_on"] = np.zeros(len(own), bool)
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

    @property
    def tables(self) -> Cells:
        """Where a cache keeps each row: one of `TABLES`."""
        return np.where(self.reasons == "", self.splits, ASIDE)

    def split(self, name: str) -> "ImageTable":
        return self[self.tables == name]

    @property
    def units(self) -> Indices | None:
        """A number that rows share if they must stay on one side of a split. None if no two must."""
        return joined_sets(self.groups, self.copy_of) if any(self.groups) or self.copy_of.any() else None

    @property
    def numbers(self) -> Indices:
        """Each row's class, or -1. Images with tags are all of one class."""
        return (self.labels != "") - 1 if self.has_tags else positions_of(self.labels, self.classes)

    @property
    def has_tags(self) -> bool:
        """Its `classes` are then the tags."""
        return bool(self.origin.tags)

    @property
    def targets(self) -> NDArray[Any]:
        """As a cache stores its labels."""
        return tagging.marks_of(self.labels, self.classes) if self.has_tags else self.numbers

    def names_in(self, labels: Iterable[str]) -> list[str]:
        """Those of the classes or the tags."""
        return tagging.tags_in(labels) if self.has_tags else list(filter(None, dict.fromkeys(labels)))

    def in_order(self) -> "ImageTable":
        """Split after split, as a cache has them."""
        return self[np.argsort(positions_of(self.tables, TABLES), kind="stable")]

    def are_first(self, per_class: int | None) -> Mask:
        """Those of each class in each split, and all unlabelled rows."""
        ranks = ranks_within_class(2 * (self.numbers + 1) + (self.splits == "test"))
        return np.asarray((ranks < (per_class or len(self))) | (self.splits == UNLABELLED))

    def renamed(self, names: Mapping[str, str]) -> "ImageTable":
        classes = list(dict.fromkeys(names.get(name, name) for name in self.classes))
        if self.has_tags:
            return self.changed(
                labels=tagging.renamed_tags(self.labels, names), classes=[*map(tagging.tag_name, classes)]
            )
        return self.changed(labels=[names.get(label, label) for label in self.labels], classes=classes)

    def respelt(self, spellings: Mapping[str, str]) -> "ImageTable":
        if joined := [f"{old!r} → {new!r}" for old, new in spellings.items() if old != new and old in self.classes]:
            self.origin.notes.append(("Joined", f"{some(joined)}, whose images are alike"))
        return self.renamed(spellings)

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
        table = self._tagged(options.keep_label) if self.has_tags or options.tags else self
        labels = table.labels if table.has_tags else self._cleaned_labels(options.keep_label)
        origin = replace(table.origin, folder=self._folder())
        splits = np.where(labels == "", UNLABELLED, table.splits)
        trained = table.classes * ("train" in splits) if table.has_tags else self.names_in(labels[splits == "train"])
        if any(labels) and not trained:
            raise IconError(f"{name} has no training images, only {some(dict.fromkeys(splits))}.")
        tested = "test" if "test" in splits else "val"
        if strangers := sorted(set(table.names_in(labels[splits == tested])) - set(trained)):
            raise IconError(f"The {tested} split of {name} has classes with no training images: {some(strangers)}.")
        splits[splits == tested] = "test"
        if unused := int((splits == "val").sum()):
            origin.passed_over.append(f"{plural(unused, 'validation image')}, since there is a test split")
        classes = sorted(trained, key=spelling.natural_order) if origin.manifests or sorts else trained
        table = table.changed(labels=labels, splits=splits, classes=classes, origin=origin)[splits != "val"]
        table = table._each_once() if origin.manifests else table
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

    def _tagged(self, kept: Sequence[str]) -> "ImageTable":
        """With one row for each image, and each label in its one spelling."""
        uses = Counter(self.origin.tags) + Counter(name for label in self.labels for name in tagging.tags_in([label]))
        given = [name for name, _ in uses.most_common() if name in kept or not spelling.words_for_no_label([name])]
        names = sorted({spelling.plainly(name): name for name in reversed(given)}.values(), key=spelling.natural_order)
        if not names:
            raise IconError("No image has a tag.")
        table = self.with_digests()
        images = list(zip(np.where(table.digests == UNREADABLE, table.ids, table.digests), table.splits, strict=True))
        firsts = positions_of(images, images)
        labels = tagging.labels_of(tagging.joined_rows(tagging.marks_of(table.labels, names), firsts), names)
        table = table.changed(labels=labels, classes=names, origin=replace(table.origin, tags=names))
        table.origin.notes.append(("Read as", "tags, of which an image has any number. For one label, add --no-tags."))
        return table[firsts == np.arange(len(table))]

    def _cleaned_labels(self, kept: Sequence[str]) -> Cells:
        """Without the marks of a missing one, and with each as its class spells it."""
        origin = self.origin
        labels = list(self.without_marks(kept, is_a_table=bool(origin.manifests)).labels)
        if origin.manifests:
            folders = [PurePosixPath(name).parent.name for name in self.ids]
            labels = spelling.as_before_a_spreadsheet(labels, folders, kept, origin.manifests[0])
            labels = spelling.with_one_spelling(labels)
        trained = dict.fromkeys(compress(labels, self.splits == "train"))
        spellings = {spelling.plainly(name): name for name in reversed(trained)}
        others = {name: spellings.get(spelling.plainly(name), name) for name in set(labels) - {"", *trained}}
        labels = [others.get(label, label) for label in labels]
        if respelt := {
            f"{old} → {new}": None for old, new in zip(self.labels, labels, strict=True) if old != new != ""
        }:
            origin.notes.append(("Read as", some(respelt)))
        return np.array(labels, object)

    def without_marks(self, kept: Sequence[str], is_a_table: bool, numbers: bool = True) -> "ImageTable":
        """Words such as NA are no label. With `numbers`, nor is -1."""
        words = spelling.words_for_no_label(set(self.labels), is_a_table) - set(kept)
        if count := sum(label in words for label in self.labels):
            marked = f"{plural(count, 'image')} marked {some(sorted(words))}"
            self.origin.notes.append(("No label", f"{marked}. --keep-label keeps such a word as a class."))
        marks = words | (spelling.marks_of_no_label(set(self.labels) - words) - set(kept) if numbers else set())
        return self.changed(labels=["" if label in marks else label for label in self.labels])

    def with_test_drawn(self, share: float, seed: int) -> "ImageTable":
        """Of all labelled rows, stratified by class and task. Groups and copies stay together."""
        rows = self[self.splits != UNLABELLED]
        strata = rows.numbers + np.unique(rows.tasks, return_inverse=True)[1] * len(self.classes)
        if self.has_tags:
            held = dealt_by_tags(rows.targets, [1 - share, share][: 1 + bool(share)], seed, rows.units) > 0
        elif any(rows.groups):
            held = hold_out(strata, share, seed, groups=rows.units)
        else:  # each picture is drawn once, so that copies in one class change no other's draw
            firsts, pictures = np.unique(joined_sets(rows.copy_of), return_inverse=True)
            held = hold_out(strata[firsts], share, seed)[pictures]
        splits = self.splits.copy()
        splits[splits != UNLABELLED] = np.where(held, "test", "train")
        return self.changed(splits=splits, origin=replace(self.origin, is_drawn=True))

    @property
    def keeps_its_split(self) -> bool:
        """A benchmark's official one stays whole, or no figure on it could be compared with a paper's."""
        return self.origin.is_published and not self.origin.is_drawn

    def in_two_classes(self) -> Mask:
        """Of the rows that are not set aside."""
        counts = (self.reasons == "") & (self.labels != "") & (self.digests != UNREADABLE) & (not self.has_tags)
        first = positions_of(self.digests, self.digests[counts])
        differs = counts & (self.labels != np.append(self.labels[counts], "")[first])
        return np.asarray(counts & np.isin(self.digests, self.digests[differs]))

    def training_copies(self) -> Indices:
        """For each test row, a training row of the same picture, or -1."""
        pictures = joined_sets(np.where(self.digests == UNREADABLE, 0, self.digests), self.copy_of)
        train = np.flatnonzero(self.tables == "train")
        return np.where(self.tables == "test", np.append(train, -1)[positions_of(pictures, pictures[train])], -1)

    def screened(self) -> "ImageTable":
        """With the images set aside that would teach two labels at once, or flatter a score.

        A class that is left with no training image goes, and its test images are set aside.
        """
        is_twice = self.in_two_classes() & (not self.keeps_its_split)
        if is_twice.sum() > max(FEW_IN_TWO_CLASSES, (self.labels != "").sum() / 2):
            raise IconError(
                f"Most images are in more than one class, such as {self.ids[is_twice][0]}. If those are tags, add "
                "--tags.\nIf a class holds the others' images again, take it out."
            )
        table = self.changed(reasons=np.where(is_twice, IN_TWO_CLASSES, self.reasons))
        trained = set(table.labels[table.tables == "train"])
        table = table.changed(classes=[name for name in self.classes if name in trained or self.has_tags])
        is_copy = (table.training_copies() >= 0) & (not self.keeps_its_split)
        is_alone = (table.tables == "test") & (table.numbers < 0)
        reasons = np.where(is_alone, WITH_ITS_CLASS, np.where(is_copy, TEST_COPY, table.reasons))
        if len(self) and all(reasons):
            raise IconError(f"No image is left to learn from or to label. {self.ids[0]} is {reasons[0]}.")
        return table.changed(reasons=reasons).in_order()

    def _each_once(self) -> "ImageTable":
        """Rows that say the same of one file, as those of annotators who agree do, become one."""
        said = list(zip(self.ids, self.labels, self.splits, strict=True))
        is_first = positions_of(said, said) == np.arange(len(self))
        if repeats := int((~is_first).sum()):
            self.origin.passed_over.append(f"{plural(repeats, 'row')} with a file and a label that an earlier row has")
        return self[is_first]

    def _folder(self) -> Path | None:
        for image, name in zip(self.images[:1], self.ids[:1], strict=True):
            parts = PurePosixPath(name).parts
            if isinstance(image, str) and Path(image).parts[-len(parts) :] == parts:
                return Path(*Path(image).parts[: -len(parts)])
        return None
