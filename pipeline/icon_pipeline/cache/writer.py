"""Creating a cache, and finding what remains to be written in one."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.reader import FORMAT, SPLITS, VERSION, Cache, is_cache
from icon_pipeline.cache.table import Columns, Group, Table, text_column
from icon_pipeline.files import Json, differences, is_vacant, write_json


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
    ) -> "Layout":
        columns = {"labels": labels.astype(np.int64), "source_id": text_column(ids)}
        if tasks is not None:
            columns["task"] = text_column(tasks)
        if factors:
            columns["factors"] = np.stack(list(factors.values()), axis=1)
        return cls(columns, {"factor_names": list(factors or ())})


def class_columns(names: Sequence[str], text_embeddings: NDArray[Any] | None) -> Columns:
    texts = {} if text_embeddings is None else {"text_embeddings": text_embeddings.astype(np.float32)}
    return {"class_names": text_column(names), **texts}


def existing_cache(path: Path) -> Cache | None:
    """The cache at `path`, or None if the place is free. Anything else there is left alone."""
    if is_vacant(path):
        return None
    if not is_cache(path):
        raise IconError(f"{path} exists and is not an icon cache. Choose another --out.")
    return Cache(path)


def require_same(path: Path, stored: Json, wanted: Json) -> None:
    if changed := differences(stored, wanted):
        raise IconError(
            f"{path} was made with other settings ({'; '.join(changed)}). Choose another --out, or delete it."
        )


def create_cache(
    path: Path, attributes: Json, classes: Columns, splits: Mapping[str, Layout], chunk_rows: int
) -> Cache:
    """`attributes` must hold `settings` and `dimensions`."""
    with _appearing_whole(path) as scratch:
        identity = {"format": FORMAT, "version": VERSION, "classes": len(classes["class_names"])}
        Group.write(scratch, identity | attributes, classes)
        for name, layout in splits.items():
            Table.create(scratch / name, layout.attributes, layout.columns, attributes["dimensions"], chunk_rows)
    return Cache(path)


def prepare_table(cache: Cache, name: str, layout: Layout, chunk_rows: int) -> list[int]:
    """Creates or mends the table, and returns the chunks that are still to be written."""
    path = cache.path / name
    if not path.exists():
        if not (path.parent / "zarr.json").exists():
            write_json(path.parent / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": {}})
        with _appearing_whole(path) as scratch:
            Table.create(scratch, layout.attributes, layout.columns, cache.dimensions, chunk_rows)
    table = cache.table(name)
    require_same(path, {key: table.attributes.get(key) for key in layout.attributes}, layout.attributes)
    return table.repair(layout.columns)


def publish_left_out(cache: Cache) -> None:
    """Copies the markers' record into the attributes, for those who read the cache with plain Zarr."""
    for name in SPLITS:
        table = cache.table(name)
        record = {str(row): reason for row, reason in table.left_out().items()}
        if record != table.attributes.get("left_out", {}):
            table.update(left_out=record)


@contextmanager
def _appearing_whole(path: Path) -> Iterator[Path]:
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.icon-new")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
        if path.exists():
            path.rmdir()
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
