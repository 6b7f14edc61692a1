"""What a cache says of itself."""

from icon_pipeline.schema.features import Adaptation, Encoding, Fidelity, Teaching
from icon_pipeline.schema.frozen import Frozen


class DatasetIdentity(Frozen):
    fingerprint: str
    per_class: int | None = None


class CacheSettings(Encoding):
    """All that decides a cache's content."""

    dataset: DatasetIdentity


class DrawnSplit(Frozen):
    """Of a dataset that came without a test split."""

    test_share: float
    seed: int
    group: str | None = None  # the column whose rows of one value stay on one side


class CacheHeader(Frozen):
    settings: CacheSettings
    classes: int
    dimensions: int
    inner_dimensions: int = 0  # the last ones, which come from inner blocks
    weights_file: str | None
    exemplars: int | None = None  # the memory size that the benchmark's protocol sets
    batch_size: int | None = None
    fidelity: Fidelity | None = None  # of a reduced precision or of merged tokens, to fp32
    jpeg_fidelity: Fidelity | None = None  # of large JPEGs that are decoded at a reduced size, to whole ones
    own_size_fidelity: Fidelity | None = None  # of an untuned backbone far from its own image size
    tuning: tuple[str, ...] = ()  # the recipes that were asked for
    teaching: Teaching | None = None
    adaptation: Adaptation | None = None
    drawn_split: DrawnSplit | None = None
    images_folder: str | None = None  # which the rows' ids are under, relative to the cache
    unlabelled_folder: str | None = None  # that of `--unlabelled`, likewise


class Changes(Frozen):
    """How a dataset differs from what its cache held, in images."""

    added: int
    removed: int
    edited: int
    renamed: int
    relabelled: int
    classes_added: list[str]
    classes_removed: list[str]


class TableSummary(Frozen):
    rows: int
    chunks: int
    chunks_missing: int


class LeftOut(Frozen):
    split: str
    id: str
    reason: str


class CacheSummary(CacheHeader):
    """What `icon info` prints."""

    path: str
    version: int
    complete: bool
    text_aligned: bool
    tables: dict[str, TableSummary]
    left_out: list[LeftOut]
    damaged: list[str] | None  # None unless every value was read and checked
