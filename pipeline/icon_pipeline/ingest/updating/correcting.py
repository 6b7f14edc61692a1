"""`--corrections`: taking a file of them in, and applying it to a cache that is given without its dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.cache.corrections import remember, remembered
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import PILE, Cache
from icon_pipeline.cache.writer import class_columns, publish_left_out
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.corrections import LEFT_OUT, Corrections, Subject, corrected, still_in_force
from icon_pipeline.datasets.tables.correction_files import read_corrections
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.updating.changes import StoredRows, in_words
from icon_pipeline.ingest.updating.rows import rewritten
from icon_pipeline.ingest.updating.texts import continued_class_columns
from icon_pipeline.schema.caches import Changes
from icon_pipeline.storage.digests import digest, keys_of_rows


def corrections_for(dataset: ImageDataset, cache: Cache | None, file: Path | None) -> Corrections:
    """Those that the cache remembers, overruled by the file's."""
    earlier = remembered(cache)
    found = still_in_force(earlier, dataset) if earlier else {}
    if lapsed := len(earlier) - len(found):
        note(f"Dropped {plural(lapsed, 'correction')}, since the dataset itself has relabelled those images.")
    if file:
        found = _overruled(found, read_corrections(file, dataset, found))
        _warn_of_lost_tests(dataset, found)
    return found


def correct_cache(cache: Cache, file: Path, weights: Path | None) -> tuple[Cache, Changes | None]:
    features = np.concatenate([_verified(cache, name) for name in cache.splits])
    dataset, earlier = _as_a_dataset(cache, features), remembered(cache)
    given = read_corrections(file, dataset, earlier)
    _warn_of_lost_tests(dataset, given)
    now, rows = corrected(dataset, given)
    classes = _class_columns(cache, now.class_names, weights)
    # The file speaks of the cache's labels, which an earlier correction may have given.
    originals = {(subject.content, label): subject.label for subject, label in earlier.items()}
    in_the_dataset = {one._replace(label=originals.get(one[:2], one.label)): label for one, label in given.items()}
    remember(cache, _overruled(earlier, in_the_dataset))
    if all(subject.label == label != LEFT_OUT for subject, label in given.items()):
        return cache, None
    stored, settings = StoredRows(cache, dataset), cache.header.settings
    note(in_words(changes := stored.changes(now)))
    identity = settings.dataset.changed(fingerprint=digest(settings.dataset.fingerprint, sorted(given.items())))
    header = cache.header.changed(settings=settings.changed(dataset=identity), classes=len(now.class_names))
    if settings.precision == "imported":  # whose rows have no content of their own
        train, test, pile = (replace(split, contents=None) for split in (now.train, now.test, now.unlabelled))
        now = replace(now, train=train, test=test, unlabelled=pile)
    unreadable = _unreadable(cache)
    left_out = {row: unreadable[was] for row, was in enumerate(rows.tolist()) if was in unreadable}
    cache = rewritten(cache, now, header, classes, features[rows], left_out, stored.tuned_on[rows])
    publish_left_out(cache)
    return cache, changes


def _overruled(earlier: Corrections, given: Corrections) -> dict[Subject, str]:
    labelled = {subject.content for subject, label in given.items() if label != LEFT_OUT}
    return {subject: label for subject, label in earlier.items() if subject.content not in labelled} | dict(given)


def _warn_of_lost_tests(dataset: ImageDataset, corrections: Corrections) -> None:
    now = corrected(dataset, corrections)[0]
    tested = {dataset.class_names[label] for label in np.unique(dataset.test.labels)} | set(corrections.values())
    if lost := sorted(tested - {*now.class_names, LEFT_OUT}):
        note(f"Warning: {some(lost)} now has no training image, so its test images are left out.")


def _verified(cache: Cache, name: str) -> NDArray[np.float16]:
    """Every row of a split, with NaN in those that were left out."""
    table = cache.table(name)
    features, (read, kept) = np.full((table.rows, cache.dimensions), np.nan, np.float16), table.read()
    features[kept] = read
    return features


def _unreadable(cache: Cache) -> dict[int, str]:
    found, start = dict[int, str](), 0
    for table in map(cache.table, cache.splits):
        found |= {start + row: why for row, why in table.left_out().items()}
        start += table.rows
    return found


def _as_a_dataset(cache: Cache, features: NDArray[np.float16]) -> ImageDataset:
    """Its images are only their ids."""
    splits, start = {PILE: ImageSplit.without_labels()}, 0
    for name in cache.splits:
        table = cache.table(name)
        if not table.has("content") and cache.header.settings.precision != "imported":
            raise IconError(f"{cache.path} is of an early format. Repeat its icon extract command with --corrections.")
        ids, factors = table.column("source_id").tolist(), table.attributes.get("factor_names", [])
        splits[name] = ImageSplit(
            ids,
            ids,
            table.column("labels"),
            table.column("task").tolist() if table.has("task") else None,
            dict(zip(factors, table.column("factors").T, strict=True)) if factors else {},
            table.column("content") if table.has("content") else keys_of_rows(features[start : start + table.rows]),
        )
        start += table.rows
    folder = cache.path / cache.header.images_folder if cache.header.images_folder else None
    return ImageDataset("", cache.class_names, splits["train"], splits["test"], unlabelled=splits[PILE], folder=folder)


def _class_columns(cache: Cache, names: list[str], weights: Path | None) -> Columns:
    """The backbone is loaded only where a new class needs a text."""
    source, new = cache.feature_source, [name for name in names if name not in cache.class_names]
    if not (new and source.text):
        texts = cache.text_embeddings
        return class_columns(names, None if texts is None else texts[[cache.class_names.index(name) for name in names]])
    if not (source.backbone and source.text.encoder):
        raise IconError(
            f"The classes of {cache.path} have imported texts, and there is none for {some(new)}. "
            "Add such a class to the file of features, and import that."
        )
    weights = weights or (Path(source.weights_file) if source.weights_file else None)
    return continued_class_columns(
        cache, load_recorded_backbone(source.backbone, cache.backbone_update, weights), names
    )
