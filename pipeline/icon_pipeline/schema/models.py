"""What a model file says of itself, and what the commands on a model print."""

from typing import Literal

from icon_core.learner import FeatureSpace
from icon_pipeline.schema.features import FeatureSource
from icon_pipeline.schema.frozen import Frozen
from icon_pipeline.schema.runs import ConfigValues, Results, Stabilization


class ModelHeader(Frozen):
    method: str
    settings: ConfigValues
    space: FeatureSpace
    seed: int
    tasks_learned: int
    class_names: list[str]
    source: FeatureSource | None
    lessons: list[str]
    stabilized: Stabilization | None
    label_type: str
    feature_names: list[str] | None
    class_counts: list[int | None]


class Answer(Frozen):
    label: str
    probability: float


class Prediction(Frozen):
    path: str | None  # None for an image that was given in memory
    label: str | None
    probability: float | None
    top: list[Answer]
    novelty: float | None


class CheckedPrediction(Prediction):
    unknown: bool  # whether `--reject` marks it


class NoPrediction(Prediction):
    error: str  # why the image cannot be read


class Relabelled(Frozen):
    path: str
    label: str
    learned_as: str


class Learned(Frozen):
    model: str
    added: dict[str, int]  # class name → images
    updated: dict[str, int]
    already_learned: bool
    repeated: int  # images that were learned before, and were passed over
    relabelled: list[Relabelled]  # those of them that now have another label
    replaced: str | None  # where the model that was at `--out` is kept
    classes: int
    state_bytes: int


class Exported(Frozen):
    model: str
    classes: int
    onnx: str | None
    onnx_max_difference: float | None
    onnx_images: str | None
    replaced: str | None
    bytes: int


class Changed(Frozen):
    """What `icon edit` and `icon merge` print."""

    model: str
    classes: int
    class_counts: dict[str, int | None]
    replaced: str | None


class ModelSummary(Frozen):
    """What `icon info` prints of a model or a run."""

    path: str
    kind: Literal["model", "run"]
    method: str
    settings: ConfigValues
    classes: int
    class_counts: dict[str, int | None]  # None where an older file has no record
    tasks_learned: int
    dimensions: int
    source: FeatureSource | None
    state_bytes: int
    results: Results | None  # of a finished run
