"""Writing a run's folder, and opening its model and its cache."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from icon_core.errors import IconError
from icon_core.learner import LogEntry
from icon_pipeline.cache.earlier import as_it_was
from icon_pipeline.cache.reader import Cache, is_cache
from icon_pipeline.config.keys import scenario_in
from icon_pipeline.environment.devices import timed_device
from icon_pipeline.models.model import Model
from icon_pipeline.runs.benchmarks import splits_read
from icon_pipeline.runs.folder import LATEST, RunFolder, read_model, run_or_model
from icon_pipeline.runs.history import History
from icon_pipeline.schema.runs import Recipe, RunHeader
from icon_pipeline.storage.array_files import prefixed
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import write_json
from icon_pipeline.storage.migrations import RUN
from icon_pipeline.storage.presence import require_present
from icon_pipeline.storage.tensor_files import write_tensors


class Run(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.scenario = scenario_in(self.recipe.config)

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
            {**tensors, **prefixed("record/", history.arrays)},
        )
        self.__dict__.pop("checkpoint", None)

    def model(self, device: torch.device) -> Model:
        return Model.unpacked(self.checkpoint.header, self.checkpoint.arrays, device)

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


def load_model(path: Path, device: torch.device) -> Model:
    """From an exported model or a finished run."""
    path = run_or_model(path)
    if path.is_dir():
        run = Run(path)
        run.finished_history()
        return run.model(device)
    require_present("model or run", path)
    return Model.unpacked(*read_model(path), device)


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("icon-cl", "torch", "numpy", "FrEIA", "zarr"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
