"""A run's folder, and its results. Reading it needs neither PyTorch nor the method's code."""

import os
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_core.metrics import Counts, calibration_error
from icon_core.scenarios import Scenario
from icon_pipeline.description import Adaptation, BackboneIdentity, Distillation, EncoderDescription
from icon_pipeline.digests import digest
from icon_pipeline.io import Json, absent, read_json
from icon_pipeline.migrations import RUN, Arrays
from icon_pipeline.model import records
from icon_pipeline.records import ConfigValues, Frozen
from icon_pipeline.tensor_files import read_arrays, under

EvaluatedOn = Literal["test", "validation"]
OF_THE_COUNTS = "forgetting", "backward_transfer", "step_accuracies", "accuracy_matrix", "forgetting_by_task"
RUNS = Path("runs")
LATEST = RUNS / "latest.txt"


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
    stabilized: records.Stabilization | None
    teaching: Distillation | None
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
        return [f"The backbone saw unlabelled images of later tasks: --fast tuned it on {self.teaching.images:,}."]


class ModelSummary(Frozen):
    path: str
    kind: Literal["model", "run"]
    method: str
    settings: ConfigValues
    classes: int
    class_counts: dict[str, int | None]  # None where an older file has no record
    named_classes: list[str]
    tasks_learned: int
    dimensions: int
    source: EncoderDescription | None
    state_bytes: int
    results: Results | None  # of a finished run
    history: list[records.Step]  # the oldest first
    costs: records.Costs
    has_tags: bool


@dataclass
class Tally:
    class_order: list[int]
    classes_seen: list[int]
    task_names: list[str] | None
    totals: list[int]
    correct: list[list[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    state_bytes: int = 0
    alignment: list[Json] = field(default_factory=list)
    novelty_aurocs: list[float | None] = field(default_factory=list)
    main_classes: list[list[int]] | None = None
    tags: Json | None = None  # all the results, of a run on tags

    @classmethod
    def of(cls, scenario: Scenario, task_names: list[str] | None) -> "Tally":
        totals = [len(rows) for rows in scenario.test_rows]
        return cls(scenario.class_order, scenario.classes_seen, task_names, totals, main_classes=scenario.main_classes)

    @property
    def task_classes(self) -> list[list[int]]:
        """The positions of each task's new classes, or in a blurry stream of its main ones."""
        return self.main_classes or [list(range(*span)) for span in pairwise([0, *self.classes_seen])]


@dataclass
class History:
    tally: Tally
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def steps_done(self) -> int:
        return len(self.tally.correct)

    @property
    def finished(self) -> bool:
        return self.steps_done == len(self.tally.totals)

    @property
    def counts(self) -> Counts:
        return Counts(self.tally.correct, self.tally.totals)

    def hits(self) -> list[NDArray[np.bool_]]:
        """For each step, which of the rows tested were right."""
        tested = [sum(self.tally.totals[: len(tasks)]) for tasks in self.tally.correct]
        return [np.unpackbits(self.arrays[f"hits/{step}"], count=rows).astype(bool) for step, rows in enumerate(tested)]

    def calibration_error(self) -> float | None:
        confidences = self.arrays["confidences"].astype(np.float64)
        return calibration_error(confidences, self.hits()[-1]) if len(confidences) else None


class RunFolder:
    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file() or (stored := read_json(path / "run.json")).get("format") != RUN.name:
            raise absent("run", path)
        self.version = RUN.checked_version(stored.get("version"), path)
        self.checksum = digest(stored.get("recipe"))
        if stored.get("checksum") != self.checksum:
            raise IconError(f"{path / 'run.json'} is damaged or was edited. Delete {path} and train again.")
        self.header = RunHeader.among(RUN.migrated(self.version, stored)[0])
        self.recipe = self.header.recipe
        self.config_as_written: ConfigValues = stored["recipe"]["config"]
        self.path = path
        self.checkpoint_path = path / records.CHECKPOINT
        self.log_path = path / "log.jsonl"

    @cached_property
    def checkpoint(self) -> tuple[records.ModelHeader, Json, Arrays]:
        """The model's header, the tally, and the arrays of both."""
        if not self.checkpoint_path.exists():
            raise IconError(f"{self.path} has not finished a task. Repeat its icon train command to resume it.")
        remedy = "Delete it and repeat the icon train command."
        header, arrays = read_arrays(self.checkpoint_path, remedy)
        if header.get("run") != self.checksum:
            raise IconError(f"{self.checkpoint_path} belongs to another run. {remedy}")
        return records.ModelHeader.among(header), header["tally"], arrays

    def history(self) -> History:
        _, tally, arrays = self.checkpoint
        recorded = {name: np.asarray(one) for name, one in under("record/", arrays).items()}
        return History(Tally(**deepcopy(tally)), recorded)

    def finished_history(self) -> History:
        history = self.history()
        if not history.finished:
            where = f"after task {history.steps_done} of {len(history.tally.totals)}"
            raise IconError(f"{self.path} stopped {where}. Repeat its icon train command to resume it.")
        return history

    def labels_and_predictions(self) -> list[list[str]]:
        """Of the rows that the last step was tested on."""
        arrays = self.history().arrays
        names = self.checkpoint[0].class_names
        return [[names[label] for label in arrays[key]] for key in ("labels", "predictions")]

    def results(self) -> Results:
        history = self.finished_history()
        model = self.checkpoint[0]
        tally = history.tally
        counts = history.counts
        scenario = {key: value for key, value in self.recipe.config.items() if key not in model.settings}
        base, novel, harmonic = counts.base_and_novel if scenario.get("shots") else (None, None, None)
        return Results(
            run=str(self.path),
            method=model.method,
            upper_bound=self.recipe.upper_bound,
            evaluated_on="validation" if scenario.get("validation") else "test",
            avg_accuracy=counts.average,
            last_accuracy=counts.last,
            base_accuracy=base,
            novel_accuracy=novel,
            harmonic_accuracy=harmonic,
            **{name: getattr(counts, name) for name in OF_THE_COUNTS},
            calibration_error=history.calibration_error(),
            novelty_auroc=tally.novelty_aurocs,
            counts=counts,
            state_bytes=tally.state_bytes,
            train_seconds=sum(tally.seconds),
            alignment=tally.alignment,
            class_order=model.class_names,
            class_order_indices=tally.class_order,
            task_classes=[[model.class_names[position] for position in task] for task in tally.task_classes],
            task_names=tally.task_names,
            classes_seen=tally.classes_seen,
            stabilized=model.stabilized,
            teaching=model.source.distilled if model.source else None,
            adaptation=_adaptation_in_run(model, tally, bool(scenario.get("imbalance"))),
            config=self.config_as_written,
        )


def latest_run() -> Path:
    if not LATEST.is_file():
        raise IconError("No run has been trained from this folder. Run icon train, or name a run.")
    return Path(os.fsdecode(LATEST.read_bytes()))


def run_or_model(path: Path) -> Path:
    return path.parent if records.is_checkpoint(path) else path


def summary_of(path: Path) -> ModelSummary:
    """Of an exported model or a run, finished or not."""
    path = run_or_model(path)
    results = None
    if path.is_dir():
        run = RunFolder(path)
        history = run.history()
        header, _, arrays = run.checkpoint
        known = history.tally.classes_seen[history.steps_done - 1]
        results = run.results() if history.finished and not header.has_tags else None
    else:
        header, arrays = records.read_model(path)
        known = len(header.class_names)
    counts = dict(zip(header.class_names[:known], header.class_counts, strict=False))
    found = {
        "path": str(path),
        "kind": "run" if path.is_dir() else "model",
        "classes": known + len(header.named_classes),
        "class_counts": counts | dict.fromkeys(header.named_classes, 0),
        "state_bytes": sum(one.nbytes for one in under("state/", arrays).values()),
        "history": [records.as_found(step, path) for step in header.history],
    }
    return ModelSummary.among(dict(header) | found | {"dimensions": header.space.dimensions, "results": results})


def _adaptation_in_run(model: records.ModelHeader, tally: Tally, is_thinned: bool) -> AdaptationInRun | None:
    adaptation = model.source and model.source.adapted
    if not adaptation:
        return None
    if tally.task_names:  # such tasks may share classes
        later = tally.task_names[1:]
        saw_later = adaptation.task in later if adaptation.task is not None else bool(later)
    else:
        saw_later = any(model.class_names[c] in adaptation.classes for task in tally.task_classes[1:] for c in task)
    return AdaptationInRun(**dict(adaptation), continual=not saw_later, saw_dropped_rows=is_thinned)
