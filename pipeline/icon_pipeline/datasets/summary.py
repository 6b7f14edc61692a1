"""What was understood of an input, said before the slow part."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import plural, some
from icon_pipeline.datasets.base import ImageDataset, Understood, first_rows
from icon_pipeline.datasets.images import content_key
from icon_pipeline.datasets.labels import doubts_about_classes
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.digests import positions_of

NAMES_SHOWN = 8


def announce(dataset: ImageDataset, seed: int = 0, per_class: int | None = None) -> None:
    understood, train = dataset.understood, dataset.train
    if not dataset.test.ids:
        source = "none"
    elif dataset.test.drawn_from:
        how = "in whole groups" if train.groups else "from each class"
        source = f"drawn at random {how}, with seed {seed}, since the data has none"
    else:
        source = understood.split_source
    counts = {
        "train": len(first_rows(train.labels, per_class)),
        "test": len(first_rows(dataset.test.labels, per_class)),
    }
    if beyond := len(train.ids) + len(dataset.test.ids) - sum(counts.values()):
        passed_over = [*understood.passed_over, f"{plural(beyond, 'image')}, by --per-class"]
        understood = replace(understood, passed_over=passed_over)
    counts |= {"unlabelled": len(dataset.unlabelled.ids)} if dataset.unlabelled.ids else {}
    tasks = list(dict.fromkeys(train.tasks or ()))
    more = {"Tasks": tasks, "Factors": list(train.factors), "Named": understood.renamed}
    announce_parts(replace(understood, split_source=source), dataset.class_names, counts, more)


def announce_parts(
    understood: Understood, class_names: Sequence[str], counts: Mapping[str, int], more: Mapping[str, Sequence[str]]
) -> None:
    lists = {"Classes": class_names, **more}
    lines = [
        ("Layout", understood.layout),
        *((title, f"{len(names):,}: {some(names, NAMES_SHOWN)}") for title, names in lists.items() if names),
        ("Rows", ", ".join(f"{count:,} {split}" for split, count in counts.items())),
        ("Test split", understood.split_source),
        *(("Passed over", text) for text in understood.passed_over),
    ]
    for title, text in lines:
        note(f"{title:<12} {text}")
    for doubt in (*understood.doubts, *doubts_about_classes(class_names)):
        note(f"Warning: {doubt}")


def warn_of_copies(train_keys: NDArray[np.int64], test_keys: NDArray[np.int64], ids: Sequence[str], noun: str) -> int:
    """How many of the test rows, which `ids` names, are also training rows."""
    copies = np.flatnonzero(np.isin(test_keys, train_keys) & (test_keys != content_key(b"")))
    if len(copies):
        note(
            f"Warning: {len(copies):,} of the {plural(len(ids), f'test {noun}')} "
            f"{'is a copy' if len(copies) == 1 else 'are copies'} of training {noun}s, "
            f"which flatters every accuracy: {some((ids[row] for row in copies.tolist()), 3)}."
        )
    return len(copies)


def warn_of_two_labels(keys: NDArray[np.int64], labels: NDArray[np.int64], ids: Sequence[str], noun: str) -> None:
    first = positions_of(keys, keys)
    if len(rows := np.flatnonzero((labels != labels[first]) & (keys != content_key(b"")))):
        pairs = some((f"{ids[row]} = {ids[first[row]]}" for row in rows.tolist()), 3)
        note(f"Warning: {plural(len(rows), noun, 'is/are')} in another class too, and under both labels: {pairs}.")
