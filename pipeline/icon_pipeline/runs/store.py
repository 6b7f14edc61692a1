"""The run folder."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import torch

from icon_core.errors import IconError
from icon_core.learner import LogEntry, state_bytes
from icon_pipeline.cache.earlier import as_it_was
from icon_pipeline.cache.reader import Cache, is_cache
from icon_pipeline.config.keys import scenario_in
from icon_pipeline.environment.devices import timed_device
from icon_pipeline.models.history import as_found
from icon_pipeline.models.model import CHECKPOINT, Model, is_checkpoint, read_header
from icon_pipeline.runs.benchmarks import splits_read
from icon_pipeline.runs.history import History, Tally
from icon_pipeline.schema.models import ModelHeader, ModelSummary
from icon_pipeline.schema.runs import AdaptationInRun, ConfigValues, Recipe, Results, RunHeader
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import read_json, write_json
from icon_pipeline.storage.migrations import RUN, Tensors
from icon_pipeline.storage.tensor_files import prefixed, read_tensors, under, write_tensors

RUNS = Path("runs")
LATEST = RUNS / "latest.txt"


@dataclass(frozen=True)
class Checkpoint:
    header: ModelHeader
    tally: Tally
    tensors: Tensors


class Run:
    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file() or (stored := read_json(path / "run.json")).get("format") != RUN.name:
            raise IconError(f"There is no run at {path}. Make one with icon train.")
        self.version = RUN.checked_version(stored.get("version"), path)
        self.checksum = digest(stored.get("recipe"))
        if stored.get("checksum") != self.checksum:
            raise IconError(f"{path / 'run.json'} is damaged or was edited. Delete {path} and train again.")
        self.header = RunHeader.among(RUN.migrated(self.version, stored)[0])
        self.recipe = self.header.recipe
        self.config_as_written: ConfigValues = stored["recipe"]["config"]
        self.scenario = scenario_in(self.recipe.config)
        self.path, self.checkpoint_path, self.log_path = path, path / CHECKPOINT, path / "log.jsonl"

    @classmethod
    def create(cls, path: Path, recipe: Recipe, cache: Cache, device: torch.device) -> "Run":
        places = [str(cache.path.resolve())]
        with contextlib.suppress(ValueError):  # another drive has no relative path
            places.insert(0, os.path.relpath(cache.path.resolve(), path.resolve()))
        header = RunHeader(recipe=recipe, cache_paths=places, versions=_versions(), device=timed_device(device))
        write_json(path / "run.json", RUN.stamp | header.as_json() | {"checksum": digest(recipe.as_json())})
        return cls(path)

    def save(self, model: Model, history: History) -> None:
        """The model and the history go into one file, so that they are always of the same step."""
        header, tensors = model.packed()
        write_tensors(
            self.checkpoint_path,
            header.as_json() | {"tally": asdict(history.tally), "run": self.checksum},
            tensors | prefixed("record/", history.arrays),
        )
        self.__dict__.pop("_checkpoint", None)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        if not self.checkpoint_path.exists():
            raise IconError(f"{self.path} has not finished a task. Repeat its icon train command to resume it.")
        remedy = "Delete it and repeat the icon train command."
        header, tensors = read_tensors(self.checkpoint_path, remedy)
        if header.get("run") != self.checksum:
            raise IconError(f"{self.checkpoint_path} belongs to another run. {remedy}")
        return Checkpoint(ModelHeader.among(header), Tally(**header["tally"]), tensors)

    def history(self) -> History:
        return History(Tally(**asdict(self._checkpoint.tally)), under("record/", self._checkpoint.tensors))

    def finished_history(self) -> History:
        history = self.history()
        if not history.finished:
            raise IconError(
                f"{self.path} stopped after task {history.steps_done} of {len(history.tally.totals)}. "
                "Repeat its icon train command to resume it."
            )
        return history

    def model(self, device: torch.device) -> Model:
        return Model.unpacked(self._checkpoint.header, self._checkpoint.tensors, device)

    def results(self) -> Results:
        history, model = self.finished_history(), self._checkpoint.header
        tally, counts = history.tally, history.counts
        base, novel, harmonic = counts.base_and_novel if self.scenario.shots else (None, None, None)
        return Results(
            run=str(self.path),
            method=self.scenario.method,
            upper_bound=self.recipe.upper_bound,
            evaluated_on="validation" if self.scenario.validation else "test",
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
            adaptation=_adaptation_in_run(model, tally, bool(self.scenario.imbalance)),
            config=self.config_as_written,
        )

    def publish_results(self) -> None:
        """For those who read the folder without icon. An older release's file stays as it was."""
        if self.version == RUN.version or not (self.path / "results.json").exists():
            write_json(self.path / "results.json", self.results().as_json())

    def log(self) -> list[LogEntry]:
        """The log's entries, without a line that a crash cut short."""
        entries = []
        for line in self.log_path.read_bytes().splitlines() if self.log_path.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return entries

    def replace_log(self, entries: Iterable[LogEntry]) -> None:
        write_file(self.log_path, "".join(json.dumps(entry) + "\n" for entry in entries))

    def open_cache(self, path: Path | None = None) -> Cache:
        """The cache that the run was trained on, provided that it has not changed."""
        cache = self.find_cache(path)
        if not self.was_trained_on(cache):
            raise self.outdated_by(cache)
        return cache

    def outdated_by(self, cache: Cache) -> IconError:
        return IconError(f"{cache.path} has changed since {self.path} was trained. Train again, into another --out.")

    def was_trained_on(self, cache: Cache) -> bool:
        return cache.fingerprint(splits_read(self.scenario)) == self.recipe.cache_fingerprint

    def find_cache(self, path: Path | None = None) -> Cache:
        """With the class names and texts that the run was trained with, where those alone have changed."""
        places = [Path(os.path.normpath(self.path.resolve() / place)) for place in self.header.cache_paths]
        path = path or next((place for place in places if is_cache(place)), None)
        if path is None:
            raise IconError(f"The cache of {self.path} is no longer at {places[-1]}. Say where it is with --cache.")
        return as_it_was(Cache(path), self.recipe.cache_fingerprint, splits_read(self.scenario))

    def mark_latest(self) -> None:
        with contextlib.suppress(OSError):  # a convenience, which a read-only working folder can do without
            write_file(LATEST, os.fsencode(self.path))


def latest_run() -> Path:
    if not LATEST.is_file():
        raise IconError("No run has been trained from this folder. Run icon train, or name a run.")
    return Path(os.fsdecode(LATEST.read_bytes()))


def load_model(path: Path, device: torch.device) -> Model:
    """From an exported model or a finished run."""
    if is_checkpoint(path):
        path = path.parent
    if path.is_dir():
        run = Run(path)
        run.finished_history()
        return run.model(device)
    if not path.exists():
        raise IconError(f"There is no model or run at {path}.")
    return Model.load(path, device)


def summary_of(path: Path) -> ModelSummary:
    """Of an exported model or a run, finished or not."""
    path, results = path.parent if is_checkpoint(path) else path, None
    if path.is_dir():
        run = Run(path)
        history, (header, tensors) = run.history(), read_header(run.checkpoint_path)
        known, results = history.tally.classes_seen[history.steps_done - 1], run.results() if history.finished else None
    else:
        header, tensors = read_header(path)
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
        state_bytes=state_bytes(under("state/", tensors)),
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


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("icon-cl", "torch", "numpy", "FrEIA", "zarr"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
