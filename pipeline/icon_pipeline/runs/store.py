"""The run folder."""

import contextlib
import json
import os
from dataclasses import asdict
from functools import cached_property
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.cache.reader import Cache, is_cache
from icon_pipeline.files import Json, check_version, digest, read_json, write_file, write_json
from icon_pipeline.models.model import Model
from icon_pipeline.runs.benchmarks import splits_read
from icon_pipeline.runs.config import ScenarioConfig
from icon_pipeline.runs.record import Record, Tally
from icon_pipeline.tensor_files import read_tensors, under, write_tensors

FORMAT, VERSION = "icon-run", 1
CHECKPOINT = "checkpoint.safetensors"
RUNS = Path("runs")
LATEST = RUNS / "latest.txt"


class Run:
    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file() or (info := read_json(path / "run.json")).get("format") != FORMAT:
            raise IconError(f"There is no run at {path}. Make one with icon train.")
        check_version(info.get("version"), VERSION, path)
        if info.get("checksum") != digest(info.get("recipe")):
            raise IconError(f"{path / 'run.json'} is damaged or was edited. Delete {path} and train again.")
        self.path, self.info = path, info
        self.recipe: Json = info["recipe"]  # all that decides the result
        self.config: Json = self.recipe["config"]
        self.scenario = ScenarioConfig(**{k: v for k, v in self.config.items() if k in ScenarioConfig.model_fields})
        self.checkpoint_path, self.log_path = path / CHECKPOINT, path / "log.jsonl"

    @classmethod
    def create(cls, path: Path, recipe: Json, cache: Cache, device: torch.device) -> "Run":
        places = [str(cache.path.resolve())]
        with contextlib.suppress(ValueError):  # another drive has no relative path
            places.insert(0, os.path.relpath(cache.path.resolve(), path.resolve()))
        info = {
            "format": FORMAT,
            "version": VERSION,
            "recipe": recipe,
            "checksum": digest(recipe),
            "cache_paths": places,
            "versions": _versions(),
            "device": torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"cpu, {torch.get_num_threads()} threads",
        }
        write_json(path / "run.json", info)
        return cls(path)

    def save(self, model: Model, record: Record) -> None:
        """The model and the record go into one file, so that they are always of the same step."""
        header, tensors = model.packed()
        arrays = {f"record/{name}": values for name, values in record.arrays.items()}
        write_tensors(
            self.checkpoint_path,
            header | {"tally": asdict(record.tally), "run": self.info["checksum"]},
            tensors | arrays,
        )
        self.__dict__.pop("_checkpoint", None)

    @cached_property
    def _checkpoint(self) -> tuple[Json, dict[str, Tensor]]:
        if not self.checkpoint_path.exists():
            raise IconError(f"{self.path} has not finished a task. Repeat its icon train command to resume it.")
        remedy = "Delete it and repeat the icon train command."
        header, tensors = read_tensors(self.checkpoint_path, remedy)
        if header.get("run") != self.info["checksum"]:
            raise IconError(f"{self.checkpoint_path} belongs to another run. {remedy}")
        return header, tensors

    def record(self) -> Record:
        header, tensors = self._checkpoint
        return Record(Tally(**header["tally"]), under("record/", tensors))

    def finished_record(self) -> Record:
        record = self.record()
        if not record.finished:
            raise IconError(
                f"{self.path} stopped after task {record.steps_done} of {len(record.tally.totals)}. "
                "Repeat its icon train command to resume it."
            )
        return record

    def model(self, device: torch.device) -> Model:
        return Model.unpacked(*self._checkpoint, device)

    def results(self) -> Json:
        record, header = self.finished_record(), self._checkpoint[0]
        names, ends = header["class_names"], record.tally.classes_seen
        return {
            "run": str(self.path),
            "method": self.scenario.method,
            "upper_bound": self.recipe["upper_bound"],
            "evaluated_on": "validation" if self.scenario.validation else "test",
            **record.metrics(),
            "class_order": names,
            "class_order_indices": record.tally.class_order,
            "task_classes": [names[start:end] for start, end in zip([0, *ends], ends, strict=False)],
            "task_names": record.tally.task_names,
            "stabilized": header["stabilized"],
            "config": self.config,
        }

    def log(self) -> list[Json]:
        """The log's entries, without a line that a crash cut short."""
        entries = []
        for line in self.log_path.read_bytes().splitlines() if self.log_path.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return entries

    def open_cache(self, path: Path | None = None) -> Cache:
        """The cache that the run was trained on, provided that it has not changed."""
        places = [Path(os.path.normpath(self.path.resolve() / place)) for place in self.info["cache_paths"]]
        path = path or next((place for place in places if is_cache(place)), None)
        if path is None:
            raise IconError(f"The cache of {self.path} is no longer at {places[-1]}. Say where it is with --cache.")
        cache = Cache(path)
        if cache.fingerprint(splits_read(self.scenario)) != self.recipe["cache_fingerprint"]:
            raise IconError(f"{path} has changed since {self.path} was trained on it. Train again, into another --out.")
        return cache

    def mark_latest(self) -> None:
        with contextlib.suppress(OSError):  # a convenience, which a read-only working folder can do without
            write_file(LATEST, os.fsencode(self.path))


def latest_run() -> Path:
    if not LATEST.is_file():
        raise IconError("No run has been trained from this folder. Run icon train, or name a run.")
    return Path(os.fsdecode(LATEST.read_bytes()))


def load_model(path: Path, device: torch.device) -> Model:
    """From an exported model or a finished run."""
    if path.name == CHECKPOINT and (path.parent / "run.json").exists():
        path = path.parent
    if path.is_dir():
        run = Run(path)
        run.finished_record()
        return run.model(device)
    if not path.exists():
        raise IconError(f"There is no model or run at {path}.")
    return Model.unpacked(*read_tensors(path, "Restore it from a copy, or export it again."), device)


def _versions() -> Json:
    versions = {}
    for name in ("icon-cl", "torch", "numpy", "FrEIA", "zarr"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
