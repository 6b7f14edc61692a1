"""Reading a cache, and what it says of itself."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from icon_core.errors import IconError
from icon_core.scenarios import Indices, joined_sets
from icon_pipeline.cache.groups import Damaged, FeatureTable, Group, with_even_parts
from icon_pipeline.data.corrections import Corrected, Corrections
from icon_pipeline.data.table import ASIDE, SPLITS, TEST_COPY, UNLABELLED
from icon_pipeline.description import Checks, EncoderDescription
from icon_pipeline.digests import digest, row_digests
from icon_pipeline.io import Json, Pin, is_present, read_json, require_present
from icon_pipeline.migrations import CACHE, Arrays
from icon_pipeline.records import Frozen

CLASS_COLUMNS = ("class_names", "text_embeddings")
CORRECTION_COLUMNS = ("content", "label_in_the_dataset", "only_id", "label")
TESTED = ("train", "test")


class DrawnSplit(Frozen):
    """Of a dataset that came without a test split."""

    test_share: float
    seed: int
    group: str | None = None  # the column whose rows of one value stay on one side


class CacheHeader(Checks):
    settings: EncoderDescription
    dimensions: int
    inner_dimensions: int = 0  # the last ones, which come from inner blocks
    classes: int = 0
    has_tags: bool = False
    batch_size: int | None = None
    exemplars: int | None = None  # the memory size that the benchmark's protocol sets
    drawn_split: DrawnSplit | None = None
    images_folder: str | None = None  # which the rows' ids are under, relative to the cache
    unlabelled_folder: str | None = None  # that of `--unlabelled`, likewise
    options: Json = Field(default_factory=dict)  # by which the dataset was read, where they are not the defaults
    renamed: dict[str, str] = Field(default_factory=dict)  # by `--class-names`, from the dataset's labels
    spellings: dict[str, str] = Field(default_factory=dict)  # of labels that differ only in case or spaces
    former_names: dict[str, str] = Field(default_factory=dict)  # of classes, with their present ones
    saves: dict[str, int] = Field(default_factory=dict)  # the latest that was applied of each review's page
    dataset_fingerprint: str | None = None  # in place of the images' digests, where an early format has none


class TableSummary(Frozen):
    rows: int
    chunks: int
    chunks_missing: int


class LeftOut(Frozen):
    split: str
    id: str
    reason: str


class Aside(NamedTuple):
    split: str
    id: str
    reason: str
    label: str
    digest: int


class CacheSummary(CacheHeader):
    path: str
    version: int
    complete: bool
    text_aligned: bool
    tables: dict[str, TableSummary]
    class_counts: dict[str, int]  # of training rows
    left_out: list[LeftOut]  # which cannot be read
    set_aside: list[LeftOut]
    test_copies: int
    damaged: list[str] | None  # None unless every value was read and checked

    def as_json(self) -> Json:
        """Where the backbone is, and how it came about, stands beside the settings."""
        content = super().as_json()
        return content | {key: content["settings"].pop(key) for key in ("weights_file", "teaching", "adaptation")}


@dataclass(frozen=True)
class Rows:
    """A split or a group of views, without the rows that were left out.

    Attributes:
        features: Float16, (rows, dimensions). With an inner part, it and the backbone's own each have unit length.
        labels: Int64, (rows,): positions in the cache's `class_names`, or -1 for unlabelled rows. Of tags it is int8,
            (rows, tags): 1, 0, or -1 where the tag was not asked.
        numbers: Int64, (rows,): positions in the stored arrays.
        paths: Each row's image file. Where the images are no files, the name that the dataset has for it.
    """

    features: NDArray[Any]
    labels: NDArray[Any]
    numbers: Indices
    class_names: list[str]
    ids: NDArray[Any]
    digests: Indices | None = None  # of each image, or where a cache has none of those of its features
    folder: Path | None = None  # that the ids are paths under
    texts: NDArray[np.float32] | None = None  # one for each class
    tasks: list[str] | None = None
    factors: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    source_rows: Indices | None = None  # of views: the stored row that each one shows
    tuned_on: NDArray[np.bool_] | None = None  # whether `--adapt` fitted the backbone on it
    groups: Indices | None = None  # a number that the rows of one group share, as do copies

    @cached_property
    def paths(self) -> list[str]:
        return [os.path.normpath(self.folder / name) if self.folder else name for name in self.ids]

    def only(self, kept: NDArray[Any]) -> "Rows":
        """Without the columns that only a scenario reads."""
        columns = self.features[kept], self.labels[kept], self.numbers[kept], self.class_names, self.ids[kept]
        digests, groups = (None if values is None else values[kept] for values in (self.digests, self.groups))
        return Rows(*columns, digests, self.folder, self.texts, groups=groups)


def is_cache(path: Path, called: Path | None = None) -> bool:
    if not (is_present(path) and (path / "zarr.json").is_file()):
        return False
    attributes = read_json(path / "zarr.json", (called or path) / "zarr.json").get("attributes") or {}
    return bool(attributes.get("format") == CACHE.name)


class Cache(Group):
    """Cached features, as `open_cache` and `extract` return them.

    Attributes:
        path: Its folder.
        dimensions: The width of a feature.
        inner_dimensions: How many of those, at its end, come from an inner block.
        class_names: One for each label.
        has_tags: Whether those are [tags](tags.md), of which an image has any number.
        text_embeddings: Float32, (classes, text dimensions), or None.
        text_aligned: Whether those share a space with the features.
    """

    def __init__(self, path: Path, earlier: Group | None = None, is_held: bool = False) -> None:
        """With `earlier`, it has the header, the class names and the texts of that record.

        It stays as it is now while another command replaces it. That cannot happen where it `is_held` for writing.
        """
        require_present("cache", path)
        pin = earlier.pin if earlier else None if is_held else Pin(path)
        if not is_cache(place := pin.place if pin else path, path):
            raise IconError(f"{path} is not an icon cache. Features in HDF5 or NPZ go through icon import.")
        # Before the checksum, which a later format may take otherwise.
        CACHE.checked_version(read_json(place / "zarr.json")["attributes"].get("version"), path)
        super().__init__(path, pin)
        self.attributes = earlier.attributes["root"] if earlier else self.attributes
        self._earlier = earlier
        self.version: int = self.attributes["version"]
        self.header = CacheHeader.among(CACHE.migrated(self.version, self.attributes)[0])
        self.description = self.header.settings
        self.dimensions = self.header.dimensions
        self.inner_dimensions = self.header.inner_dimensions
        self.has_tags = self.header.has_tags
        self.text_aligned = bool(self.description.text and self.description.text.aligned)
        self.images_folder = (path / folder).resolve() if (folder := self.header.images_folder) else None

    def without_inner(self) -> "Cache":
        """As if it had been extracted with `--no-inner`."""
        part = copy.copy(self)
        part.dimensions -= self.inner_dimensions
        part.inner_dimensions = 0
        if backbone := self.description.backbone:
            part.description = self.description.changed(backbone=backbone.changed(inner=()))
        return part

    @cached_property
    def class_names(self) -> list[str]:
        return list((self._earlier or self).column("class_names").tolist())

    @cached_property
    def text_embeddings(self) -> NDArray[np.float32] | None:
        return (self._earlier or self).optional("text_embeddings")

    @cached_property
    def backbone_update(self) -> Arrays:
        """Tensors. Empty unless the backbone was tuned."""
        import safetensors.torch  # only here, so that describing a cache does not wait for PyTorch

        if "update" in self.damaged_columns():
            raise IconError(f"The tuned backbone in {self.path} is damaged. Restore a copy, or delete the cache.")
        return safetensors.torch.load(self.column("update").tobytes()) if self.has("update") else {}

    @cached_property
    def _corrected(self) -> tuple[Corrections, dict[int, int]]:
        try:
            if not (group := self._group("corrections")):
                return {}, {}
            columns = [group.column(name).tolist() for name in CORRECTION_COLUMNS]
            pictures = group.column("picture").tolist() if group.has("picture") else []
        except Damaged as error:
            path = self.path / "corrections"
            raise IconError(f"{path} is damaged. Delete it, and give the files of --corrections again.") from error
        corrections = {Corrected(*images): label for *images, label in zip(*columns, strict=True)}
        return corrections, dict(zip(columns[0], pictures, strict=False))

    @property
    def corrections(self) -> Corrections:
        return self._corrected[0]

    @property
    def corrected_pictures(self) -> dict[int, int]:
        """From each corrected file's digest to that of its pixels."""
        return self._corrected[1]

    @property
    def identity(self) -> str:
        """Of the rows that it first had. It lasts through updates and moves."""
        return str(self.attributes.get("identity") or self._first_identity())

    def _first_identity(self) -> str:
        train = self.table("train")
        return digest(train.attributes["columns"]) if train.has("content") else train.fingerprint()

    @property
    def splits(self) -> tuple[str, ...]:
        return SPLITS if (self.place / UNLABELLED).exists() else TESTED

    @property
    def tables(self) -> tuple[str, ...]:
        """Its splits, and the images that are set aside, if there are any."""
        return (*self.splits, ASIDE) if (self.place / ASIDE).exists() else self.splits

    def set_aside(self) -> list[Aside]:
        if ASIDE not in self.tables:
            return []
        table = self.table(ASIDE)
        columns = (table.column(name).tolist() for name in ("split", "source_id", "reason", "label", "content"))
        return [Aside(*row) for row in zip(*columns, strict=True)]

    def views(self, split: str | None = None) -> list[str]:
        """The names of the groups of views, such as `views/test-rotation`."""
        found = (self.place / "views").glob(f"{split or '[a-z]*'}-*/zarr.json")
        return sorted(f"views/{metadata.parent.name}" for metadata in found)

    def table(self, name: str) -> FeatureTable:
        return FeatureTable(self.path / name, self.pin)

    def load(self, name: str) -> Rows:
        """The verified rows of `train`, `test`, `unlabelled` or a group of views."""
        if name == UNLABELLED and name not in self.splits:
            none = np.zeros(0, np.int64)
            labels = np.zeros((0, len(self.class_names)), np.int8) if self.has_tags else none
            return Rows(np.zeros((0, self.dimensions), np.float16), labels, none, self.class_names, none, none)
        table = self.table(name)
        features = table.read()
        kept = np.flatnonzero(~np.isnan(features[:, 0]))
        features = np.ascontiguousarray(features[slice(None) if len(kept) == table.rows else kept, : self.dimensions])
        features = with_even_parts(features, 0 if self.description.is_imported else self.inner_dimensions)
        columns = {key: table.column(key)[kept] for key in table.attributes["columns"]}
        if "source_row" in columns:
            split = name.removeprefix("views/").partition("-")[0]
            columns["source_id"] = self.table(split).column("source_id")[columns["source_row"]]
        return Rows(
            features,
            columns["labels"],
            kept,
            self.class_names,
            columns["source_id"],
            columns["content"] if "content" in columns else row_digests(features),
            self.images_folder,
            self.text_embeddings,
            columns["task"].tolist() if "task" in columns else None,
            dict(zip(table.attributes["factor_names"], np.transpose(columns.get("factors", [])), strict=True)),
            columns.get("source_row"),
            columns.get("tuned_on"),
            self.groups(name),
        )

    def groups(self, name: str) -> Indices | None:
        """As in the rows that `load` gives."""
        table = self.table(name)
        keys = filter(table.has, ("group", "copy_of"))
        linking = [np.delete(table.column(key), list(table.left_out())) for key in keys]
        return joined_sets(*linking) if linking and len(linking[0]) else None

    def test_digests(self) -> Indices:
        """It reads no label, and no feature unless the format has no digests."""
        with suppress(IconError):  # a run on validation rows needs no test split
            table = self.table("test")
            return table.column("content") if table.has("content") else row_digests(table.read())
        return np.zeros(0, np.int64)

    def fingerprint(self, names: Sequence[str] = TESTED) -> str:
        """Changes when the named tables' content does, and not when views are added."""
        return digest(self.attributes["columns"], self.text_aligned, [self.table(name).fingerprint() for name in names])

    def earlier(self, fingerprint: str) -> Group | None:
        """What it keeps of the state that had this fingerprint, so that the runs of that time still evaluate."""
        return self._group(f"earlier/{fingerprint}")

    def _group(self, name: str) -> Group | None:
        return Group(self.path / name, self.pin) if (self.place / name).exists() else None

    def as_it_was(self, fingerprint: str, splits: Sequence[str]) -> "Cache":
        """With the names and texts that it had under `fingerprint`, if its rows are still the same. Else as it is."""
        record = self.earlier(fingerprint)
        earlier = Cache(self.path, record) if record and "root" in record.attributes else self
        return earlier if earlier.fingerprint(splits) == fingerprint else self

    def describe(self, verify: bool = False) -> Json:
        """What `icon info --json` prints."""
        return self.summary(verify).as_json()

    def _class_counts(self) -> dict[str, int]:
        with suppress(Damaged):
            labels = np.delete((train := self.table("train")).column("labels"), list(train.left_out()), 0)
            counts = (labels == 1).sum(0) if self.has_tags else np.bincount(labels, minlength=len(self.class_names))
            return dict(zip(self.class_names, counts.tolist(), strict=True))
        return {}

    def summary(self, verify: bool = False) -> CacheSummary:
        """With `verify`, every stored value is read and checked."""
        damaged = self.damaged_columns() if verify else []
        tables = {}
        left_out = []
        for name in (*self.tables, *self.views()):
            table = self.table(name)
            if verify:
                damaged += [f"{name}/{column}" for column in table.damaged_columns()]
                damaged += [f"{name} chunk {chunk}" for chunk in table.damaged()]
            if (reasons := table.left_out()) and name in SPLITS and f"{name}/source_id" not in damaged:
                ids = table.column("source_id")
                left_out += [LeftOut(split=name, id=ids[row], reason=why) for row, why in reasons.items()]
            rows = table.rows - len(reasons)
            tables[name] = TableSummary(rows=rows, chunks=len(table.chunks), chunks_missing=len(table.missing()))
        complete = not any(table.chunks_missing for table in tables.values())
        tables.pop(ASIDE, None)
        aside = []
        with suppress(Damaged):  # which `verify` lists
            aside = [LeftOut.among(row._asdict()) for row in self.set_aside()]
        found: Json = {"set_aside": aside, "test_copies": sum(row.reason == TEST_COPY for row in aside)}
        found["class_counts"] = self._class_counts()
        found |= {"complete": complete, "tables": tables, "left_out": left_out, "damaged": damaged if verify else None}
        return CacheSummary.among(vars(self) | dict(self.header) | found | {"path": str(self.path)})
