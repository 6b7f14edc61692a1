"""Labels that a review has changed. They lie over a dataset, whose files stay where they are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icon_core.errors import IconError
from icon_core.scenarios import Indices
from icon_pipeline.datasets.base import ImageDataset, ImageSplit

LEFT_OUT = NO_LABEL = ""


class Subject(NamedTuple):
    """Which images a correction is for. It lapses once the dataset itself gives them another label."""

    content: int
    label: str  # in the dataset
    only: str = ""  # an id, where one of several copies is left out


Corrections = Mapping[Subject, str]
"""To the new label."""


def labels_by_name(dataset: ImageDataset, whole: ImageSplit) -> list[str]:
    names = [*dataset.class_names, NO_LABEL]
    return [names[label] for label in whole.labels.tolist()]


def corrected(dataset: ImageDataset, corrections: Corrections) -> tuple[ImageDataset, Indices]:
    """And where each of its rows was, both counted through all splits.

    An image keeps its split, and one that gains a label is for training. A class that loses its last training image
    goes, and its test images with it.
    """
    whole = dataset.joined()
    if not corrections:
        return dataset, np.arange(len(whole.ids))
    assert whole.contents is not None
    own, decided = labels_by_name(dataset, whole), list[str | None]()
    for content, label, name in zip(whole.contents.tolist(), own, whole.ids, strict=True):
        decided.append(corrections.get(Subject(content, label, name), corrections.get(Subject(content, label))))
    names = [label if new is None else new for label, new in zip(own, decided, strict=True)]
    is_test = np.isin(
        np.arange(len(own)), range(len(dataset.train.ids), len(dataset.train.ids) + len(dataset.test.ids))
    )
    trained = {name for name, tested in zip(names, is_test, strict=True) if not tested} - {NO_LABEL}
    class_names = [name for name in dict.fromkeys([*dataset.class_names, *sorted(trained)]) if name in trained]
    numbers = {name: label for label, name in enumerate(class_names)}
    whole = replace(whole, labels=np.array([numbers.get(name, -1) for name in names], dtype=np.int64))
    is_pile = np.array([label == NO_LABEL and new is None for label, new in zip(own, decided, strict=True)])
    rows = [
        np.flatnonzero(chosen) for chosen in ((whole.labels >= 0) & ~is_test, (whole.labels >= 0) & is_test, is_pile)
    ]
    if not len(rows[0]) + len(rows[2]):
        raise IconError("These corrections leave no image to learn from or to label.")
    train, test, pile = map(whole.take, rows)
    pile, folder = replace(pile, tasks=None, factors={}), dataset.folder or dataset.train.folder()
    changed = replace(dataset, class_names=class_names, train=train, test=test, unlabelled=pile, folder=folder)
    return changed, np.concatenate(rows)


def still_in_force(corrections: Corrections, dataset: ImageDataset) -> dict[Subject, str]:
    """One for an image that is missing stays, since the image may come back."""
    whole = dataset.joined()
    assert whole.contents is not None
    labelled = set(zip(whole.contents.tolist(), labels_by_name(dataset, whole), strict=True))
    present = {content for content, _ in labelled}
    return {
        subject: label
        for subject, label in corrections.items()
        if subject.content not in present or (subject.content, subject.label) in labelled
    }
