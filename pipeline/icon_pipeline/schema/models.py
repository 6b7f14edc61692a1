"""What a model file says of itself, and what the commands on a model print."""

from typing import Literal, Self

from icon_core.space import FeatureSpace
from icon_pipeline.schema.features import FeatureSource
from icon_pipeline.schema.frozen import Frozen
from icon_pipeline.schema.runs import ConfigValues, Results, Stabilization


class Step(Frozen):
    """Of a model's life."""

    time: str  # ISO 8601, in UTC
    command: str
    images: int  # that it learned
    classes: list[str]  # that it changed
    earlier_model: str | None = None  # the file that holds the model as it was before


class StoredStep(Step):
    """Its `earlier_model` is relative to the model's folder."""

    earlier_checksum: str | None = None  # since that file may be deleted, and its name used again

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # an estimator copies its model at every call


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
    named_classes: list[str]  # known by their texts alone
    history: list[StoredStep]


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


class Doubt(Frozen):
    """Images of one label that the model took for another class, before it learned them."""

    label: str
    images: int
    taken_for: str
    paths: list[str]  # of those that it took for that


class Learned(Frozen):
    model: str
    added: dict[str, int]  # class name → images
    updated: dict[str, int]
    already_learned: bool
    repeated: int  # images that were learned before, and were passed over
    relabelled: list[Relabelled]  # those of them that now have another label
    outdated: dict[str, int]  # class name → images that the model had in it, and the cache has not
    relearned: dict[str, int]  # by `--sync`: class name → images
    named: list[str]
    doubts: list[Doubt]
    replaced: str | None  # where the model that was at `--out` is kept
    classes: int
    state_bytes: int


class Agreement(Frozen):
    """Of a graph with its model."""

    images: int
    same_label: int


class Exported(Frozen):
    model: str | None
    classes: int
    onnx: str | None
    onnx_max_difference: float | None
    onnx_images: str | None
    onnx_agreement: Agreement | None
    onnx_images_agreement: Agreement | None
    replaced: str | None
    bytes: int | None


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
    named_classes: list[str]
    tasks_learned: int
    dimensions: int
    source: FeatureSource | None
    state_bytes: int
    results: Results | None  # of a finished run
    history: list[Step]  # the oldest first
