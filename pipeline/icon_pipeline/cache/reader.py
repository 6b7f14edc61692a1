"""Reading a cache."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.group import Damaged, Group
from icon_pipeline.cache.table import Table
from icon_pipeline.schema.caches import CacheHeader, CacheSummary, LeftOut, TableSummary
from icon_pipeline.schema.features import Encoding, FeatureSource
from icon_pipeline.storage.digests import digest, keys_of_rows, positions_of
from icon_pipeline.storage.json_files import Json, read_json
from icon_pipeline.storage.migrations import CACHE, Arrays
from icon_pipeline.storage.presence import require_present

SPLITS, PILE = ("train", "test"), "unlabelled"


@dataclass(frozen=True)
class Rows:
    """A split or a group of views, without the rows that were left out.

    Attributes:
        features: Float16, (rows, dimensions).
        labels: Int64, (rows,): positions in the cache's `class_names`, or -1 for unlabelled rows.
        numbers: Int64, (rows,): positions in the stored arrays.
        paths: Each row's image file. Where the images are no files, the name that the dataset has for it.
    """

    features: NDArray[np.float16]
    labels: NDArray[np.int64]
    numbers: NDArray[np.int64]
    tasks: list[str] | None = None
    factors: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    source_rows: NDArray[np.int64] | None = None  # of views: the stored row that each one shows
    tuned_on: NDArray[np.bool_] | None = None  # whether `--adapt` fitted the backbone on it
    contents: NDArray[np.int64] | None = None  # a digest of each image, in caches of images from format 3 on
    read_paths: Callable[[], list[str]] = field(default=list, repr=False)

    @cached_property
    def paths(self) -> list[str]:
        return self.read_paths()

    def image_keys(self) -> NDArray[np.int64]:
        """By which each image is known again: its content, or failing that its features."""
        return keys_of_rows(self.features) if self.contents is None else self.contents


def is_cache(path: Path) -> bool:
    metadata = path / "zarr.json"
    return metadata.is_file() and (read_json(metadata).get("attributes") or {}).get("format") == CACHE.name


class Cache(Group):
    """Cached features, as `open_cache` and `extract` return them.

    Attributes:
        path: Its folder.
        dimensions: The width of a feature.
        inner_dimensions: How many of those, at its end, come from `--inner`.
        class_names: One for each label.
        text_embeddings: Float32, (classes, text dimensions), or None.
        text_aligned: Whether those share a space with the features.
    """

    def __init__(self, path: Path) -> None:
        require_present("cache", path)
        if not is_cache(path):
            raise IconError(f"{path} is not an icon cache. Features in HDF5 or NPZ go through icon import.")
        # Before the checksum, which a later format may take otherwise.
        CACHE.checked_version(read_json(path / "zarr.json")["attributes"].get("version"), path)
        super().__init__(path)
        self._read_header()

    def _read_header(self) -> None:
        self.version: int = self.attributes["version"]
        current, _ = CACHE.migrated(self.version, self.attributes)
        self.header = CacheHeader.among(current)
        self.dimensions, self.exemplars = self.header.dimensions, self.header.exemplars
        self.inner_dimensions = self.header.inner_dimensions
        self.text_aligned = bool(self.header.settings.text and self.header.settings.text.aligned)

    def update(self, **changes: object) -> None:
        super().update(**changes)
        self._read_header()

    @cached_property
    def class_names(self) -> list[str]:
        return [str(name) for name in self.column("class_names")]

    @cached_property
    def text_embeddings(self) -> NDArray[np.float32] | None:
        return self.column("text_embeddings") if self.has("text_embeddings") else None

    @cached_property
    def backbone_update(self) -> Arrays:
        """Tensors. Empty unless the backbone was tuned."""
        import safetensors.torch  # only here, so that describing a cache does not wait for PyTorch

        try:
            return safetensors.torch.load(self.column("update").tobytes()) if self.has("update") else {}
        except Damaged as error:
            raise IconError(
                f"The tuned backbone in {self.path} is damaged, and cannot be made again exactly. "
                "Restore it from a copy, or delete the cache and extract again."
            ) from error

    @property
    def feature_source(self) -> FeatureSource:
        header = self.header
        return FeatureSource(
            **dict(Encoding.among(dict(header.settings))),
            weights_file=header.weights_file,
            teaching=header.teaching if header.teaching and header.teaching.fidelity else None,
            adaptation=header.adaptation if header.adaptation and header.adaptation.images else None,
        )

    @property
    def settings(self) -> Json:
        """As `icon info --json` prints them."""
        return self.header.settings.as_json()

    @property
    def splits(self) -> tuple[str, ...]:
        """Those that it stores."""
        return (*SPLITS, PILE) if (self.path / PILE).exists() else SPLITS

    def views(self, split: str | None = None) -> list[str]:
        """The names of the groups of views, such as `views/test-rotation`."""
        found = (self.path / "views").glob(f"{split or '[a-z]*'}-*/zarr.json")
        return sorted(f"views/{metadata.parent.name}" for metadata in found)

    def table(self, name: str) -> Table:
        return Table(self.path / name)

    def load(self, name: str) -> Rows:
        """The verified rows of `train`, `test`, `unlabelled` or a group of views."""
        if name == PILE and PILE not in self.splits:
            return Rows(np.zeros((0, self.dimensions), np.float16), np.zeros(0, np.int64), np.zeros(0, np.int64))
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
            table.column("tuned_on")[kept] if table.has("tuned_on") else None,
            table.column("content")[kept] if table.has("content") else None,
            partial(self._paths, name, kept),
        )

    def ids(self, name: str, numbers: NDArray[np.int64]) -> list[str]:
        """What the dataset calls those stored rows' images: mostly their paths within it."""
        table = self.table(name)
        if table.has("source_row"):
            return self.ids(Path(name).name.partition("-")[0], table.column("source_row")[numbers])
        return list(table.column("source_id")[numbers].tolist())

    def _paths(self, name: str, numbers: NDArray[np.int64]) -> list[str]:
        folder, ids = self.header.images_folder, self.ids(name, numbers)
        if folder is None:
            return ids
        top = (self.path / folder).resolve()
        return [os.path.normpath(top / one) for one in ids]

    def fingerprint(self, names: Sequence[str] = SPLITS) -> str:
        """Changes when the named tables' content does, and not when views are added."""
        tables = [self.table(name).fingerprint() for name in names]
        return digest(self.attributes["columns"], self.text_aligned, tables)

    def earlier_rows(self, fingerprint: str, split: str) -> tuple[Rows, NDArray[np.int64]] | None:
        """A split's rows now, and where among them is each row that it had under `fingerprint`, or -1."""
        if not (path := self.path / "earlier" / fingerprint).exists():
            return None
        rows = self.load(split)
        return rows, positions_of(Group(path).column(split), keys_of_rows(rows.features))

    def describe(self, verify: bool = False) -> Json:
        """What `icon info --json` prints."""
        return self.summary(verify).as_json()

    def summary(self, verify: bool = False) -> CacheSummary:
        """With `verify`, every stored value is read and checked."""
        damaged = self.damaged_columns() if verify else []
        tables, left_out = {}, []
        for name in (*self.splits, *self.views()):
            table = self.table(name)
            broken = table.damaged_columns() if verify else []
            damaged += [f"{name}/{column}" for column in broken]
            damaged += [f"{name} chunk {chunk}" for chunk in (table.damaged() if verify else [])]
            skipped = table.left_out()
            if skipped and name in self.splits and "source_id" not in broken:
                ids = table.column("source_id")
                left_out += [LeftOut(split=name, id=str(ids[row]), reason=why) for row, why in skipped.items()]
            tables[name] = TableSummary(
                rows=table.rows - len(skipped), chunks=len(table.chunks), chunks_missing=len(table.missing())
            )
        return CacheSummary(
            **dict(self.header),
            path=str(self.path),
            version=self.version,
            complete=not any(table.chunks_missing for table in tables.values()),
            text_aligned=self.text_aligned,
            tables=tables,
            left_out=left_out,
            damaged=damaged if verify else None,
        )
