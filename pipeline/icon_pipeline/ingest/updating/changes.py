"""How a dataset has changed since its cache was made. A row is known by its image's content, and else by its path."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_core.scenarios import Indices
from icon_pipeline.cache.reader import Cache
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.caches import Changes
from icon_pipeline.storage.digests import digest, positions_of

ROW_COLUMNS = {"class_names", "source_id", "labels", "tuned_on", "content"}


def is_unchanged(cache: Cache, dataset: ImageDataset, fingerprint: str) -> bool:
    """An older format has no digest of each image, and goes by the dataset's fingerprint alone."""
    if cache.splits != tuple(dataset.splits):
        return False
    tables = [(cache.table(name), split.contents) for name, split in dataset.splits.items()]
    same_contents = all(
        table.holds("content", keys) for table, keys in tables if table.has("content") and keys is not None
    )
    return same_contents and cache.header.settings.dataset.fingerprint == fingerprint


@dataclass(frozen=True)
class Match:
    """For each image of a dataset, a row of the cache or -1."""

    same_content: Indices  # whose features it can have
    same_row: Indices  # that, or else the row that had its path

    @classmethod
    def of(cls, stored: "StoredRows", split: ImageSplit) -> "Match":
        assert split.contents is not None
        by_path = positions_of(np.array(split.ids), stored.ids)
        by_content = positions_of(split.contents, stored.contents)
        is_in_place = (by_path >= 0) & (stored.contents[by_path] == split.contents)
        same_content = np.where(is_in_place, by_path, by_content)
        return cls(same_content, np.where(same_content >= 0, same_content, by_path))


class StoredRows:
    """A cache's rows, split after split."""

    def __init__(self, cache: Cache, dataset: ImageDataset) -> None:
        tables = [cache.table(name) for name in cache.splits]
        if any(set(group.damaged_columns()) & ROW_COLUMNS for group in (cache, *tables)):
            raise IconError(
                f"{cache.path} is damaged in what says which image each row is, and the dataset has changed since it "
                "was begun. Restore it from a copy, or delete it and extract again."
            )
        self.ids = np.concatenate([table.column("source_id") for table in tables])
        labels = np.concatenate([table.column("labels") for table in tables])
        self.class_names, self.names = cache.class_names, np.array([*cache.class_names, ""])[labels]
        self.is_labelled = labels >= 0
        self.is_test = (np.arange(len(labels)) >= tables[0].rows) & self.is_labelled
        self.tuned_on = np.zeros(len(labels), dtype=bool)
        if tables[0].has("tuned_on"):
            self.tuned_on[: tables[0].rows] = tables[0].column("tuned_on")
        self.is_known = True  # whether the contents are
        if tables[0].has("content"):
            self.contents = np.concatenate([table.column("content") for table in tables])
        elif cache.header.settings.precision == "imported":
            self.contents = np.asarray(dataset.joined().contents)  # which was made from the cache
        else:
            self.contents = self._contents_by_fingerprint(cache, dataset, labels)

    def _contents_by_fingerprint(self, cache: Cache, dataset: ImageDataset, labels: Indices) -> NDArray[np.int64]:
        """Where an older format's images are all still there with their fingerprint, they are taken to be the same."""
        whole = dataset.joined()
        rows = positions_of(self.ids, np.array(whole.ids))
        assert whole.contents is not None
        if (rows >= 0).all():
            train, test = replace(whole.take(rows), labels=labels).divided(self.is_test)
            fingerprint = digest(cache.class_names, train.fingerprint(), test.fingerprint())
            if fingerprint == cache.header.settings.dataset.fingerprint:
                return whole.contents[rows]
        self.is_known = False
        return np.zeros(len(rows), dtype=np.int64)

    def with_splits_kept(self, dataset: ImageDataset) -> ImageDataset:
        """Where the test split is drawn by lot, only new images of new groups take part in the draw."""
        if dataset.test.drawn_from is None:
            return dataset
        whole, held = dataset.test.drawn_from
        rows = Match.of(self, whole).same_row
        rows = np.where(self.is_labelled[rows], rows, -1)
        if whole.groups:
            sides = {group: self.is_test[row] for group, row in zip(whole.groups, rows, strict=True) if row >= 0}
            held = np.array([sides.get(group, drawn) for group, drawn in zip(whole.groups, held, strict=True)])
        train, test = whole.divided(np.where(rows >= 0, self.is_test[rows], held))
        return replace(dataset, train=train, test=test)

    def has_any_of(self, dataset: ImageDataset) -> bool:
        """Whether an image of the dataset is among its labelled rows, or among any if it has none."""
        match = Match.of(self, dataset.joined())
        rows = match.same_content if self.is_known else match.same_row
        return bool((self.is_labelled | ~self.is_labelled.any())[rows[rows >= 0]].any())

    def changes(self, dataset: ImageDataset) -> Changes:
        whole = dataset.joined()
        match, ids = Match.of(self, whole), np.array(whole.ids)
        rows, is_in_place = match.same_row, self.ids[match.same_row] == ids
        # A copy of an image is an addition, however little it costs.
        is_known = (rows >= 0) & (is_in_place | ~np.isin(rows, rows[is_in_place]))
        is_known &= is_in_place | (positions_of(rows, rows) == np.arange(len(rows)))
        is_relabelled = is_known & (self.names[rows] != np.array([*dataset.class_names, ""])[whole.labels])
        is_test = (np.arange(len(rows)) >= len(dataset.train.ids)) & (whole.labels >= 0)
        if moved := int(
            (is_known & self.is_labelled[rows] & (whole.labels >= 0) & (self.is_test[rows] != is_test)).sum()
        ):
            images = plural(moved, "image")
            note(f"Warning: the dataset has moved {images} between its splits. An earlier model may know them.")
        return Changes(
            added=int((~is_known).sum()),
            removed=len(self.ids) - int(is_known.sum()),
            edited=int((is_known & (match.same_content < 0)).sum()) if self.is_known else 0,
            renamed=int((is_known & ~is_in_place & ~is_relabelled).sum()),
            relabelled=int(is_relabelled.sum()),
            classes_added=sorted(set(dataset.class_names) - set(self.class_names)),
            classes_removed=sorted(set(self.class_names) - set(dataset.class_names)),
        )


def in_words(changes: Changes) -> str:
    counts = [f"{count:,} {kind}" for kind, count in changes if isinstance(count, int) and count]
    parts = [f"images: {', '.join(counts)}"] if counts else []
    parts += [
        f"{kind.replace('_', ' ')}: {some(names)}" for kind, names in changes if isinstance(names, list) and names
    ]
    return f"The dataset has changed ({'; '.join(parts) or 'in its order or its other columns'})."
