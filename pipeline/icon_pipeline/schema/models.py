"""What a model file says of itself, and what the commands on a model print."""

from icon_core.learner import FeatureSpace
from icon_pipeline.schema.features import FeatureSource
from icon_pipeline.schema.frozen import Frozen
from icon_pipeline.schema.runs import ConfigValues, Stabilization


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


class Answer(Frozen):
    label: str
    probability: float


class Prediction(Frozen):
    path: str
    label: str | None
    probability: float | None
    top: list[Answer]
    novelty: float | None


class CheckedPrediction(Prediction):
    unknown: bool  # whether `--reject` marks it


class NoPrediction(Prediction):
    error: str  # why the image cannot be read


class Learned(Frozen):
    model: str
    added: dict[str, int]  # class name → images
    updated: dict[str, int]
    already_learned: bool
    classes: int
    state_bytes: int


class Exported(Frozen):
    model: str
    classes: int
    onnx: str | None
    onnx_max_difference: float | None
    bytes: int
