"""One Zarr group of a cache: features in chunks, each with a marker, beside per-row columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec, ZstdCodec

from icon_core.errors import IconError, some
from icon_pipeline.files import Json, digest, read_json, write_json

COLUMN_CHUNK_ROWS = 65_536
DIMENSION_NAMES = {
    "class_names": ("class",),
    "text_embeddings": ("class", "text_feature"),
    "factors": ("row", "factor"),
}
Columns = Mapping[str, NDArray[Any]]


class Damaged(IconError):
    def __init__(self, what: object) -> None:
        super().__init__(f"{what} is damaged. Repeat the icon extract or icon import that made it to repair it.")


class Group:
    """A Zarr group whose attributes and small arrays are all checksummed."""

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


@dataclass(frozen=True)
class Chunk:
    table: str
    index: int
    features: NDArray[np.float16]  # NaN in the rows left out
    left_out: dict[int, str]  # position in the chunk → reason


class Table(Group):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.rows: int = self.attributes["rows"]
        self.dimensions: int = self.attributes["dimensions"]
        self.chunk_rows: int = self.attributes["chunk_rows"]
        self.chunks = range(-(-self.rows // self.chunk_rows))
        self._array: zarr.Array[Any] | None = None

    @staticmethod
    def create(path: Path, attributes: Json, columns: Columns, dimensions: int, chunk_rows: int) -> None:
        shape = {"rows": len(columns["labels"]), "dimensions": dimensions, "chunk_rows": chunk_rows}
        _create_features(path, **shape)
        Group.write(path, attributes | shape, columns)

    @property
    def array(self) -> "zarr.Array[Any]":
        if self._array is None:
            try:
                self._array = zarr.open_array(self.path / "features", mode="r+")
            except Exception as error:
                raise Damaged(self.path / "features") from error
        return self._array

    def span(self, chunk: int) -> slice:
        return slice(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, self.rows))

    def write_chunk(self, chunk: Chunk) -> None:
        self._marker_path(chunk.index).unlink(missing_ok=True)
        self.array[self.span(chunk.index)] = chunk.features
        marker = {"digest": digest(chunk.features), "left_out": chunk.left_out}
        write_json(self._marker_path(chunk.index), marker)

    def marker(self, chunk: int) -> Json | None:
        try:
            marker = read_json(self._marker_path(chunk))
        except (FileNotFoundError, IconError):
            return None
        return marker if marker.keys() == {"digest", "left_out"} else None

    def missing(self) -> list[int]:
        return [chunk for chunk in self.chunks if self.marker(chunk) is None]

    def damaged(self) -> list[int]:
        """The chunks that are marked as done and no longer hold what was written."""
        return [chunk for chunk in self.chunks if self.marker(chunk) and self._read_chunk(chunk) is None]

    def repair(self, columns: Columns) -> list[int]:
        """Mends what needs no features, and returns the chunks that are still to be written."""
        self.repair_columns(columns)
        try:
            self.array  # noqa: B018
        except Damaged:
            _create_features(self.path, self.rows, self.dimensions, self.chunk_rows)
        return sorted(self.missing() + self.damaged())

    def left_out(self) -> dict[int, str]:
        """Row → why it has no features."""
        markers = ((chunk, self.marker(chunk)) for chunk in self.chunks)
        return {
            chunk * self.chunk_rows + int(position): reason
            for chunk, marker in markers
            if marker
            for position, reason in marker["left_out"].items()
        }

    def require_complete(self) -> None:
        if missing := self.missing():
            raise IconError(
                f"{self.path} is incomplete: {len(missing)} of {len(self.chunks)} chunks are missing "
                f"({some(missing)}). Repeat the icon extract or icon import that began it."
            )

    def read(self) -> tuple[NDArray[np.float16], NDArray[np.int64]]:
        """The verified features of the rows that have some, and those rows' numbers."""
        self.require_complete()
        features = np.empty((self.rows, self.dimensions), dtype=np.float16)
        present, filled = np.zeros(self.rows, dtype=bool), 0
        for chunk in self.chunks:
            block = self._read_chunk(chunk)
            if block is None:
                raise Damaged(f"Chunk {chunk} of {self.path}")
            present[self.span(chunk)] = kept = ~np.isnan(block[:, 0])
            features[filled : filled + kept.sum()] = block[kept]
            filled += kept.sum()
        return features[:filled], np.flatnonzero(present)

    def fingerprint(self) -> str:
        self.require_complete()
        return digest(self.attributes["columns"], [(self.marker(chunk) or {})["digest"] for chunk in self.chunks])

    def _read_chunk(self, chunk: int) -> NDArray[np.float16] | None:
        try:
            block = np.asarray(self.array[self.span(chunk)])
        except PermissionError:
            raise
        except Exception:
            return None
        return block if digest(block) == (self.marker(chunk) or {}).get("digest") else None

    def _marker_path(self, chunk: int) -> Path:
        # Inside the array's folder, where Zarr does not take it for a member of the group.
        return self.path / "features" / "done" / f"{chunk}.json"


def _write_attributes(path: Path, attributes: Json) -> None:
    content = {key: value for key, value in attributes.items() if key != "checksum"}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": content | {"checksum": digest(content)}}
    write_json(path / "zarr.json", metadata)


def _create_features(path: Path, rows: int, dimensions: int, chunk_rows: int) -> None:
    zarr.create_array(
        path / "features",
        shape=(rows, dimensions),
        chunks=(chunk_rows, dimensions),
        dtype="float16",
        fill_value=np.nan,
        compressors=[Crc32cCodec()],
        dimension_names=("row", "feature"),
        overwrite=True,
    )


def _write_column(path: Path, name: str, values: NDArray[Any]) -> None:
    is_text = values.dtype.kind in "OTU"
    array = zarr.create_array(
        path / name,
        shape=values.shape,
        chunks=(max(1, min(len(values), COLUMN_CHUNK_ROWS)), *values.shape[1:]),
        dtype=str if is_text else values.dtype,
        fill_value="" if is_text else np.nan if values.dtype.kind == "f" else -1,
        compressors=[ZstdCodec(), Crc32cCodec()],
        dimension_names=DIMENSION_NAMES.get(name, ("row",)),
        overwrite=True,
    )
    array[...] = values


def text_column(texts: Any) -> NDArray[Any]:
    return np.array(texts, dtype=np.dtypes.StringDType())
