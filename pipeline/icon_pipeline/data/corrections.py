"""Labels that a review has changed. They lie over a dataset, whose files stay where they are."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from icon_core.errors import plural
from icon_pipeline.data.images import image_digest, picture_digest
from icon_pipeline.data.table import BY_A_CORRECTION, UNLABELLED, ImageTable
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import in_threads, log

LEFT_OUT = ""


class Corrected(NamedTuple):
    """Which images a correction is for. It lapses once the dataset itself gives them another label."""

    digest: int
    label: str  # in the dataset
    only: str = ""  # an id, where one of several copies is left out


Corrections = dict[Corrected, str]
"""To the new label."""


def digest_in_words(image: int) -> str:
    """It begins with a letter, or a spreadsheet would round it."""
    return f"c{image + 2**63:016x}"


def corrected(table: ImageTable, corrections: Corrections) -> ImageTable:
    """An image keeps its split, and one that gains a label is for training, in the last task."""
    rows = zip(table.digests.tolist(), table.labels, table.ids, strict=True)
    decided = np.array([corrections.get(Corrected(*row), corrections.get(Corrected(*row[:2]))) for row in rows], object)
    labels = np.where(decided.astype(bool), decided, table.labels)
    gains = decided.astype(bool) & (table.splits == UNLABELLED)
    return table.changed(
        labels=labels,
        splits=np.where(gains, "train", table.splits),
        tasks=np.where(gains, "".join(table.split("train").tasks[-1:]), table.tasks),
        classes=list(dict.fromkeys([*table.classes, *sorted(table.names_in(labels))])),
        reasons=np.where(decided == LEFT_OUT, BY_A_CORRECTION, ""),
    ).screened()


def uncorrected(table: ImageTable, corrections: Corrections) -> ImageTable:
    """With the labels that the dataset gave, and nothing set aside."""
    originals = {(images.digest, label): images.label for images, label in corrections.items() if label}
    labels = np.array([originals.get(row, row[1]) for row in zip(table.digests, table.labels, strict=True)], object)
    labels = np.where(table.reasons == BY_A_CORRECTION, table.labels, labels)
    classes = list(dict.fromkeys([*table.classes, *table.names_in(labels)]))
    splits = np.where(labels == "", UNLABELLED, table.splits)
    return table.changed(labels=labels, splits=splits, reasons="", classes=classes)


def in_force(
    corrections: Corrections, now: ImageTable, names: Mapping[str, str], files: Mapping[int, int]
) -> Corrections:
    """They follow a class to its new name, and a picture to its new file's digest.

    One for an image that is missing stays, since it may come back.
    """
    labelled = set(zip(now.digests.tolist(), now.labels, strict=True))
    present = set(now.digests.tolist())
    ids = set(now.ids)
    found = {}
    for (image, own, only), label in corrections.items():
        image = files.get(image, image)
        own = names.get(own, own)
        if only and only not in ids:  # its folder may have been renamed
            alike = now.ids[(now.digests == image) & (now.labels == own)]
            moved = [one for one in alike if posixpath.basename(one) == posixpath.basename(only)]
            only = moved[0] if len(moved) == 1 and (now.digests == image).sum() > 1 else only
        if image not in present or (image, own) in labelled:
            found[Corrected(image, own, only)] = names.get(label, label)
    if lapsed := len(corrections) - len(found):
        log.info(f"Dropped {plural(lapsed, 'correction')}, since the dataset itself has relabelled those images.")
    return found


def rewritten_files(pictures: Mapping[int, int], before: ImageTable, now: ImageTable) -> dict[int, int]:
    """From the digest of each corrected file that is gone to that of a new file with the same pixels."""
    if not (gone := {picture: image for image, picture in pictures.items() if picture and image not in now.digests}):
        return {}
    new = now[~np.isin(now.digests, before.digests)]
    found = zip(in_threads(picture_digest, new.images), new.digests.tolist(), strict=True)
    return {gone[picture]: image for picture, image in found if picture in gone}


def pictures_of(corrections: Corrections, table: ImageTable, known: Mapping[int, int]) -> dict[int, int]:
    """The `picture_digest` of each corrected file, or 0 where that is not at hand."""

    def read(row: int) -> int:
        is_there = row >= 0 and table.origin.has_images and image_digest(table.images[row]) == table.digests[row]
        return picture_digest(table.images[row]) if is_there else 0

    found = {images.digest: known.get(images.digest, 0) for images in corrections}
    lacking = [image for image, picture in found.items() if not picture]
    return found | dict(zip(lacking, in_threads(read, positions_of(lacking, table.digests.tolist())), strict=True))


def renamed_classes(before: ImageTable, now: ImageTable) -> dict[str, str]:
    """A class has a new name if most of its images now have it, and it is gone or no other class's have it too."""
    places = positions_of(before.digests, now.digests)
    stayed = (places >= 0) & (before.labels != "") & (not now.has_tags)
    sizes = Counter(before.labels[stayed])
    moves = Counter(zip(before.labels[stayed], now.labels[places[stayed]], strict=True))
    names = {old: new for (old, new), count in moves.items() if new and 2 * count > sizes[old]}
    claims = Counter(names.values())
    return {old: new for old, new in names.items() if new != old and (claims[new] == 1 or old not in now.classes)}
