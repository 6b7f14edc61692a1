"""Which images a model has learned, by a short digest of each, and how many of each class."""

from dataclasses import dataclass, field

import numpy as np

from icon_core.scenarios import Indices
from icon_pipeline.storage.digests import positions_of


@dataclass(frozen=True)
class Ledger:
    counts: list[int | None] = field(default_factory=list)  # None for a class that an older file has no count of
    keys: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: Indices = field(default_factory=lambda: np.zeros(0, np.int64))

    def with_rows(self, labels: Indices, classes: int, keys: Indices | None) -> "Ledger":
        """Rows without keys are only counted."""
        earlier = [*self.counts, *[0] * (classes - len(self.counts))]
        added = np.bincount(labels, minlength=classes).tolist()
        counts = [None if count is None else count + more for count, more in zip(earlier, added, strict=True)]
        if keys is None:
            return Ledger(counts, self.keys, self.labels)
        return Ledger(counts, np.concatenate([self.keys, keys]), np.concatenate([self.labels, labels]))

    def learned_as(self, keys: Indices) -> Indices:
        """Each image's class, or -1 if it was not learned."""
        return np.append(self.labels, -1)[positions_of(keys, self.keys)]

    def unrecorded(self) -> list[int]:
        """The classes that have images without a key."""
        recorded = np.bincount(self.labels, minlength=len(self.counts)).tolist()
        return [label for label, count in enumerate(self.counts) if count != recorded[label]]

    def followed_by(self, other: "Ledger") -> "Ledger":
        labels = np.concatenate([self.labels, other.labels + len(self.counts)])
        return Ledger(self.counts + other.counts, np.concatenate([self.keys, other.keys]), labels)

    def regrouped(self, places: Indices) -> "Ledger":
        counts: list[int | None] = [0] * (places.max() + 1)
        for place, count in zip(places.tolist(), self.counts, strict=True):
            if place >= 0:
                so_far = counts[place]
                counts[place] = None if so_far is None or count is None else so_far + count
        labels = places[self.labels]
        return Ledger(counts, self.keys[labels >= 0], labels[labels >= 0])
