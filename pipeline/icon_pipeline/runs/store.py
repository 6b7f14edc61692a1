"""Where a run is kept, what makes two runs the same one, and opening a run's model and its cache."""

import glob
import json
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from icon_core.errors import IconError, some
from icon_core.learner import LogEntry
from icon_core.methods import method_named
from icon_pipeline.cache.reader import Cache, is_cache
from icon_pipeline.description import conflicts
from icon_pipeline.devices import CPU, device_name
from icon_pipeline.digests import digest
from icon_pipeline.environment import warn
from icon_pipeline.io import is_vacant, relative_to, require_present, write_file, write_json
from icon_pipeline.migrations import RUN
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import read_model
from icon_pipeline.model.state import Whereabouts
from icon_pipeline.model.tags import unpacked
from icon_pipeline.options import plugin_digest
from icon_pipeline.runs.config import Config, scenario_in, splits_read
from icon_pipeline.runs.folder import LATEST, History, MapRecipe, MethodCode, Recipe, RunFolder, RunHeader, run_or_model
from icon_pipeline.tensor_files import prefixed, write_tensors


class Run(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.scenario = scenario_in(self.recipe.config)

    @classmethod
    def create(cls, path: Path, recipe: Recipe, cache: Cache, device: torch.device) -> "Run":
        places = list(filter(None, (relative_to(path, cache.path), str(cache.path.resolve()))))
        header = RunHeader(recipe=recipe, cache_paths=places, versions=_versions(), device=device_name(device, True))
        write_json(path / "run.json", RUN.stamp | header.as_json() | {"checksum": digest(recipe.as_json())})
        return cls(path)

    def save(self, model: Model, history: History) -> None:
        """The model and the history go into one file, so that they are always of the same step."""
        header, tensors = model.packed()
        whole = header.as_json() | {"tally": asdict(history.tally), "run": self.checksum}
        write_tensors(self.checkpoint_path, whole, tensors | prefixed("record/", history.arrays))
        self.__dict__.pop("checkpoint", None)

    def model(self, device: torch.device) -> Model:
        header, _, arrays = self.checkpoint
        return unpacked(header, arrays, device)

    def publish_results(self) -> None:
        """For those who read the folder without icon. An older release's file stays as it was."""
        if self.version == RUN.version or not (self.path / "results.json").exists():
            write_json(self.path / "results.json", self.results().as_json())

    def log(self) -> list[LogEntry]:
        """The log's entries, without a line that a crash cut short."""
        entries = []
        for line in self.log_path.read_bytes().splitlines() if self.log_path.exists() else ():
            with suppress(ValueError):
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
        return Cache(path).as_it_was(self.recipe.cache_fingerprint, splits_read(self.scenario))

    def mark_latest(self) -> None:
        with suppress(OSError):  # a convenience, which a read-only working folder can do without
            write_file(LATEST, os.fsencode(self.path))


def load_model(path: Path, device: torch.device = CPU, backbone_is_at: Whereabouts = (None, None)) -> Model:
    require_present("model or run", path := run_or_model(path))
    if path.is_dir():
        (run := Run(path)).finished_history()
    model = run.model(device) if path.is_dir() else unpacked(*read_model(path), device)
    model.backbone_is_at = backbone_is_at
    return model


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("icon-cl", "torch", "numpy", "FrEIA", "zarr"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def code_of(method: str) -> MethodCode:
    return MethodCode(revision=method_named(method).revision, plugin=plugin_digest(method))


def recipe_of(cache: Cache, config: Config, stabilizer: MapRecipe | None = None) -> Recipe:
    return Recipe(
        config=config.flat(),
        code=code_of(config.scenario.method),
        upper_bound=method_named(config.scenario.method).upper_bound,
        cache_fingerprint=cache.fingerprint(splits_read(config.scenario)),
        backbone=cache.description.backbone,
        stabilizer=stabilizer,
    )


def default_folder(runs: Path, cache: Cache, recipe: Recipe) -> Path:
    """Named by the recipe, unless a folder of another name already holds that."""
    prefix = f"{cache.path.resolve().stem}-{recipe.config['method']}-"
    named = runs / (prefix + digest(recipe.as_json())[:8])
    for folder in () if named.exists() else sorted(runs.glob(glob.escape(prefix) + "*")):
        with suppress(IconError):
            if not _conflicts(RunFolder(folder).recipe, recipe):
                return folder
    return named


def existing_run(out: Path, recipe: Recipe) -> Run | None:
    """The run of this recipe at `out`, or None if the place is free. Anything else there is left alone."""
    if is_vacant(out):
        return None
    if not (out / "run.json").is_file():
        raise IconError(f"{out} exists and is not an icon run. Choose another --out.")
    run = Run(out)
    stored = run.recipe
    if stored.cache_fingerprint != recipe.cache_fingerprint and stored.config == recipe.config:
        raise IconError(f"The cache has changed since {out} was trained, or is another one. Choose another --out.")
    if changed := _conflicts(stored, recipe.changed(code=stored.code)):
        keys = [f"--set={key}={json.dumps(own)}" for key, own in stored.config.items() if recipe.config.get(key) != own]
        remedy = f", or go on with that run by {shlex.join(keys)}" if keys else ""
        raise IconError(f"{out} holds a run with other settings ({some(changed, 4)}).\nChoose another --out{remedy}.")
    if stored.code.plugin and stored.code != recipe.code:
        raise IconError(f"The code of {run.scenario.method} was edited after {out} was trained. Choose another --out.")
    # An upgrade of icon never locks a user out of the run that they name.
    warn_of_other_code(run)
    return run


def warn_of_other_code(run: Run) -> None:
    method = run.scenario.method
    if run.recipe.code != code_of(method):
        warn(f"{run.path} may not be what today's code of {method} gives. For that, train into another --out.")


def _conflicts(stored: Recipe, wanted: Recipe) -> list[str]:
    if stored.backbone and wanted.backbone and not conflicts(stored.backbone, wanted.backbone):
        wanted = wanted.changed(backbone=stored.backbone)
    return stored.differences(wanted)
