"""What decides a run, and what comes of it."""

from typing import Any, Literal

from icon_core.metrics import Breakdown, Counts, ShiftBreakdown
from icon_pipeline.schema.assessments import ByClass
from icon_pipeline.schema.features import Adaptation, BackboneIdentity, Teaching
from icon_pipeline.schema.frozen import Frozen

ConfigValues = dict[str, Any]
"""Flat config keys. Which there are depends on the method."""

EvaluatedOn = Literal["test", "validation"]


class MethodCode(Frozen):
    revision: int
    plugin: str | None  # a digest of the source of a method that is not built in. Format 1 did not record it


class MapRecipe(Frozen):
    objective: str
    settings: ConfigValues
    first_task_only: bool
    views: str  # the fingerprint of those that it is fitted on


class Recipe(Frozen):
    """All that decides a run's result."""

    config: ConfigValues
    code: MethodCode
    upper_bound: bool
    cache_fingerprint: str
    backbone: BackboneIdentity | None
    stabilizer: MapRecipe | None


class RunHeader(Frozen):
    recipe: Recipe
    cache_paths: list[str]  # relative to the run, and absolute
    versions: dict[str, str]
    device: str


class Stabilization(Frozen):
    """What a feature map was fitted on, and the features' geometry without and with it."""

    objective: str
    tables: list[str]
    images: int
    views: int
    continual: bool
    before: dict[str, float]
    after: dict[str, float]


class AdaptationInRun(Adaptation):
    continual: bool  # whether no later task has any of its images
    saw_dropped_rows: bool  # that `imbalance` keeps from the learner


class Results(Frozen):
    """What `icon train` prints. Accuracies are in percent, and None where there are no test rows."""

    run: str
    method: str
    upper_bound: bool
    evaluated_on: EvaluatedOn
    avg_accuracy: float | None
    last_accuracy: float | None
    base_accuracy: float | None  # these three with `shots` alone
    novel_accuracy: float | None
    harmonic_accuracy: float | None
    forgetting: float
    backward_transfer: float
    calibration_error: float | None
    novelty_auroc: list[float | None]  # at each step, of the classes not yet seen
    step_accuracies: list[float | None]
    accuracy_matrix: list[list[float | None]]
    forgetting_by_task: list[float | None]
    counts: Counts
    state_bytes: int
    train_seconds: float
    alignment: list[dict[str, Any]]  # the log's entries of that stage
    class_order: list[str]
    class_order_indices: list[int]
    task_classes: list[list[str]]
    task_names: list[str] | None
    classes_seen: list[int]  # after each task
    stabilized: Stabilization | None
    teaching: Teaching | None
    adaptation: AdaptationInRun | None
    config: ConfigValues

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before quoting the figures."""
        caveats = []
        if self.upper_bound:
            caveats.append(f"{self.method} keeps or sees more than a continual learner may.")
        if self.evaluated_on == "validation":
            caveats.append("These figures are on validation rows, cut from the training split.")
        if self.stabilized and not self.stabilized.continual:
            caveats.append("The feature map saw images of later tasks, so this is not a continual result.")
        if untested := self.counts.totals.count(0):
            caveats.append(f"Tasks with no test rows are left out of the figures: {untested} here.")
        return caveats + self.feature_caveats

    @property
    def feature_caveats(self) -> list[str]:
        """Those that hold for every method on these features."""
        if self.adaptation and not self.adaptation.continual:
            return ["--adapt tuned the backbone on labelled images of later tasks, so this is not a continual result."]
        if self.adaptation and self.adaptation.saw_dropped_rows:
            return ["--adapt tuned the backbone before the classes were thinned, so it saw more of them than this."]
        if self.adaptation or not self.teaching or len(self.task_classes) == 1:
            return []
        return [f"The backbone saw unlabelled images of later tasks: --fast taught it on {self.teaching.images:,}."]


class Check(Frozen):
    rows: int
    differing: int  # rows that the stored model labels otherwise than training counted


class Evaluation(Results, ByClass):
    """What `icon evaluate` prints."""

    class_accuracies: dict[str, float | None]
    check: Check | None  # None if the cache no longer has the rows, so that the results are as they were stored
    factors: dict[str, ShiftBreakdown | Breakdown]
