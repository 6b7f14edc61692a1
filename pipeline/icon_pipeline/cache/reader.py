"""Reading a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.table import Group, Table
from icon_pipeline.files import Json, check_version, digest, read_json

FORMAT, VERSION = "icon-cache", 1
SPLITS = ("train", "test")


@dataclass(frozen=True)
class Rows:
    """A split or a group of views, without the rows that were left out."""

    features: NDArray[np.float16]
    labels: NDArray[np.int64]  # positions in the cache's class names
    numbers: NDArray[np.int64]  # positions in the stored arrays
    tasks: list[str] | None = None
    factors: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    source_rows: NDArray[np.int64] | None = None  # of views: the stored row that each one shows


def is_cache(path: Path) -> bool:
    metadata = path / "zarr.json"
    return metadata.is_file() and (read_json(metadata).get("attributes") or {}).get("format") == FORMAT


class Cache(Group):
    """Cached features. `load("train")` and `load("test")` give verified arrays."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise IconError(f"There is no cache at {path}. Make one with icon extract or icon import.")
        if not is_cache(path):
            raise IconError(f"{path} is not an icon cache. Features in HDF5 or NPZ go through icon import.")
        check_version(read_json(path / "zarr.json")["attributes"].get("version"), VERSION, path)
        super().__init__(path)
        self.settings: Json = self.attributes["settings"]
        self.dimensions: int = self.attributes["dimensions"]
        self.exemplars: int | None = self.attributes.get("exemplars")
        self.text_aligned = bool((self.settings["text"] or {}).get("aligned"))

    @cached_property
    def class_names(self) -> list[str]:
        return [str(name) for name in self.column("class_names")]

    @cached_property
    def text_embeddings(self) -> NDArray[np.float32] | None:
        return self.column("text_embeddings") if self.has("text_embeddings") else None

    @property
    def source(self) -> Json:
        """What a model must know to make more features like these."""
        settings = {key: self.settings[key] for key in ("backbone", "precision", "merge_tokens", "text")}
        return settings | {"weights_file": self.attributes.get("weights_file")}

    def views(self, split: str | None = None) -> list[str]:
        """The names of the groups of views, such as `views/test-rotation`."""
        found = (self.path / "views").glob(f"{split or '[a-z]*'}-*/zarr.json")
        return sorted(f"views/{metadata.parent.name}" for metadata in found)

    def table(self, name: str) -> Table:
        return Table(self.path / name)

    def load(self, name: str) -> Rows:
        table = self.table(name)
        features, kept = table.read()
        factor_names = table.attributes.get("factor_names", [])
        return Rows(
            features,
            table.column("labels")[kept],
            kept,
            table.column("task")[kept].tolist() if table.has("task") else None,
            dict(zip(factor_names, table.column("factors")[kept].T, strict=True)) if factor_names else {},
            table.column("source_row")[kept] if table.has("source_row") else None,
        )

    def fingerprint(self, names: Sequence[str] = SPLITS) -> str:
        """Changes when the named tables' content does, and not when views are added."""
        tables = [self.table(name).fingerprint() for name in names]
        return digest(self.attributes["columns"], self.text_aligned, tables)

    def describe(self, verify: bool = False) -> Json:
        """A summary. With `verify`, every stored value is read and checked."""
        damaged = self.damaged_columns() if verify else []
        tables, left_out = {}, []
        for name in (*SPLITS, *self.views()):
            table = self.table(name)
            broken = table.damaged_columns() if verify else []
            damaged += [f"{name}/{column}" for column in broken]
            damaged += [f"{name} chunk {chunk}" for chunk in (table.damaged() if verify else [])]
            skipped = table.left_out()
            if skipped and name in SPLITS and "source_id" not in broken:
                ids = table.column("source_id")
                left_out += [{"split": name, "id": str(ids[row]), "reason": why} for row, why in skipped.items()]
            tables[name] = {
                "rows": table.rows - len(skipped),
                "chunks": len(table.chunks),
                "chunks_missing": len(table.missing()),
            }
        return {
            "path": str(self.path),
            "version": self.attributes["version"],
            "complete": not any(table["chunks_missing"] for table in tables.values()),
            "classes": self.attributes["classes"],
            "dimensions": self.dimensions,
            "text_aligned": self.text_aligned,
            "tables": tables,
            "left_out": left_out,
            "damaged": damaged if verify else None,
            "settings": self.settings,
            "batch_size": self.attributes.get("batch_size"),
            "fidelity": self.attributes.get("fidelity"),
        }
