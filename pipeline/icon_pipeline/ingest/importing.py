"""`icon import`: features that were made elsewhere."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_core.limits import check_limit
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.writer import (
    Layout,
    class_columns,
    create_cache,
    existing_cache,
    prepare_table,
    publish_left_out,
    require_same,
)
from icon_pipeline.datasets.base import distinct_names, natural_order
from icon_pipeline.ingest.feature_files import FeatureFile, open_feature_file, texts
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, DatasetIdentity
from icon_pipeline.schema.chunks import Chunk, unstorable_rows
from icon_pipeline.schema.features import BackboneIdentity, TextSettings
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.ownership import sole_writer
from icon_pipeline.storage.text_files import read_lines

CHUNK_ROWS = 4096


def import_features(
    file: Path,
    out: Path,
    *,
    class_names: Path | None = None,
    backbone: str | None = None,
    weights: Path | None = None,
    image_size: int | None = None,
    skip_bad_rows: bool = False,
) -> Cache:
    if not backbone and (weights or image_size):
        raise IconError("--weights and --image-size describe a backbone. Name it with --backbone.")
    with open_feature_file(file) as arrays:
        splits = [
            split
            for split in SPLITS
            if split == "train" or f"{split}/features" in arrays or f"{split}/labels" in arrays
        ]
        dimensions = _check_shapes(arrays, splits)
        raw_labels = {split: _read_labels(arrays, split) for split in splits}
        labels, names, embeddings = _classes(arrays, raw_labels, class_names)
        layouts = {}
        for split in SPLITS:
            ids = [f"{split}/{row}" for row in range(len(labels[split]))]
            layouts[split] = Layout.of_split(labels[split], ids)
        # Every row is checked before anything is written.
        content = [digest(c.features) for split in splits for c in _chunks(arrays, split, skip_bad_rows)]
        aligned = embeddings is not None and arrays.flag("text_aligned")
        if aligned and embeddings is not None and embeddings.shape[1] != dimensions:
            raise IconError(
                f"{file} calls its texts aligned, but they have {embeddings.shape[1]} dimensions "
                f"and the features {dimensions}."
            )
        settings = CacheSettings(
            dataset=DatasetIdentity(fingerprint=digest(content, *labels.values(), names, embeddings)),
            backbone=_identity(backbone, weights, image_size, dimensions) if backbone else None,
            precision="imported",
            merge_tokens=0,
            text=None if embeddings is None else TextSettings(encoder=None, prompts=None, aligned=aligned),
        )
        weights_file = str(weights.absolute()) if weights else None
        header = CacheHeader(settings=settings, classes=len(names), dimensions=dimensions, weights_file=weights_file)
        classes = class_columns(names, embeddings)
        with sole_writer(out):
            cache = existing_cache(out) or create_cache(out, header, classes, layouts, CHUNK_ROWS)
            require_same(cache, settings)
            cache.repair_columns(classes)
            for split in SPLITS:
                if pending := set(prepare_table(cache, split, layouts[split], CHUNK_ROWS)):
                    table = cache.table(split)
                    for chunk in _chunks(arrays, split, skip_bad_rows):
                        if chunk.index in pending:
                            table.write_chunk(chunk)
            publish_left_out(cache)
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


def _read_labels(arrays: FeatureFile, split: str) -> list[str]:
    labels = arrays.read(f"{split}/labels").reshape(-1)
    if labels.dtype.kind == "f":
        if len(odd := np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))):
            raise IconError(f"{split}/labels in {arrays.path} holds {labels[odd[0]]} in row {odd[0]}: not a class.")
        labels = labels.astype(np.int64)
    return texts(labels)


def _classes(
    arrays: FeatureFile, labels: dict[str, list[str]], names_file: Path | None
) -> tuple[dict[str, NDArray[np.int64]], list[str], NDArray[np.float32] | None]:
    """Each split's labels as 0, 1, 2…, with the name and the text embedding of each."""
    used = sorted(set(labels["train"]), key=natural_order)
    check_limit("classes", len(used), str(arrays.path))
    if strangers := sorted(set(labels.get("test", ())) - set(used), key=natural_order):
        raise IconError(f"{arrays.path} has test labels with no training rows: {some(strangers)}.")
    listed = read_lines(names_file) if names_file else None
    if listed is None and "class_names" in arrays:
        listed = texts(arrays.read("class_names").reshape(-1))
    embeddings = arrays.read("text_embeddings") if "text_embeddings" in arrays else None
    if embeddings is not None:
        if (
            embeddings.ndim != 2
            or embeddings.dtype.kind != "f"
            or not np.isfinite(embeddings).all()
            or not embeddings.any(1).all()
        ):
            raise IconError(f"text_embeddings in {arrays.path} must be (classes, dimensions), finite and not zero.")
        if listed is not None and len(listed) != len(embeddings):
            raise IconError(f"There are {len(listed)} class names and {len(embeddings)} text embeddings.")

    count = len(listed) if listed is not None else len(used if embeddings is None else embeddings)
    numeric = all(label.removeprefix("-").isdecimal() for label in used)
    if numeric:
        used.sort(key=int)
    if listed is not None and (not numeric or set(listed) == set(used)):
        if strangers := sorted(set(used) - set(listed)):
            raise IconError(f"These labels in {arrays.path} are not among the class names: {some(strangers)}.")
        used.sort(key=listed.index)
        positions = [listed.index(label) for label in used]
    elif len(used) == count:
        positions = list(range(count))
    elif numeric and int(used[0]) >= 0 and int(used[-1]) < count:
        positions = [int(label) for label in used]
    else:
        raise IconError(
            f"{arrays.path} has {len(used)} labels, from {used[0]} to {used[-1]}, "
            f"which do not fit its {count} class names or texts."
        )
    index = {label: position for position, label in enumerate(used)}
    return (
        {split: np.array([index[label] for label in labels.get(split, ())], dtype=np.int64) for split in SPLITS},
        used if listed is None else distinct_names([listed[position] for position in positions], used),
        None if embeddings is None else embeddings[positions].astype(np.float32),
    )


def _chunks(arrays: FeatureFile, split: str, skip_bad_rows: bool) -> Iterator[Chunk]:
    for index, block in enumerate(arrays.blocks(f"{split}/features", CHUNK_ROWS)):
        if block.dtype.kind not in "fiub":
            raise IconError(f"{split}/features in {arrays.path} holds {block.dtype}, not real numbers.")
        faults = unstorable_rows(block)
        if faults and not skip_bad_rows:
            row, fault = next(iter(faults.items()))
            raise IconError(
                f"Row {index * CHUNK_ROWS + row} of {split}/features in {arrays.path} {fault}. "
                "Mend the features, or leave such rows out with --skip-bad-rows."
            )
        with np.errstate(over="ignore"):
            features = block.astype(np.float16)
        features[list(faults)] = np.nan
        yield Chunk(split, index, features, faults)


def _identity(spec: str, weights: Path | None, image_size: int | None, dimensions: int) -> BackboneIdentity:
    from icon_pipeline.backbones import load_backbone

    backbone = load_backbone(spec, weights, image_size)
    if (width := backbone.network(backbone.blank_images()).shape[1]) != dimensions:
        raise IconError(f"{spec} gives {width} dimensions and these features have {dimensions}.")
    return backbone.identity
