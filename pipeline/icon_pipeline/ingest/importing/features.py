"""From a file of features to a cache."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_core.limits import check_limit
from icon_pipeline.cache import writer
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.datasets.base import Understood
from icon_pipeline.datasets.images import content_key
from icon_pipeline.datasets.summary import announce_parts, warn_of_copies, warn_of_two_labels
from icon_pipeline.ingest.importing.classes import Classes, read_classes, stored_labels
from icon_pipeline.ingest.importing.files import FeatureFile, open_feature_file, texts
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, DatasetIdentity
from icon_pipeline.schema.chunks import Chunk, begins_with_a_part, unstorable_rows
from icon_pipeline.schema.features import BackboneIdentity, TextSettings
from icon_pipeline.storage.digests import digest, keys_of_rows
from icon_pipeline.storage.ownership import sole_writer

CHUNK_ROWS = 4096


def import_features(
    file: Path,
    out: Path,
    class_names: Path | None = None,
    backbone: str | None = None,
    weights: Path | None = None,
    image_size: int | None = None,
    skip_bad_rows: bool = False,
) -> Cache:
    if not backbone and (weights or image_size):
        raise IconError("--weights and --image-size describe a backbone. Name it with --backbone.")
    with open_feature_file(file) as arrays:
        splits, dimensions = _splits_in(arrays)
        found, tasks = read_classes(arrays, splits, class_names), _read_tasks(arrays, splits)
        labels, names, embeddings = found.labels, found.names, found.embeddings
        ids = {split: [f"{splits[split]}/{row}" for row in range(len(labels[split]))] for split in SPLITS}
        layouts = {split: writer.Layout.of_split(labels[split], ids[split], tasks.get(split)) for split in SPLITS}

        # Every row is checked before anything is written.
        content, keys = [], {split: [np.zeros(0, np.int64)] for split in SPLITS}
        aligned = arrays.flag("text_aligned") and embeddings is not None
        own_width = embeddings.shape[1] if aligned and embeddings is not None else dimensions
        for split, own in splits.items():
            for chunk in _chunks(arrays, own, labels[split], skip_bad_rows):
                if own_width != dimensions and not begins_with_a_part(chunk.features, own_width):
                    raise IconError(
                        f"{file} calls its texts aligned, but they have {own_width} dimensions and the features "
                        f"{dimensions}. If the features are joined of parts, bring each part to unit length."
                    )
                content.append(digest(chunk.features))
                keys[split].append(keys_of_rows(chunk.features))
                keys[split][-1][list(chunk.left_out)] = content_key(b"")
        _announce(arrays, splits, found, tasks.get("train", ()))
        train_keys, test_keys = (np.concatenate(keys[split]) for split in SPLITS)
        warn_of_copies(train_keys, test_keys, ids["test"], "row")
        warn_of_two_labels(train_keys, labels["train"], ids["train"], "row")
        settings = CacheSettings(
            dataset=DatasetIdentity(fingerprint=digest(content, *labels.values(), names, embeddings, *tasks.values())),
            backbone=_identity(backbone, weights, image_size, dimensions) if backbone else None,
            precision="imported",
            merge_tokens=0,
            text=None if embeddings is None else TextSettings(encoder=None, prompts=None, aligned=aligned),
        )
        weights_file = str(weights.absolute()) if weights else None
        header = CacheHeader(
            settings=settings,
            classes=len(names),
            dimensions=dimensions,
            inner_dimensions=dimensions - own_width,
            weights_file=weights_file,
        )
        classes = writer.class_columns(names, embeddings)
        with sole_writer(out):
            cache = writer.existing_cache(out) or writer.create_cache(out, header, classes, layouts, CHUNK_ROWS)
            writer.require_same(cache, settings)
            cache.repair_columns(classes)
            for split in SPLITS:
                if pending := set(writer.prepare_table(cache, split, layouts[split], CHUNK_ROWS)):
                    table = cache.table(split)
                    for chunk in _chunks(arrays, splits[split], labels[split], skip_bad_rows):
                        if chunk.index in pending:
                            table.write_chunk(chunk)
            writer.publish_left_out(cache)
    return cache


def _check_shapes(arrays: FeatureFile, splits: list[str]) -> int:
    widths = set()
    for split in splits:
        shape, label_shape = arrays.shape(f"{split}/features"), arrays.shape(f"{split}/labels")
        subject = f"{split}/features in {arrays.path}"
        if len(shape) != 2 or shape[1] < 2 or (split == "train" and not shape[0]):
            raise IconError(f"{subject} has shape {shape}; it must be (rows, two or more dimensions).")
        check_limit("rows", shape[0], subject)
        check_limit("dimensions", shape[1], subject)
        if label_shape not in ((shape[0],), (shape[0], 1)):
            raise IconError(f"{subject} has {shape[0]:,} rows, and its labels have shape {label_shape}.")
        widths.add(shape[1])
    if len(widths) > 1:
        raise IconError(f"The splits in {arrays.path} differ in dimensions: {some(sorted(widths))}.")
    for name in ("class_names", "text_embeddings"):
        if name in arrays:
            for unit, count in zip(("classes", "dimensions"), arrays.shape(name), strict=False):
                check_limit(unit, count, f"{name} in {arrays.path}")
    return widths.pop()


def _splits_in(arrays: FeatureFile) -> tuple[dict[str, str], int]:
    """From the cache's names to the file's, and the dimensions. Without labelled test rows, validation rows serve."""
    for split in ("test", "val"):
        if f"{split}/labels" in arrays:
            dimensions = _check_shapes(arrays, ["train", split])
            if set(stored_labels(arrays, split)) - {"", -1}:
                return {"train": "train", "test": split}, dimensions
    return {"train": "train"}, _check_shapes(arrays, ["train"])


def _read_tasks(arrays: FeatureFile, splits: Mapping[str, str]) -> dict[str, list[str]]:
    """From an array for each split, or one for the training rows followed by the test rows."""
    rows = {split: arrays.shape(f"{own}/features")[0] for split, own in splits.items()}
    if all(f"{own}/task" in arrays for own in splits.values()):
        tasks = {split: texts(arrays.read(f"{own}/task").reshape(-1)) for split, own in splits.items()}
    elif "task" in arrays and arrays.shape("task") == (sum(rows.values()),):
        both = texts(arrays.read("task"))
        tasks = {"train": both[: rows["train"]], "test": both[rows["train"] :]}
    else:
        return {}
    for split, count in rows.items():
        if len(tasks[split]) != count:
            raise IconError(f"{arrays.path} has {count:,} {split} rows, and tasks for {len(tasks[split]):,}.")
    return {"test": []} | tasks


def _announce(arrays: FeatureFile, splits: Mapping[str, str], classes: Classes, tasks: Sequence[str]) -> None:
    unread = [f"arrays: {some(arrays.unread, 8)}"] if arrays.unread else []
    source = arrays.key(f"{splits['test']}/features") if "test" in splits else "none"
    understood = Understood(f"features in {arrays.kind}", source, classes.passed_over + unread, classes.doubts)
    counts = {split: int((labels >= 0).sum()) for split, labels in classes.labels.items()}
    announce_parts(understood, classes.names, counts, {"Tasks": list(dict.fromkeys(tasks))})


def _chunks(arrays: FeatureFile, split: str, labels: NDArray[np.int64], skip_bad_rows: bool) -> Iterator[Chunk]:
    for index, block in enumerate(arrays.blocks(f"{split}/features", CHUNK_ROWS)):
        if block.dtype.kind not in "fiub":
            raise IconError(f"{split}/features in {arrays.path} holds {block.dtype}, not real numbers.")
        unlabelled = dict.fromkeys(np.flatnonzero(labels[index * CHUNK_ROWS :][: len(block)] < 0).tolist(), "no label")
        faults = {row: fault for row, fault in unstorable_rows(block).items() if row not in unlabelled}
        if faults and not skip_bad_rows:
            row, fault = next(iter(faults.items()))
            raise IconError(
                f"Row {index * CHUNK_ROWS + row} of {split}/features in {arrays.path} {fault}. "
                "Mend the features, or leave such rows out with --skip-bad-rows."
            )
        with np.errstate(over="ignore"):
            features = block.astype(np.float16)
        features[[*faults, *unlabelled]] = np.nan
        yield Chunk(split, index, features, faults | unlabelled)


def _identity(spec: str, weights: Path | None, image_size: int | None, dimensions: int) -> BackboneIdentity:
    from icon_pipeline.backbones import load_backbone

    backbone = load_backbone(spec, weights, image_size)
    if (width := backbone.network(backbone.blank_images()).shape[1]) != dimensions:
        raise IconError(f"{spec} gives {width} dimensions and these features have {dimensions}.")
    return backbone.identity
