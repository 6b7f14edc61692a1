"""A split or a group of views: features in chunks, each with a marker, beside one column for each fact about a row."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec

from icon_core.errors import IconError, some
from icon_pipeline.cache.group import Columns, Damaged, Group
from icon_pipeline.schema.chunks import Chunk
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import Json, read_json, write_json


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

    def read_what_there_is(self) -> NDArray[np.float16]:
        """Every row, with NaN where a chunk is missing or damaged."""
        features = np.full((self.rows, self.dimensions), np.nan, dtype=np.float16)
        for chunk in self.chunks:
            if (block := self._read_chunk(chunk)) is not None:
                features[self.span(chunk)] = block
        return features

    def holds(self, column: str, values: NDArray[Any]) -> bool:
        """Goes by the column's digest, so it may be damaged."""
        return bool(self.attributes["columns"].get(column) == digest(values))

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
