"""Creating a cache, and finding what remains to be written in one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.group import Columns, Group, text_column
from icon_pipeline.cache.reader import Cache, is_cache
from icon_pipeline.cache.table import Table
from icon_pipeline.schema.caches import CacheHeader, CacheSettings
from icon_pipeline.schema.frozen import differences
from icon_pipeline.schema.sameness import conflicts
from icon_pipeline.storage.atomic import appearing_whole
from icon_pipeline.storage.json_files import Json, write_json
from icon_pipeline.storage.migrations import CACHE
from icon_pipeline.storage.ownership import is_vacant
from icon_pipeline.storage.tensor_files import Tensors

CLASS_COLUMNS = ("class_names", "text_embeddings")


@dataclass(frozen=True)
class Layout:
    """All of a table but its features."""

    columns: Columns
    attributes: Json = field(default_factory=dict)

    @classmethod
    def of_split(
        cls,
        labels: NDArray[np.int64],
        ids: Sequence[str],
        tasks: Sequence[str] | None = None,
        factors: Mapping[str, NDArray[np.float64]] | None = None,
        contents: NDArray[np.int64] | None = None,
    ) -> "Layout":
        columns = {"labels": labels.astype(np.int64), "source_id": text_column(ids)}
        if tasks is not None:
            columns["task"] = text_column(tasks)
        if contents is not None:
            columns["content"] = contents
        if factors:
            columns["factors"] = np.stack(list(factors.values()), axis=1)
        return cls(columns, {"factor_names": list(factors or ())})

    def with_tuned_on(self, rows: NDArray[np.int64]) -> "Layout":
        """Marks the rows that the backbone is fitted on."""
        marked = np.isin(np.arange(len(self.columns["labels"])), rows)
        return Layout({**self.columns, "tuned_on": marked}, self.attributes)


def class_columns(names: Sequence[str], text_embeddings: NDArray[Any] | None) -> Columns:
    texts = {} if text_embeddings is None else {"text_embeddings": text_embeddings.astype(np.float32)}
    return {"class_names": text_column(names), **texts}


def update_columns(update: Tensors) -> Columns:
    """A tuned backbone's update, as the bytes of a safetensors file."""
    return {"update": np.frombuffer(safetensors.torch.save(update), np.uint8)} if update else {}


def existing_cache(path: Path) -> Cache | None:
    """The cache at `path`, or None if the place is free. Anything else there is left alone."""
    if is_vacant(path):
        return None
    if not is_cache(path):
        raise IconError(f"{path} exists and is not an icon cache. Choose another --out.")
    return Cache(path)


def require_same(cache: Cache, wanted: CacheSettings) -> None:
    refuse_changes(cache.path, conflicts(cache.header.settings, wanted, within_a_cache=True))


def refuse_changes(path: Path, changed: list[str]) -> None:
    if changed:
        raise IconError(
            f"{path} was made with other settings ({'; '.join(changed)}). Choose another --out, or delete it."
        )


def create_cache(
    path: Path, header: CacheHeader, columns: Columns, splits: Mapping[str, Layout], chunk_rows: int
) -> Cache:
    with appearing_whole(path) as scratch:
        write_empty_cache(scratch, header, columns, splits, chunk_rows)
    return Cache(path)


def write_empty_cache(
    path: Path, header: CacheHeader, columns: Columns, splits: Mapping[str, Layout], chunk_rows: int
) -> None:
    write_root(path, header, columns)
    for name, layout in splits.items():
        Table.create(path / name, layout.attributes, layout.columns, header.dimensions, chunk_rows)


def write_root(path: Path, header: CacheHeader, columns: Columns) -> None:
    Group.write(path, CACHE.stamp | header.as_json(), columns)


def make_parent_group(path: Path) -> None:
    if not (path.parent / "zarr.json").exists():
        write_json(path.parent / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": {}})


def prepare_table(cache: Cache, name: str, layout: Layout, chunk_rows: int) -> list[int]:
    """Creates or mends the table, and returns the chunks that are still to be written."""
    path = cache.path / name
    if not path.exists():
        make_parent_group(path)
        with appearing_whole(path) as scratch:
            Table.create(scratch, layout.attributes, layout.columns, cache.dimensions, chunk_rows)
    table = cache.table(name)
    stored = {key: table.attributes.get(key) for key in layout.attributes}
    refuse_changes(path, differences(stored, layout.attributes))
    return table.repair(layout.columns)


def publish_left_out(cache: Cache) -> None:
    """Copies the markers' list into the attributes, for those who read the cache with plain Zarr."""
    for name in cache.splits:
        table = cache.table(name)
        left_out = {str(row): reason for row, reason in table.left_out().items()}
        if left_out != table.attributes.get("left_out", {}):
            table.update(left_out=left_out)
