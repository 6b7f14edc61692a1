"""A Zarr group whose attributes and small arrays, its columns, are all checksummed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec, ZstdCodec

from icon_core.errors import IconError
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import Json, read_json, write_json

COLUMN_CHUNK_ROWS = 65_536
DIMENSION_NAMES = {
    "class_names": ("class",),
    "text_embeddings": ("class", "text_feature"),
    "factors": ("row", "factor"),
    "update": ("byte",),
}
FILL_VALUES = {"f": np.nan, "u": 0, "b": False}
Columns = Mapping[str, NDArray[Any]]


class Damaged(IconError):
    def __init__(self, what: object) -> None:
        super().__init__(f"{what} is damaged. Repeat the icon extract or icon import that made it to repair it.")


class Group:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "zarr.json").is_file():
            raise Damaged(path)
        self.attributes: Json = read_json(path / "zarr.json").get("attributes") or {}
        content = {key: value for key, value in self.attributes.items() if key != "checksum"}
        if self.attributes.get("checksum") != digest(content):
            raise IconError(f"{path / 'zarr.json'} is damaged or was edited. Delete {path} and make it again.")

    @staticmethod
    def write(path: Path, attributes: Json, columns: Columns) -> None:
        path.mkdir(parents=True, exist_ok=True)
        for name, values in columns.items():
            _write_column(path, name, values)
        _write_attributes(path, {**attributes, "columns": {name: digest(v) for name, v in columns.items()}})

    def update(self, **changes: object) -> None:
        _write_attributes(self.path, self.attributes | changes)
        self.attributes = Group(self.path).attributes

    def has(self, column: str) -> bool:
        return column in self.attributes["columns"]

    def column(self, name: str) -> NDArray[Any]:
        try:
            values = np.asarray(zarr.open_array(self.path / name, mode="r")[...])
        except Exception as error:  # Zarr and its codecs raise many kinds.
            raise Damaged(self.path / name) from error
        # A deleted chunk reads as the fill value, so Zarr's own checksum is not enough.
        if digest(values) != self.attributes["columns"][name]:
            raise Damaged(self.path / name)
        return values

    def damaged_columns(self) -> list[str]:
        damaged = []
        for name in self.attributes["columns"]:
            try:
                self.column(name)
            except Damaged:
                damaged.append(name)
        return damaged

    def repair_columns(self, columns: Columns) -> None:
        if damaged := self.damaged_columns():
            for name in damaged:
                _write_column(self.path, name, columns[name])
            self.update(columns=self.attributes["columns"] | {name: digest(columns[name]) for name in damaged})


def _write_attributes(path: Path, attributes: Json) -> None:
    content = {key: value for key, value in attributes.items() if key != "checksum"}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": content | {"checksum": digest(content)}}
    write_json(path / "zarr.json", metadata)


def _write_column(path: Path, name: str, values: NDArray[Any]) -> None:
    is_text = values.dtype.kind in "OTU"
    array = zarr.create_array(
        path / name,
        shape=values.shape,
        chunks=(max(1, min(len(values), COLUMN_CHUNK_ROWS)), *values.shape[1:]),
        dtype=str if is_text else values.dtype,
        fill_value="" if is_text else FILL_VALUES.get(values.dtype.kind, -1),
        compressors=[ZstdCodec(), Crc32cCodec()],
        dimension_names=DIMENSION_NAMES.get(name, ("row",)),
        overwrite=True,
    )
    array[...] = values


def text_column(texts: Any) -> NDArray[Any]:
    return np.array(texts, dtype=np.dtypes.StringDType())
