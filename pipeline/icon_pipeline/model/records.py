"""What a model's file says of itself. Reading that needs no PyTorch."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from icon_core.space import FeatureSpace
from icon_pipeline.description import EncoderDescription
from icon_pipeline.io import as_text
from icon_pipeline.migrations import Arrays
from icon_pipeline.records import ConfigValues, Frozen
from icon_pipeline.tensor_files import read_arrays, stored_metadata

CHECKPOINT = "checkpoint.safetensors"
ANY_OTHER = ""
Costs = dict[str, dict[str, float]]
"""By the true class, and then by the label that is given. A mistake that is not listed costs 1."""


class Source(Frozen):
    """Where images came from. Only a cache has a place, and only its images are withdrawn by a sync."""

    name: str = ""  # a cache's identity
    place: str = ""  # a digest of its path


UNKNOWN = Source(name="unknown")
"""Of an older model's images, and of rows that were given in Python."""


class StoredShare(Frozen):
    source: Source
    serial: int
    images: int  # that have a digest
    is_whole: bool
    is_exact: bool


class Stabilization(Frozen):
    """What a feature map was fitted on, and the features' geometry without and with it."""

    objective: str
    tables: list[str]
    images: int
    views: int
    continual: bool
    before: dict[str, float]
    after: dict[str, float]


class Step(Frozen):
    time: str  # ISO 8601, in UTC
    command: str
    images: int  # that it learned
    classes: list[str]  # that it changed
    earlier_model: str | None = None  # the file that holds the model as it was before


class StoredStep(Step):
    """Its `earlier_model` is relative to the model's folder."""

    earlier_checksum: str | None = None  # since that file may be deleted, and its name used again

    def with_names(self, changes: Mapping[str, str | None]) -> Self:
        return self.changed(classes=[changes.get(name, name) or "(forgotten)" for name in self.classes])

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # an estimator copies its model at every call


class ModelHeader(Frozen):
    method: str
    settings: ConfigValues
    space: FeatureSpace
    seed: int
    tasks_learned: int
    class_names: list[str]
    source: EncoderDescription | None
    batches: list[str]  # these three are the ledger's
    shares: list[StoredShare]
    edits: dict[str, str]
    stabilized: Stabilization | None
    label_type: str
    feature_names: list[str] | None
    class_counts: list[int | None]
    named_classes: list[str]  # known by their texts alone
    text_scale: tuple[float, float] | None = None  # the mean and the deviation of an image's cosine to its class's text
    history: list[StoredStep]
    costs: Costs = Field(default_factory=dict)
    has_tags: bool = False


def step_now(command: str, images: int = 0, classes: Iterable[str] = ()) -> StoredStep:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return StoredStep(time=time, command=command, images=images, classes=list(classes))


def as_found(step: StoredStep, model: Path) -> Step:
    """It names the earlier model only while that file still holds it."""
    earlier = Path(os.path.normpath(model.parent / (step.earlier_model or "")))
    is_there = step.earlier_checksum is not None and stored_metadata(earlier).get("checksum") == step.earlier_checksum
    return Step.among(dict(step) | {"earlier_model": as_text(str(earlier)) if is_there else None})


def is_checkpoint(path: Path) -> bool:
    return path.name == CHECKPOINT and (path.parent / "run.json").exists()


def read_model(path: Path) -> tuple[ModelHeader, Arrays]:
    header, arrays = read_arrays(path, "Restore it from a copy, or export it again.")
    return ModelHeader.among(header), arrays
