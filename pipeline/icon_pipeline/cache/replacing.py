"""Putting a grown cache in the place of the old one, with a record of the rows that earlier runs used."""

import contextlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.group import Columns, Group
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.table import Table
from icon_pipeline.cache.writer import Layout, make_parent_group, write_empty_cache
from icon_pipeline.schema.caches import CacheHeader
from icon_pipeline.schema.chunks import Chunk
from icon_pipeline.storage.atomic import taking_the_place_of
from icon_pipeline.storage.digests import keys_of_rows

GROWTH = "growth"  # holds the new images' features while an update is under way
OWN_MEMBERS = {"zarr.json", "class_names", "text_embeddings", "update", "views", GROWTH, *SPLITS}


@dataclass(frozen=True)
class FilledSplit:
    layout: Layout
    features: NDArray[np.float16]
    left_out: dict[int, str]


def replace_cache(old: Cache, header: CacheHeader, columns: Columns, splits: Mapping[str, FilledSplit]) -> Cache:
    layouts = {name: split.layout for name, split in splits.items()}
    with taking_the_place_of(old.path) as scratch:
        # Earlier records come along, and so does whatever the user has put into the folder.
        shutil.copytree(old.path, scratch, True, lambda folder, _: OWN_MEMBERS if Path(folder) == old.path else ())
        write_empty_cache(scratch, header, columns, layouts, old.table("train").chunk_rows)
        for name, split in splits.items():
            table = Table(scratch / name)
            for index in table.chunks:
                span = table.span(index)
                left_out = {
                    row - span.start: why for row, why in split.left_out.items() if span.start <= row < span.stop
                }
                table.write_chunk(Chunk(name, index, split.features[span], left_out))
        # A run was trained on both splits, or with `validation` on the training split alone.
        for read, tested in ((SPLITS, "test"), (("train",), "train")):
            with contextlib.suppress(IconError):  # no run can have been trained on an incomplete or damaged cache
                record = scratch / "earlier" / old.fingerprint(read)
                keys = keys_of_rows(old.load(tested).features)
                make_parent_group(record)
                Group.write(record, {}, {tested: keys})
    return Cache(old.path)
