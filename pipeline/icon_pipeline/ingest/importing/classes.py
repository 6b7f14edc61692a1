"""Which name and which text each label of imported features has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, check_limit, some
from icon_pipeline.datasets.base import distinct_names, natural_order
from icon_pipeline.datasets.labels import marks_of_no_label
from icon_pipeline.datasets.name_files import read_names
from icon_pipeline.datasets.naming import with_one_spelling
from icon_pipeline.ingest.importing.files import FeatureFile, text_of, texts


@dataclass(frozen=True)
class Classes:
    labels: dict[str, NDArray[np.int64]]  # of each split, as 0, 1, 2…, and -1 for a row with none
    names: list[str]
    embeddings: NDArray[np.float32] | None
    passed_over: list[str]
    doubts: list[str]


def read_classes(arrays: FeatureFile, splits: Mapping[str, str], names_file: Path | None) -> Classes:
    """`splits` leads from the cache's names for them to the file's."""
    stored = {split: stored_labels(arrays, own) for split, own in splits.items()}
    spelt = with_one_spelling([str(label) for values in stored.values() for label in values])
    missing = _marks_of_no_label(arrays, spelt)
    trained = len(stored.get("train", ()))
    labels = {"train": spelt[:trained], "test": spelt[trained:]}
    if not (used := sorted(set(labels["train"]) - missing, key=natural_order)):
        if labels["test"]:
            raise IconError(f"{arrays.path} has no labelled training row.")
        return Classes({split: np.full(len(own), -1) for split, own in labels.items()}, [], None, [], [])
    check_limit("classes", len(used), str(arrays.path))
    if strangers := sorted(set(labels["test"]) - set(used) - missing, key=natural_order):
        raise IconError(f"{arrays.path} has test labels with no training rows: {some(strangers)}.")
    if is_numeric := all(label.removeprefix("-").isdecimal() for label in used):
        used.sort(key=int)

    embeddings, listed, passed_over, doubts = _read_embeddings(arrays), None, list[str](), []
    renamed: dict[str, str] = {}
    if names_file:
        found, passed_over = read_names(names_file, used, is_counted=embeddings is not None)
        renamed, listed = (found, None) if isinstance(found, dict) else ({}, found)
    if listed is None and "class_names" in arrays and not (renamed and is_numeric):
        listed = texts(arrays.read("class_names").reshape(-1))
    if listed is not None and embeddings is not None and len(listed) != len(embeddings):
        raise IconError(f"There are {len(listed)} class names and {len(embeddings)} text embeddings.")

    count = len(listed) if listed is not None else len(used if embeddings is None else embeddings)
    are_places = is_numeric and int(used[0]) >= 0 and int(used[-1]) < count
    are_names = listed is not None and (not is_numeric or set(listed) == set(used))
    if are_names and are_places and any(type(label) is int for label in stored["train"]) and listed != used:
        are_names = False
        doubts.append("The labels are taken for places in the class names. If they are the names, store them as text.")
    if listed is not None and are_names:
        if strangers := sorted(set(used) - set(listed)):
            raise IconError(f"These labels in {arrays.path} are not among the class names: {some(strangers)}.")
        used.sort(key=listed.index)
        positions = [listed.index(label) for label in used]
    elif len(used) == count:
        positions = list(range(count))
    elif are_places:
        positions = [int(label) for label in used]
    else:
        raise IconError(
            f"{arrays.path} has {len(used)} labels, from {used[0]} to {used[-1]}, which do not fit its {count} class "
            f"names or texts{''.join(f', after passing over {text}' for text in passed_over)}."
        )
    if listed is not None and (spare := [listed[place] for place in sorted(set(range(count)) - set(positions))]):
        passed_over.append(f"class names with no rows: {some(spare)}")
    index = {label: position for position, label in enumerate(used)} | dict.fromkeys(missing, -1)
    names = used if listed is None else [listed[position] for position in positions]
    return Classes(
        {split: np.array([index[label] for label in own], dtype=np.int64) for split, own in labels.items()},
        distinct_names([renamed.get(name, name) for name in names], used),
        None if embeddings is None else embeddings[positions],
        passed_over,
        doubts,
    )


def stored_labels(arrays: FeatureFile, split: str) -> list[int | str]:
    """A missing one is empty."""
    labels: list[int | str] = []
    for row, label in enumerate(arrays.read(f"{split}/labels").reshape(-1).tolist()):
        if label is None or label != label:
            labels.append("")
        elif isinstance(label, float) and not label.is_integer():
            raise IconError(f"{split}/labels in {arrays.path} holds {label} in row {row}: not a class.")
        else:
            labels.append(int(label) if type(label) in (int, float) else text_of(label))
    return labels


def _marks_of_no_label(arrays: FeatureFile, labels: list[str]) -> set[str]:
    """-1 is a class if the file has a name or a text for it."""
    counts = [arrays.shape(name)[:1] for name in ("class_names", "text_embeddings") if name in arrays]
    return {""} if (len(set(labels) - {""}),) in counts else marks_of_no_label(labels)


def _read_embeddings(arrays: FeatureFile) -> NDArray[np.float32] | None:
    if "text_embeddings" not in arrays:
        return None
    found = arrays.read("text_embeddings")
    if found.ndim != 2 or found.dtype.kind != "f" or not np.isfinite(found).all() or not found.any(1).all():
        raise IconError(f"text_embeddings in {arrays.path} must be (classes, dimensions), finite and not zero.")
    return found.astype(np.float32)
