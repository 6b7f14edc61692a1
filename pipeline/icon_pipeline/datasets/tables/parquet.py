"""Parquet tables, with the images in them as Hugging Face stores them, or with their paths."""

import functools
import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from icon_core.errors import IconError
from icon_pipeline.datasets.images import ImageAtHand
from icon_pipeline.datasets.tables.sheet import Sheet
from icon_pipeline.datasets.tables.text import cell_of
from icon_pipeline.storage.pointers import refuse_pointer

_READING = threading.Lock()  # or every decoding thread would read the same group of rows


@dataclass(frozen=True)
class Embedded:
    """Fetches one image when it is called."""

    path: Path
    opened: int  # so that rows which were read from an earlier file of this name are not taken
    column: str
    group: int
    row: int

    def __call__(self) -> ImageAtHand:
        with _READING:
            image = _images_of(self.path, self.opened, self.column, self.group)[self.row].as_py()
        if isinstance(image, dict):
            image = image["bytes"] or str(self.path.parent / (image.get("path") or ""))
        return image or b""


def open_parquet(path: Path) -> Any:
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowException as error:
        refuse_pointer(path)
        raise IconError(f"{path} is not a parquet file, or it is cut short.") from error


def label_names(file: Any, column: str) -> list[str] | None:
    """Those that Hugging Face keeps for a column of numbers."""
    stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = stored.get("info", {}).get("features", {}).get(column)
    feature = feature.get("feature", feature) if isinstance(feature, dict) else {}  # that of a list's items
    return list(feature.get("names") or ()) or None


def read_parquet_table(path: Path) -> Sheet:
    import pyarrow

    def holds_images(kind: Any) -> bool:
        return kind in ("binary", "large_binary") or (pyarrow.types.is_struct(kind) and "bytes" in kind.names)

    file = open_parquet(path)
    pictures = [field.name for field in file.schema_arrow if holds_images(field.type)]
    header = [field.name for field in file.schema_arrow if field.name not in pictures]
    table, columns = file.read(columns=header), []
    for name in header:
        names = {str(label): cell_of(one) for label, one in enumerate(label_names(file, name) or ())}
        columns.append([names.get(cell, cell) for cell in map(cell_of, table[name].to_pylist())])
    sheet = Sheet(path, header, list(map(list, zip(*columns, strict=True))), range(len(table)), "parquet")
    if pictures:
        opened, groups = time.time_ns(), range(file.num_row_groups)
        sheet.embedded = [
            Embedded(path, opened, pictures[0], group, row)
            for group in groups
            for row in range(file.metadata.row_group(group).num_rows)
        ]
        sheet.remarks += [f"the images in the column {name!r}" for name in pictures[1:]]
    return sheet


@functools.lru_cache(maxsize=4)
def _images_of(path: Path, opened: int, column: str, group: int) -> Any:
    return open_parquet(path).read_row_group(group, columns=[column], use_threads=False)[column]
