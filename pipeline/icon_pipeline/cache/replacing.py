"""Putting a changed cache in the place of the old one, in one step."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_pipeline.cache.earlier import record_state
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.table import Table
from icon_pipeline.cache.writer import CLASS_COLUMNS, Layout, update_columns, write_empty_cache, write_root
from icon_pipeline.schema.caches import CacheHeader
from icon_pipeline.schema.chunks import Chunk
from icon_pipeline.storage.atomic import appearing_whole

GROWTH = "growth"  # holds the new images' features while an update is under way
ROOT_MEMBERS = ("zarr.json", "update", *CLASS_COLUMNS)


@dataclass(frozen=True)
class FilledSplit:
    layout: Layout
    features: NDArray[np.float16]
    left_out: dict[int, str]


def replace_classes(old: Cache, header: CacheHeader, classes: Columns) -> Cache:
    """The same rows and views, with other class names or texts."""
    with _successor_of(old, ROOT_MEMBERS) as scratch:
        write_root(scratch, header, {**classes, **update_columns(old.backbone_update)})
        record_state(old, scratch, with_classes=True)
    return Cache(old.path)


def replace_cache(old: Cache, header: CacheHeader, classes: Columns, splits: Mapping[str, FilledSplit]) -> Cache:
    layouts = {name: split.layout for name, split in splits.items()}
    columns = {**classes, **update_columns(old.backbone_update)}
    with _successor_of(old, (*ROOT_MEMBERS, *old.splits, "views", GROWTH)) as scratch:
        write_empty_cache(scratch, header, columns, layouts, old.table("train").chunk_rows)
        for name, split in splits.items():
            table = Table(scratch / name)
            for index in table.chunks:
                span = table.span(index)
                rows = range(span.start, span.stop)
                left_out = {rows.index(row): why for row, why in split.left_out.items() if row in rows}
                table.write_chunk(Chunk(name, index, split.features[span], left_out))
        record_state(old, scratch, with_classes=False)
    return Cache(old.path)


@contextmanager
def _successor_of(old: Cache, without: Collection[str]) -> Iterator[Path]:
    """Earlier records come along, and so does whatever the user has put into the folder."""
    with appearing_whole(old.path, replaces=True) as scratch:
        shutil.copytree(old.path, scratch, True, lambda folder, _: without if Path(folder) == old.path else ())
        yield scratch
