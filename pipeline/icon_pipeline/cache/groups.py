"""Zarr groups in which everything is checksummed: attributes, small arrays (columns), and features in chunks."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.digests import digest
from icon_pipeline.io import Json, Pin, read_json, write_json

COLUMN_CHUNK_ROWS = 65_536
ROWS_AT_ONCE = 8192
DIMENSION_NAMES = {
    "class_names": ("class",),
    "text_embeddings": ("class", "text_feature"),
    "factors": ("row", "factor"),
    "update": ("byte",),
}
FILL_VALUES = {"f": np.nan, "u": 0, "b": False}

Columns = dict[str, NDArray[Any]]
_zarr = partial(import_module, "zarr")  # icon predict does without it, and starts sooner


class Damaged(IconError):
    def __init__(self, what: object) -> None:
        super().__init__(f"{what} is damaged. Repeat the icon extract or icon import that made it to repair it.")


class Group:
    def __init__(self, path: Path, pin: Pin | None = None) -> None:
        """`pin` is of the cache that it is in."""
        self.path = path
        self.pin = pin
        if not (self.place / "zarr.json").is_file():
            raise Damaged(path)
        self.attributes: Json = read_json(self.place / "zarr.json", path / "zarr.json").get("attributes") or {}
        if self.attributes.pop("checksum", None) != digest(self.attributes):
            raise IconError(f"{path / 'zarr.json'} is damaged or was edited. Delete {path} and make it again.")

    @property
    def place(self) -> Path:
        """Where it is read from, which `path` no longer is once the cache has been replaced."""
        return self.pin.place / self.path.relative_to(self.pin.path) if self.pin else self.path

    @staticmethod
    def write(path: Path, attributes: Json, columns: Columns) -> None:
        for name, values in columns.items():
            _write_column(path, name, values)
        _write_attributes(path, attributes | {"columns": digests_of(columns)})

    def annotate(self, **attributes: object) -> None:
        self.attributes |= attributes
        _write_attributes(self.path, self.attributes)

    def has(self, column: str) -> bool:
        return column in self.attributes["columns"]

    def holds(self, columns: Columns) -> bool:
        """Whether it has just these. That goes by their digests, so they may be damaged."""
        return bool(self.attributes["columns"] == digests_of(columns))

    def _verified(self, name: str) -> NDArray[Any] | None:
        with suppress(Exception):  # Zarr and its codecs raise many kinds
            values = np.asarray(_zarr().open_array(self.place / name, mode="r")[...])
            # A deleted chunk reads as the fill value, so Zarr's own checksum is not enough.
            return values if digest(values) == self.attributes["columns"][name] else None
        return None

    def column(self, name: str) -> NDArray[Any]:
        if (values := self._verified(name)) is None:
            raise Damaged(self.path / name)
        return values

    def optional(self, name: str) -> NDArray[Any] | None:
        return self.column(name) if self.has(name) else None

    def damaged_columns(self) -> list[str]:
        return [name for name in self.attributes["columns"] if self._verified(name) is None]

    def repair(self, columns: Columns) -> None:
        """Writes again those of its damaged columns that are among these."""
        for name in self.damaged_columns():
            if name in columns and digest(columns[name]) == self.attributes["columns"][name]:
                _write_column(self.path, name, columns[name])


class FeatureTable(Group):
    """A split or a group of views. Each chunk of features that is written gets a marker."""

    def __init__(self, path: Path, pin: Pin | None = None) -> None:
        super().__init__(path, pin)
        self.rows: int = self.attributes["rows"]
        self.shape = self.rows, self.attributes["dimensions"]
        self.chunk_rows: int = self.attributes["chunk_rows"]
        own = self.shape[1] - self.attributes.get("inner_dimensions", 0)  # before format 7, `features` has both parts
        parts = {"features": range(own), "inner": range(own, self.shape[1])}
        self.parts = {name: columns for name, columns in parts.items() if columns}
        self.chunks = range(-(-self.rows // self.chunk_rows))

    @staticmethod
    def create(path: Path, attributes: Json, columns: Columns, header: Any, chunk_rows: int) -> None:
        """`header` is its cache's."""
        shape = {"rows": len(columns["labels"]), "chunk_rows": chunk_rows}
        Group.write(path, attributes | shape | header.model_dump(include={"dimensions", "inner_dimensions"}), columns)
        FeatureTable(path).create_features()

    def create_features(self) -> None:
        for name, columns in self.parts.items():
            _zarr().create_array(
                self.path / name,
                shape=(self.rows, len(columns)),
                chunks=(self.chunk_rows, len(columns)),
                dtype="float16",
                fill_value=np.nan,
                compressors=[_zarr().codecs.Crc32cCodec()],
                dimension_names=("row", "feature" if name == "features" else "inner_feature"),
                overwrite=True,
            )

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        return {name: _zarr().open_array(self.place / name, mode="r+") for name in self.parts}

    def span(self, chunk: int) -> slice:
        return slice(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, self.rows))

    def write_chunk(self, chunk: int, features: NDArray[np.float16], left_out: Mapping[int, str]) -> None:
        self._marker_path(chunk).unlink(missing_ok=True)
        for name, columns in self.parts.items():
            self._arrays[name][self.span(chunk)] = features[:, columns]
        write_json(self._marker_path(chunk), {"digest": digest(features), "left_out": left_out})

    def read_chunk(self, chunk: int) -> NDArray[np.float16] | None:
        """None if it is missing or damaged."""
        try:
            block = np.hstack([np.asarray(array[self.span(chunk)]) for array in self._arrays.values()])
        except PermissionError:
            raise
        except Exception:
            return None
        return block if digest(block) == self._marker(chunk).get("digest") else None

    def read(self, verified: bool = True) -> NDArray[np.float16]:
        """NaN in the rows that were left out, and unless they must be `verified` in missing or damaged ones."""
        if verified:
            self._require_complete()
        features = np.full(self.shape, np.nan, np.float16)
        for chunk in self.chunks:
            if (block := self.read_chunk(chunk)) is not None:
                features[self.span(chunk)] = block
            elif verified:
                raise Damaged(f"Chunk {chunk} of {self.path}")
        return features

    def missing(self) -> list[int]:
        return [chunk for chunk in self.chunks if not self._marker(chunk)]

    def to_write(self) -> list[int]:
        """The chunks that are missing or damaged. With none that can be read, the array is begun again."""
        chunks = [chunk for chunk in self.chunks if not self._marker(chunk) or self.read_chunk(chunk) is None]
        if chunks and len(chunks) == len(self.chunks):
            self.create_features()
            vars(self).pop("_arrays", None)
        return chunks

    def damaged(self) -> list[int]:
        """The chunks that are marked as done and no longer hold what was written."""
        return [chunk for chunk in self.chunks if self._marker(chunk) and self.read_chunk(chunk) is None]

    def left_out(self) -> dict[int, str]:
        """Row → why it has no features."""
        reasons = ((chunk, self._marker(chunk).get("left_out", {})) for chunk in self.chunks)
        return {chunk * self.chunk_rows + int(row): why for chunk, own in reasons for row, why in own.items()}

    def publish_left_out(self) -> None:
        """Copies the markers' list into the attributes, for those who read the cache with plain Zarr."""
        if (left_out := {str(row): why for row, why in self.left_out().items()}) != self.attributes.get("left_out", {}):
            self.annotate(left_out=left_out)

    def fingerprint(self) -> str:
        self._require_complete()
        return digest(self.attributes["columns"], [self._marker(chunk)["digest"] for chunk in self.chunks])

    def _require_complete(self) -> None:
        if missing := self.missing():
            lacking = f"{len(missing)} of {len(self.chunks)} chunks are missing ({some(missing)})"
            raise IconError(f"{self.path} is incomplete: {lacking}. Repeat the icon extract or icon import.")

    def _marker(self, chunk: int) -> Json:
        with suppress(FileNotFoundError, IconError):
            if (marker := read_json(self._marker_path(chunk))).keys() == {"digest", "left_out"}:
                return marker
        return {}

    def _marker_path(self, chunk: int) -> Path:
        # Inside the array's folder, where Zarr does not take it for a member of the group.
        return self.place / "features" / "done" / f"{chunk}.json"


def digests_of(columns: Columns) -> dict[str, str]:
    return {name: digest(values) for name, values in columns.items()}


def _write_attributes(path: Path, attributes: Json) -> None:
    checked = attributes | {"checksum": digest(attributes)}
    write_json(path / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": checked})


def _write_column(path: Path, name: str, values: NDArray[Any]) -> None:
    is_text = values.dtype.kind in "OTU"
    _zarr().create_array(
        path / name,
        data=values.astype(np.dtypes.StringDType()) if is_text else values,
        chunks=(max(1, min(len(values), COLUMN_CHUNK_ROWS)), *values.shape[1:]),
        fill_value="" if is_text else FILL_VALUES.get(values.dtype.kind, -1),
        compressors=[_zarr().codecs.ZstdCodec(), _zarr().codecs.Crc32cCodec()],
        dimension_names=DIMENSION_NAMES.get(name, ("row", "class")[: values.ndim]),
        overwrite=True,
    )


def with_even_parts(rows: NDArray[np.float16], inner_dimensions: int) -> NDArray[np.float16]:
    """In place, as `EvenParts` does. Rows that an earlier format stored so stay as they are."""
    for start in range(0, len(rows) if inner_dimensions else 0, ROWS_AT_ONCE):
        own = rows[start : start + ROWS_AT_ONCE, :-inner_dimensions]
        lengths = np.linalg.norm(own.astype(np.float32), axis=1, keepdims=True)
        own /= np.where(np.isclose(lengths, 1, atol=1e-3), 1, lengths)
    return rows
