"""Reading a run's folder or a model's file, without PyTorch or the method's code."""

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.models.history import as_found
from icon_pipeline.runs.history import History, Tally
from icon_pipeline.schema.models import ModelHeader, ModelSummary
from icon_pipeline.schema.runs import AdaptationInRun, ConfigValues, Results, RunHeader
from icon_pipeline.storage.array_files import read_arrays, under
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import read_json
from icon_pipeline.storage.migrations import RUN, Arrays
from icon_pipeline.storage.presence import absent

RUNS = Path("runs")
LATEST = RUNS / "latest.txt"
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    header: ModelHeader
    tally: Tally
    arrays: Arrays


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
        self.path, self.checkpoint_path, self.log_path = path, path / CHECKPOINT, path / "log.jsonl"

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if not self.checkpoint_path.exists():
            raise IconError(f"{self.path} has not finished a task. Repeat its icon train command to resume it.")
        remedy = "Delete it and repeat the icon train command."
        header, arrays = read_arrays(self.checkpoint_path, remedy)
        if header.get("run") != self.checksum:
            raise IconError(f"{self.checkpoint_path} belongs to another run. {remedy}")
        return Checkpoint(ModelHeader.among(header), Tally(**header["tally"]), arrays)

    def history(self) -> History:
        recorded = {name: np.asarray(one) for name, one in under("record/", self.checkpoint.arrays).items()}
        return History(Tally(**asdict(self.checkpoint.tally)), recorded)

    def finished_history(self) -> History:
        history = self.history()
        if not history.finished:
            raise IconError(
                f"{self.path} stopped after task {history.steps_done} of {len(history.tally.totals)}. "
                "Repeat its icon train command to resume it."
            )
        return history

    def results(self) -> Results:
        history, model = self.finished_history(), self.checkpoint.header
        tally, counts = history.tally, history.counts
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
            forgetting=counts.forgetting,
            backward_transfer=counts.backward_transfer,
            calibration_error=history.calibration_error(),
            novelty_auroc=tally.novelty_aurocs,
            step_accuracies=counts.step_accuracies,
            accuracy_matrix=counts.accuracy_matrix,
            forgetting_by_task=counts.forgetting_by_task,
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
            teaching=model.source.teaching if model.source else None,
            adaptation=_adaptation_in_run(model, tally, bool(scenario.get("imbalance"))),
            config=self.config_as_written,
        )


def latest_run() -> Path:
    if not LATEST.is_file():
        raise IconError("No run has been trained from this folder. Run icon train, or name a run.")
    return Path(os.fsdecode(LATEST.read_bytes()))


def is_checkpoint(path: Path) -> bool:
    return path.name == CHECKPOINT and (path.parent / "run.json").exists()


def run_or_model(path: Path) -> Path:
    """A checkpoint stands for its run."""
    return path.parent if is_checkpoint(path) else path


def read_model(path: Path) -> tuple[ModelHeader, Arrays]:
    header, arrays = read_arrays(path, "Restore it from a copy, or export it again.")
    return ModelHeader.among(header), arrays


def summary_of(path: Path) -> ModelSummary:
    """Of an exported model or a run, finished or not."""
    path, results = run_or_model(path), None
    if path.is_dir():
        run = RunFolder(path)
        history, header, arrays = run.history(), run.checkpoint.header, run.checkpoint.arrays
        known, results = history.tally.classes_seen[history.steps_done - 1], run.results() if history.finished else None
    else:
        header, arrays = read_model(path)
        known = len(header.class_names)
    counts = dict(zip(header.class_names[:known], header.class_counts, strict=False))
    return ModelSummary(
        path=str(path),
        kind="run" if path.is_dir() else "model",
        method=header.method,
        settings=header.settings,
        classes=known + len(header.named_classes),
        class_counts=counts | dict.fromkeys(header.named_classes, 0),
        named_classes=header.named_classes,
        tasks_learned=header.tasks_learned,
        dimensions=header.space.dimensions,
        source=header.source,
        state_bytes=sum(one.nbytes for one in under("state/", arrays).values()),
        results=results,
        history=[as_found(step, path) for step in header.history],
    )


def _adaptation_in_run(model: ModelHeader, tally: Tally, is_thinned: bool) -> AdaptationInRun | None:
    adaptation = model.source and model.source.adaptation
    if not adaptation:
        return None
    if tally.task_names:  # such tasks may share classes
        later = tally.task_names[1:]
        saw_later = adaptation.task in later if adaptation.task is not None else bool(later)
    else:
        saw_later = any(model.class_names[c] in adaptation.classes for task in tally.task_classes[1:] for c in task)
    return AdaptationInRun(**dict(adaptation), continual=not saw_later, saw_dropped_rows=is_thinned)
