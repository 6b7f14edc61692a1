"""`icon import`: from a file of features to a table of rows, and so to a cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, check_limit, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.reader import Cache, CacheHeader
from icon_pipeline.cache.updating import revise
from icon_pipeline.cache.writer import existing_cache, refuse_changes, root_columns, write_cache
from icon_pipeline.data.copies import with_copies_found
from icon_pipeline.data.feature_files import FeatureFile, open_feature_file, text_of, texts_of
from icon_pipeline.data.images import UNREADABLE
from icon_pipeline.data.labels import (
    distinct_names,
    joined_spellings,
    marks_of_no_label,
    natural_order,
    with_one_spelling,
)
from icon_pipeline.data.name_files import names_for, read_names, require_plain_order
from icon_pipeline.data.sources import announce, announce_aside
from icon_pipeline.data.table import UNLABELLED, ImageTable, Origin
from icon_pipeline.data.tags import checked_marks, labels_of
from icon_pipeline.description import EncoderDescription, TextSettings, conflicts
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.encode.encoder import begins_with_a_part, unstorable_rows
from icon_pipeline.environment import warn
from icon_pipeline.io import sole_writer
from icon_pipeline.options import ExtractOptions

CHUNK_ROWS = 4096


def import_features(
    file: Path,
    out: Path,
    class_names: Path | None = None,
    skips: bool = False,
    made_by: Backbone | None = None,
    kept: Sequence[str] = (),
) -> Cache:
    with open_feature_file(file) as arrays:
        splits, unlabelled, dimensions = _splits_in(arrays)
        listed = texts_of(arrays.read("class_names").reshape(-1)) if "class_names" in arrays else []
        table = _rows_in(arrays, splits, unlabelled).without_marks([*kept, *listed], is_a_table=True, numbers=False)
        table, embeddings = (_with_tags if table.has_tags else _with_classes)(table, arrays, class_names)
        features, faults = _read_features(arrays, [*splits.values(), *unlabelled], dimensions, skips)
        aligned = arrays.flag("text_aligned") and embeddings is not None
        table.origin.passed_over += [f"arrays: {some(arrays.unread, 8)}"] if arrays.unread else []
    own_width = embeddings.shape[1] if aligned and embeddings is not None else dimensions
    if own_width != dimensions and not begins_with_a_part(features, own_width):
        raise IconError(
            f"{file} calls its texts aligned, but they have {own_width} dimensions and the features {dimensions}. "
            "If the features are joined of parts, bring each part to unit length."
        )
    table = table.changed(digests=np.where(np.isnan(features[:-1, 0]), UNREADABLE, row_digests(features[:-1])))
    options = ExtractOptions(keep_label=tuple(kept))
    given = table.classes
    train = table.split("train")
    decided = {name: name for name in listed}  # a file that lists two spellings means two classes
    spellings = joined_spellings(
        train.labels[: 0 if table.has_tags else None], lambda rows: features[train.images[rows].astype(int)], decided
    )
    announce(table := with_copies_found(table.respelt(spellings), options), options, {})
    text = None if embeddings is None else TextSettings(encoder=None, prompts=None, aligned=aligned)
    description = EncoderDescription(backbone=None, precision="imported", text=text)
    if made_by:
        if made_by.dimensions != dimensions:
            raise IconError(f"{made_by.spec} gives {made_by.dimensions} dimensions, and these have {dimensions}.")
        description = description.changed(backbone=made_by.identity).moved_to(made_by.spec, made_by.weights)

    with sole_writer(out):
        header = CacheHeader(settings=description, dimensions=dimensions, inner_dimensions=dimensions - own_width)
        if cache := existing_cache(out):
            stored = cache.description
            refuse_changes(out, [] if stored.is_imported else ["its features are extracted"])
            refuse_changes(out, conflicts(stored, description) if made_by and stored.backbone else [])
            description = description if made_by else stored.changed(text=text)
            header = header.changed(settings=description, dataset_fingerprint=cache.header.dataset_fingerprint)
        revision = revise(cache, table, options)
        announce_aside(revision.table)
        revision = replace(revision, features=features, places=revision.table.images.astype(np.int64))
        classes = revision.table.classes
        if embeddings is not None and (strangers := [name for name in classes if name not in given]):
            raise IconError(f"{out} has corrections to {some(strangers)}, for which {file} has no text.")
        texts = None if embeddings is None else embeddings[positions_of(classes, given)]
        columns = root_columns(classes, texts)
        plans = revision.plans(faults)
        write_cache(out, revision.plan(header, columns, plans, CHUNK_ROWS), None)
    return Cache(out)


def _rows_in(arrays: FeatureFile, splits: Mapping[str, str], unlabelled: list[str]) -> ImageTable:
    """An image is a row's number, counted through those splits. Each label is still as the file has it."""
    counts = {own: arrays.shape(f"{own}/features")[0] for own in (*splits.values(), *unlabelled)}
    labels = [str(label) for own in splits.values() for label in stored_labels(arrays, own)]
    widths = {math.prod(arrays.shape(f"{own}/labels")[1:]) for own in splits.values()}
    if len(widths) > 1:
        raise IconError(f"The labels in {arrays.path} differ in their columns: {some(sorted(widths))}.")
    tags = [str(tag) for width in widths - {1} for tag in range(width)]
    tasks = []
    if splits and all(f"{own}/task" in arrays for own in splits.values()):
        tasks = [task for own in splits.values() for task in texts_of(arrays.read(f"{own}/task").reshape(-1))]
    elif "task" in arrays and arrays.shape("task") == (len(labels),):
        tasks = texts_of(arrays.read("task"))
    if tasks and len(tasks) != len(labels):
        raise IconError(f"{arrays.path} has {len(labels):,} training and test rows, and tasks for {len(tasks):,}.")
    rows = sum(counts.values())
    source = [arrays.key(f"{splits['test']}/features")] if "test" in splits else []
    return ImageTable.of(
        range(rows),
        Origin(f"features in {arrays.kind}", split_source=source, has_images=False, tags=tags),
        ids=[f"{own}/{row}" for own, count in counts.items() for row in range(count)],
        labels=with_one_spelling(labels) + [""] * (rows - len(labels)),
        splits=np.repeat([*splits, *[UNLABELLED] * len(unlabelled)], list(counts.values())).tolist(),
        tasks=tasks + [""] * (rows - len(tasks)),
    )


def _with_tags(
    table: ImageTable, arrays: FeatureFile, names_file: Path | None
) -> tuple[ImageTable, NDArray[np.float32] | None]:
    """With each column's name in place of its number, and a text for each."""
    table = table.changed(splits=np.where(table.labels == "", UNLABELLED, table.splits), classes=table.origin.tags)
    names = texts_of(arrays.read("class_names").reshape(-1)) if "class_names" in arrays else table.classes
    names = list(names_for(table, names_file).values()) if names_file else names
    embeddings = _read_embeddings(arrays)
    if {len(names), len(names if embeddings is None else embeddings)} != {len(table.classes)}:
        raise IconError(f"{arrays.path} has {len(table.classes)} tags, and another number of class names or texts.")
    return table.renamed(dict(zip(table.classes, distinct_names(names, table.classes), strict=True))), embeddings


def _with_classes(
    table: ImageTable, arrays: FeatureFile, names_file: Path | None
) -> tuple[ImageTable, NDArray[np.float32] | None]:
    """With each label's name in its place, and a text for each class."""
    given = list(table.labels[table.splits != UNLABELLED])
    counts = [arrays.shape(name)[:1] for name in ("class_names", "text_embeddings") if name in arrays]
    if (len(set(given) - {""}),) not in counts:  # -1 is a class if the file has a name or a text for it
        table = table.renamed(dict.fromkeys(marks_of_no_label(given), ""))
    table = table.changed(splits=np.where(table.labels == "", UNLABELLED, table.splits))
    used = sorted(set(table.split("train").labels), key=natural_order)
    check_limit("classes", len(used), str(arrays.path))
    if strangers := sorted(set(table.split("test").labels) - set(used), key=natural_order):
        raise IconError(f"{arrays.path} has test labels with no training rows: {some(strangers)}.")
    if not used:
        return table, None
    if is_numeric := all(label.removeprefix("-").isdecimal() for label in used):
        used.sort(key=int)

    embeddings = _read_embeddings(arrays)
    found, passed_over = read_names(names_file, used, is_counted=embeddings is not None) if names_file else ({}, [])
    renamed, listed = (found, None) if isinstance(found, dict) else ({}, found)
    if names_file and listed and is_numeric and embeddings is None:
        require_plain_order(names_file, listed, list(map(int, used)), are_plain=int(used[0]) == 0)
    if listed is None and "class_names" in arrays and not (renamed and is_numeric):
        listed = texts_of(arrays.read("class_names").reshape(-1))
    if listed is not None and embeddings is not None and len(listed) != len(embeddings):
        raise IconError(f"There are {len(listed)} class names and {len(embeddings)} text embeddings.")
    count = len(listed) if listed is not None else len(used if embeddings is None else embeddings)
    are_places = is_numeric and int(used[0]) >= 0 and int(used[-1]) < count
    are_names = listed is not None and (not is_numeric or set(listed) == set(used))
    if are_names and are_places and listed != used and int in map(type, stored_labels(arrays, "train")):
        are_names = False
        warn("The labels are taken for places in the class names. If they are the names, store them as text.")
    if listed is not None and are_names:
        if strangers := sorted(set(used) - set(listed)):
            raise IconError(f"These labels in {arrays.path} are not among the class names: {some(strangers)}.")
        used.sort(key=listed.index)
        places = [listed.index(label) for label in used]
    elif len(used) == count or are_places:
        places = list(range(count) if len(used) == count else map(int, used))
    else:
        raise IconError(
            f"{arrays.path} has {len(used)} labels, from {used[0]} to {used[-1]}, which do not fit its {count} class "
            f"names or texts{''.join(f', after passing over {text}' for text in passed_over)}."
        )
    if listed is not None and (spare := [listed[place] for place in sorted(set(range(count)) - set(places))]):
        passed_over.append(f"class names with no rows: {some(spare)}")
    table.origin.passed_over += passed_over
    names = [renamed.get(name, name) for name in (used if listed is None else [listed[place] for place in places])]
    table = table.changed(classes=used).renamed(dict(zip(used, distinct_names(names, used), strict=True)))
    return table, None if embeddings is None else embeddings[places]


def _read_features(
    arrays: FeatureFile, splits: list[str], dimensions: int, skip_bad_rows: bool
) -> tuple[NDArray[np.float16], dict[int, str]]:
    """Those of the splits in turn and a last row of NaN, and why some of them are left out."""
    features = np.full((1 + sum(arrays.shape(f"{own}/features")[0] for own in splits), dimensions), np.nan, np.float16)
    left_out: dict[int, str] = {}
    start = 0
    for own in splits:
        for index, block in enumerate(arrays.blocks(f"{own}/features", CHUNK_ROWS)):
            if block.dtype.kind not in "fiub":
                raise IconError(f"{own}/features in {arrays.path} holds {block.dtype}, not real numbers.")
            if (faults := unstorable_rows(block)) and not skip_bad_rows:
                fault = f"Row {index * CHUNK_ROWS + min(faults)} of {own}/features {faults[min(faults)]}"
                raise IconError(f"{fault}. Mend the features, or leave such rows out with --skip-bad-rows.")
            sound = np.delete(np.arange(len(block)), list(faults))
            features[start + sound] = block[sound]
            left_out |= {start + row: why for row, why in faults.items()}
            start += len(block)
    return features, left_out


def stored_labels(arrays: FeatureFile, split: str) -> list[int | str]:
    """A missing one is empty."""
    labels: list[int | str] = []
    if (stored := arrays.read(f"{split}/labels")).shape[1:] > (1,):
        return list(labels_of(checked_marks(stored, f"{split}/labels"), list(map(str, range(stored.shape[1])))))
    for row, label in enumerate(stored.reshape(-1).tolist()):
        if label is None or label != label:
            labels.append("")
        elif isinstance(label, float) and not label.is_integer():
            raise IconError(f"{split}/labels in {arrays.path} holds {label} in row {row}: not a class.")
        else:
            labels.append(int(label) if type(label) in (int, float) else text_of(label))
    return labels


def _read_embeddings(arrays: FeatureFile) -> NDArray[np.float32] | None:
    if "text_embeddings" not in arrays:
        return None
    found = arrays.read("text_embeddings")
    if found.ndim != 2 or found.dtype.kind != "f" or not np.isfinite(found).all() or not found.any(1).all():
        raise IconError(f"text_embeddings in {arrays.path} must be (classes, dimensions), finite and not zero.")
    return found.astype(np.float32)


def _check_shapes(arrays: FeatureFile, splits: list[str], unlabelled: Sequence[str] = ()) -> int:
    widths = set()
    for split in (*splits, *unlabelled):
        shape = arrays.shape(f"{split}/features")
        label_shape = arrays.shape(f"{split}/labels") if split in splits else shape[:1]
        subject = f"{split}/features in {arrays.path}"
        if len(shape) != 2 or shape[1] < 2 or (split == "train" and not shape[0]):
            raise IconError(f"{subject} has shape {shape}; it must be (rows, two or more dimensions).")
        check_limit("rows", shape[0], subject)
        check_limit("dimensions", shape[1], subject)
        if label_shape[:1] != shape[:1] or len(label_shape) > 2:
            raise IconError(f"{subject} has {shape[0]:,} rows, and its labels have shape {label_shape}.")
        widths.add(shape[1])
    if len(widths) > 1:
        raise IconError(f"The splits in {arrays.path} differ in dimensions: {some(sorted(widths))}.")
    for name in ("class_names", "text_embeddings"):
        if name in arrays:
            for unit, count in zip(("classes", "dimensions"), arrays.shape(name), strict=False):
                check_limit(unit, count, f"{name} in {arrays.path}")
    return widths.pop()


def _splits_in(arrays: FeatureFile) -> tuple[dict[str, str], list[str], int]:
    """From the cache's names to the file's, the file's splits that have no label at all, and the dimensions.

    Without labelled test rows, validation rows serve.
    """
    splits = {"train": "train"}
    unlabelled = []
    for split in ("test", "val"):
        if f"{split}/labels" in arrays:
            if "test" in splits:
                break
            _check_shapes(arrays, ["train", split])
            splits |= {"test": split} if set(stored_labels(arrays, split)) - {"", -1} else {}
        if f"{split}/features" in arrays and split not in splits.values():
            unlabelled.append(split)
    if f"{UNLABELLED}/features" in arrays:
        splits = splits if "train/features" in arrays else {}
        unlabelled = [*unlabelled, UNLABELLED]
    return splits, unlabelled, _check_shapes(arrays, list(splits.values()), unlabelled)
