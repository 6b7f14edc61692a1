"""From a file of features to a cache."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, check_limit, some
from icon_pipeline.cache import writer
from icon_pipeline.cache.reader import PILE, SPLITS, Cache
from icon_pipeline.datasets.base import Understood
from icon_pipeline.datasets.images import content_key
from icon_pipeline.datasets.summary import announce_parts, warn_of_copies, warn_of_two_labels
from icon_pipeline.ingest.importing.classes import Classes, read_classes, stored_labels
from icon_pipeline.ingest.importing.files import FeatureFile, open_feature_file, texts
from icon_pipeline.ingest.importing.rows import CHUNK_ROWS, Selection, selections
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, DatasetIdentity
from icon_pipeline.schema.chunks import begins_with_a_part
from icon_pipeline.schema.features import BackboneIdentity, TextSettings
from icon_pipeline.storage.digests import digest, keys_of_rows
from icon_pipeline.storage.ownership import sole_writer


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
        splits, piles, dimensions = _splits_in(arrays)
        found, tasks = read_classes(arrays, splits, class_names), _read_tasks(arrays, splits)
        names, embeddings, chosen = found.names, found.embeddings, selections(arrays, splits, found.labels, piles)
        layouts = _layouts(chosen, found.labels, tasks)

        # Every row is checked before anything is written.
        content, keys = [], {split: [np.zeros(0, np.int64)] for split in chosen}
        aligned = arrays.flag("text_aligned") and embeddings is not None
        own_width = embeddings.shape[1] if aligned and embeddings is not None else dimensions
        for split, selection in chosen.items():
            for chunk in selection.chunks(arrays, split, skip_bad_rows):
                if own_width != dimensions and not begins_with_a_part(chunk.features, own_width):
                    raise IconError(
                        f"{file} calls its texts aligned, but they have {own_width} dimensions and the features "
                        f"{dimensions}. If the features are joined of parts, bring each part to unit length."
                    )
                content.append(digest(chunk.features))
                keys[split].append(keys_of_rows(chunk.features))
                keys[split][-1][list(chunk.left_out)] = content_key(b"")
        _announce(arrays, splits, found, layouts, tasks.get("train", ()))
        train_keys, test_keys = (np.concatenate(keys[split]) for split in SPLITS)
        warn_of_copies(train_keys, test_keys, chosen["test"].ids, "row")
        warn_of_two_labels(train_keys, layouts["train"].columns["labels"], chosen["train"].ids, "row")
        labels = found.labels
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
            for split, selection in chosen.items():
                if pending := set(writer.prepare_table(cache, split, layouts[split], CHUNK_ROWS)):
                    table = cache.table(split)
                    for chunk in selection.chunks(arrays, split, skip_bad_rows):
                        if chunk.index in pending:
                            table.write_chunk(chunk)
            writer.publish_left_out(cache)
    return cache


def _layouts(
    chosen: Mapping[str, Selection], labels: Mapping[str, NDArray[np.int64]], tasks: Mapping[str, list[str]]
) -> dict[str, writer.Layout]:
    layouts = {}
    for split in SPLITS:
        is_labelled = labels[split] >= 0
        own = list(compress(tasks[split], is_labelled)) if split in tasks else None
        layouts[split] = writer.Layout.of_split(labels[split][is_labelled], chosen[split].ids, own)
    if PILE in chosen:
        layouts[PILE] = writer.Layout.of_split(np.full(len(ids := chosen[PILE].ids), -1), ids)
    return layouts


def _check_shapes(arrays: FeatureFile, splits: list[str], piles: Sequence[str] = ()) -> int:
    widths = set()
    for split in (*splits, *piles):
        shape = arrays.shape(f"{split}/features")
        label_shape = arrays.shape(f"{split}/labels") if split in splits else shape[:1]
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


def _splits_in(arrays: FeatureFile) -> tuple[dict[str, str], list[str], int]:
    """From the cache's names to the file's, the file's splits that have no label at all, and the dimensions.

    Without labelled test rows, validation rows serve.
    """
    splits, piles = {"train": "train"}, []
    for split in ("test", "val"):
        if f"{split}/labels" in arrays:
            if "test" in splits:
                break
            _check_shapes(arrays, ["train", split])
            splits |= {"test": split} if set(stored_labels(arrays, split)) - {"", -1} else {}
        if f"{split}/features" in arrays and split not in splits.values():
            piles.append(split)
    if f"{PILE}/features" in arrays:
        splits, piles = splits if "train/features" in arrays else {}, [*piles, PILE]
    return splits, piles, _check_shapes(arrays, list(splits.values()), piles)


def _read_tasks(arrays: FeatureFile, splits: Mapping[str, str]) -> dict[str, list[str]]:
    """From an array for each split, or one for the training rows followed by the test rows."""
    rows = {split: arrays.shape(f"{own}/features")[0] for split, own in splits.items()}
    if splits and all(f"{own}/task" in arrays for own in splits.values()):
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


def _announce(
    arrays: FeatureFile,
    splits: Mapping[str, str],
    classes: Classes,
    layouts: Mapping[str, writer.Layout],
    tasks: Sequence[str],
) -> None:
    unread = [f"arrays: {some(arrays.unread, 8)}"] if arrays.unread else []
    source = arrays.key(f"{splits['test']}/features") if "test" in splits else "none"
    understood = Understood(f"features in {arrays.kind}", source, classes.passed_over + unread, classes.doubts)
    counts = {split: len(layout.columns["labels"]) for split, layout in layouts.items()}
    announce_parts(understood, classes.names, counts, {"Tasks": list(dict.fromkeys(tasks))})


def _identity(spec: str, weights: Path | None, image_size: int | None, dimensions: int) -> BackboneIdentity:
    from icon_pipeline.backbones import load_backbone

    backbone = load_backbone(spec, weights, image_size)
    if (width := backbone.network(backbone.blank_images()).shape[1]) != dimensions:
        raise IconError(f"{spec} gives {width} dimensions and these features have {dimensions}.")
    return backbone.identity
