"""What a model has learned: each image's digest, label and source, the test images, and the user's edits."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import Overlap, plural
from icon_core.learner import Learner
from icon_core.scenarios import Indices, Mask
from icon_core.statistics.shares import Additive, Summary, total
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.labels import canonical, plainly
from icon_pipeline.digests import digest, positions_of, row_digests
from icon_pipeline.io import Json
from icon_pipeline.migrations import Arrays
from icon_pipeline.model.records import ModelHeader, Source, StoredShare
from icon_pipeline.tensor_files import prefixed, under

FORGOTTEN = ""
NONE = np.zeros(0, np.int64)


class Share(NamedTuple):
    """Images that were learned together."""

    source: Source
    serial: int  # a later one has a higher one
    digests: Indices
    labels: Indices
    is_whole: bool = True  # whether all its images have a digest
    is_exact: bool = True  # whether its pooled statistics are free of classes that it has lost
    summary: Summary | None = None  # None of a model's only share, and for a method whose statistics do not add

    def only(self, kept: Mask) -> "Share":
        return self._replace(digests=self.digests[kept], labels=self.labels[kept])

    def regrouped(self, places: Tensor) -> "Share":
        summary = self.summary and self.summary._replace(classes=places.cpu()[self.summary.classes])
        return self._replace(labels=places.cpu().numpy()[self.labels], summary=summary)

    def joined(self, newer: "Share", learner: Learner, device: torch.device) -> "Share":
        summary = None
        if isinstance(learner, Additive) and self.summary and newer.summary:
            summary = Summary.of(*total(learner, [self.summary, newer.summary], device))
        images = np.append(self.digests, newer.digests), np.append(self.labels, newer.labels)
        flags = self.is_whole and newer.is_whole, self.is_exact and newer.is_exact
        return Share(self.source, newer.serial, *images, *flags, summary)

    def moved(self, known: int, learner: Learner, own: Learner, device: torch.device) -> "Share":
        """From its `own` learner to another, after that one's `known` classes."""
        summary = None
        if isinstance(learner, Additive) and isinstance(own, Additive) and self.summary:
            classes, statistics = total(own, [self.summary], device)
            learner.adopt(statistics, own)
            summary = Summary.of(classes + known, statistics)
        return self._replace(labels=self.labels + known, summary=summary)


@dataclass(frozen=True)
class Ledger:
    counts: list[int | None] = field(default_factory=list)  # None for a class that an older file has no count of
    shares: tuple[Share, ...] = ()
    tested: Indices = field(default_factory=NONE.copy)  # the test images of the caches that it has learned from
    edits: Mapping[str, str] = field(default_factory=dict)  # from the `edit_key` of a class's old name to its new one
    batches: tuple[str, ...] = ()  # the `batch_digest` of each batch whose images have none of their own

    @cached_property
    def digests(self) -> Indices:
        return np.concatenate([NONE, *(share.digests for share in self.shares)])

    @cached_property
    def labels(self) -> Indices:
        return np.concatenate([NONE, *(share.labels for share in self.shares)])

    @property
    def next_serial(self) -> int:
        return 1 + max((share.serial for share in self.shares), default=0)

    def by_share(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(values, np.cumsum([len(share.digests) for share in self.shares], dtype=int))[:-1]

    def are_from(self, source: Source) -> Mask:
        sizes = [len(share.digests) for share in self.shares]
        return np.repeat(np.array([share.source.name == source.name for share in self.shares], bool), sizes)

    def digests_of(self, rows: Rows) -> Indices:
        """As it has them. Rows that it learned from a cache without digests are known by their features."""
        digests = np.array(rows.digests)
        unseen = np.flatnonzero(~np.isin(digests, self.digests))
        by_features = row_digests(rows.features[unseen])
        digests[unseen] = np.where(np.isin(by_features, self.digests), by_features, digests[unseen])
        return digests

    def learned_as(self, digests: Indices) -> Indices:
        """Each image's class, or -1 if it was not learned."""
        return np.append(self.labels, -1)[positions_of(digests, self.digests)]

    def has_learned(self, rows: Rows) -> Mask:
        return np.isin(self.digests_of(rows), self.digests)

    def unrecorded(self) -> dict[int, int | None]:
        """For each class that has images without a digest, how many, if that is known."""
        recorded = np.bincount(self.labels, minlength=len(self.counts)).tolist()
        return {label: n and n - recorded[label] for label, n in enumerate(self.counts) if n != recorded[label]}

    def recognised(self, source: Source, digests: Indices) -> Source:
        """A cache that was made anew in the place of an earlier one, with most of its images, is that source."""
        for known in dict.fromkeys(share.source for share in self.shares if share.source.place == source.place):
            if source.place and np.isin(self.digests[self.are_from(known)], digests).mean() > 0.5:
                return known
        return source

    def with_tested(self, tested: Indices) -> "Ledger":
        return replace(self, tested=np.setdiff1d(np.append(self.tested, tested), self.digests))

    def with_edits(self, changes: Mapping[str, str | None]) -> "Ledger":
        edits = {key: changes.get(name, name) or FORGOTTEN for key, name in self.edits.items()}
        return replace(self, edits=edits | {edit_key(old): new or FORGOTTEN for old, new in changes.items()})

    def edited(self, own: Sequence[str], given: Sequence[str], digests: Indices, labels: Indices) -> dict[str, str]:
        """Those of a batch's `given` class names that an edit applies to, with what it has made of them.

        A name that is also among the model's `own`, as after a swap, is edited only in a batch that is out of date:
        one that has learned images, and has others than that class's under the name.
        """
        held = self.learned_as(digests)
        names = list(map(canonical, own))
        found: dict[str, str] = {}
        for label, name in enumerate(given):
            if (new := self.edits.get(edit_key(name))) is not None:
                votes = Counter(names[place] for place in held[(labels == label) & (held >= 0)])
                is_current = (held < 0).all() or 2 * votes[canonical(name)] > votes.total()
                found |= {} if canonical(name) in names and is_current else {name: new}
        return found

    def kept_in_a_merge(self, other: "Ledger", same_labels: Indices) -> tuple[list[Share], list[Share]]:
        """The shares of each that hold every image once. `same_labels` are its own for the other's classes, or -1.

        Where shares overlap, those of one model must hold all that the other's do, and be no staler.
        """
        if set(self.batches) & set(other.batches):
            raise Overlap("both have learned one batch whose images they have no record of")
        kept: tuple[list[Share], list[Share]] = [], []
        for own, theirs in _overlapping(self.shares, other.shares):
            pairs = _pairs(own, np.arange(len(self.counts))), _pairs(theirs, same_labels)
            images = [{image for image, _ in side} for side in pairs]
            serials = [max((share.serial for share in side), default=0) for side in (own, theirs)]
            is_relabelled = images[0] == images[1] and pairs[0] != pairs[1]
            side = int(not own or images[0] < images[1] or (is_relabelled and serials[1] >= serials[0]))
            shares = (own, theirs)[side]
            dropped = (own, theirs)[1 - side]
            caches = {share.source.name for share in shares if share.source.place}
            is_corrected = not pairs[1 - side] <= pairs[side] or any(one.source.name in caches for one in dropped)
            is_stale = pairs[0] != pairs[1] and serials[1 - side] > serials[side] and is_corrected
            if is_stale or not images[1 - side] <= images[side] or not all(share.is_whole for share in dropped):
                both = plural(len(images[0] & images[1]), "image")
                raise Overlap(f"both have learned {both} in batches that differ")
            # What another site has added to its copy of a cache is not this model's cache's to withdraw.
            is_foreign = side and not own and self.are_from(shares[0].source).any() and shares[0].source.place
            kept[side].extend([shares[0]._replace(source=Source())] if is_foreign else shares)
        return sorted(kept[0], key=lambda share: share.serial), sorted(kept[1], key=lambda share: share.serial)

    def packed(self) -> tuple[Json, Arrays]:
        """Its part of a model's header, and its tensors."""
        shares = [StoredShare.among(share._asdict() | {"images": len(share.digests)}) for share in self.shares]
        arrays = {"images/keys": self.digests, "images/labels": self.labels, "images/tested": self.tested}
        tensors = {name: torch.tensor(values) for name, values in arrays.items()}
        for at, share in enumerate(self.shares):
            if share.summary:
                tensors |= prefixed(f"shares/{at}/", share.summary.state | {"classes": share.summary.classes})
        return {"class_counts": self.counts, "batches": self.batches, "edits": self.edits, "shares": shares}, tensors

    @classmethod
    def unpacked(cls, header: ModelHeader, tensors: Arrays) -> "Ledger":
        sizes = [share.images for share in header.shares]
        images = (tensors[f"images/{name}"].split(sizes) if sizes else () for name in ("keys", "labels"))
        shares = []
        for at, (stored, digests, labels) in enumerate(zip(header.shares, *images, strict=True)):
            state = under(f"shares/{at}/", tensors)
            summary = Summary(state.pop("classes"), state) if state else None
            own = stored.source, stored.serial, digests.numpy(), labels.numpy()
            shares.append(Share(*own, stored.is_whole, stored.is_exact, summary))
        tested = tensors["images/tested"].numpy()
        return cls(list(header.class_counts), tuple(shares), tested, header.edits, tuple(header.batches))


def edit_key(name: str) -> str:
    """So that a forgotten class's name stays nowhere in the file."""
    return digest(plainly(name))


def _pairs(shares: Iterable[Share], labels: Indices) -> set[tuple[int, int]]:
    return {
        pair for share in shares for pair in zip(share.digests.tolist(), labels[share.labels].tolist(), strict=True)
    }


def _overlapping(own: Sequence[Share], theirs: Sequence[Share]) -> list[tuple[list[Share], list[Share]]]:
    """Groups of two models' shares, such that no image is in two groups."""
    groups: list[tuple[list[Share], list[Share]]] = [([share], []) for share in own]
    for share in theirs:
        touches = [any(np.isin(share.digests, one.digests).any() for one in group[0]) for group in groups]
        touched = [group for group, does in zip(groups, touches, strict=True) if does]
        groups = [group for group, does in zip(groups, touches, strict=True) if not does]
        firsts, seconds = ([one for group in touched for one in group[side]] for side in (0, 1))
        groups.append((firsts, [*seconds, share]))
    return groups


def source_of(cache: Cache) -> Source:
    return Source(name=cache.identity, place=digest(os.fsencode(cache.path.resolve())))
