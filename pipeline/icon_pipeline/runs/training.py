"""`icon train`: a scenario, with a checkpoint after each task."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from icon_core.classifier import Classifier
from icon_core.errors import Diverged, IconError
from icon_core.learner import State
from icon_core.loop import evaluate, run_tasks
from icon_core.methods import method_named
from icon_core.stability.maps import FeatureMap
from icon_pipeline.cache.reader import Cache
from icon_pipeline.extras import require
from icon_pipeline.files import Json, differences, digest, is_vacant, sole_writer, write_json
from icon_pipeline.models.model import Model
from icon_pipeline.progress import note, progress
from icon_pipeline.runs.benchmarks import CachedBenchmark, feature_space, load_benchmark, splits_read
from icon_pipeline.runs.config import Config
from icon_pipeline.runs.logs import Board, Log
from icon_pipeline.runs.record import Record, Tally
from icon_pipeline.runs.store import RUNS, Run


@dataclass(frozen=True)
class Stabilizer:
    """A fitted feature map, to put before the learner."""

    recipe: Json
    feature_map: FeatureMap
    summary: Json
    final_state: State | None  # where the learner is to stay as it was


def train(
    cache: Cache,
    config: Config,
    device: torch.device,
    out: Path | None = None,
    *,
    runs: Path = RUNS,
    as_latest: bool = False,
    tensorboard: bool = False,
    stabilizer: Stabilizer | None = None,
    share_of_tasks: float = 1.0,
    shared: dict[Any, Any] | None = None,
) -> Run:
    """Starts, resumes or reuses a run. With no `out` it goes under `runs`, in a folder named by its recipe."""
    if tensorboard:
        require("tensorboard", "--tensorboard")
    recipe = {
        "config": config.flat(),
        "upper_bound": method_named(config.scenario.method).upper_bound,
        "cache_fingerprint": cache.fingerprint(splits_read(config.scenario)),
        "backbone": cache.settings["backbone"],
        "stabilizer": stabilizer and stabilizer.recipe,
    }
    out = out or runs / f"{cache.path.resolve().stem}-{config.scenario.method}-{digest(recipe)[:8]}"
    with sole_writer(out):
        run = _existing_run(out, recipe)
        record = run.record() if run and run.checkpoint_path.exists() else None
        if (
            run is None
            or record is None
            or record.steps_done < steps_in_share(len(record.tally.totals), share_of_tasks)
        ):
            benchmark = _benchmark(cache, config, device, shared)
            model = run.model(device) if run and record else _new_model(cache, config, benchmark, stabilizer, device)
            run = run or Run.create(out, recipe, cache, device)
            if as_latest:  # already now, so that after a failure `icon evaluate` does not show an older run
                run.mark_latest()
            scenario = benchmark.scenario
            totals = [len(rows) for rows in scenario.test_rows]
            record = record or Record(Tally(scenario.class_order, scenario.classes_seen, benchmark.task_names, totals))
            with _board(run, record.steps_done, tensorboard) as show:
                _learn(
                    run,
                    model,
                    record,
                    benchmark,
                    stabilizer,
                    steps_in_share(len(totals), share_of_tasks),
                    shared,
                    show,
                )
        else:
            with _board(run, record.steps_done, tensorboard):
                pass
        if record.finished:
            write_json(out / "results.json", run.results())
    if as_latest:
        run.mark_latest()
    return run


def steps_in_share(tasks: int, share: float) -> int:
    return max(1, round(share * tasks))


def _existing_run(out: Path, recipe: Json) -> Run | None:
    if is_vacant(out):
        return None
    if not (out / "run.json").is_file():
        raise IconError(f"{out} exists and is not an icon run. Choose another --out.")
    run = Run(out)
    if run.recipe["cache_fingerprint"] != recipe["cache_fingerprint"] and run.config == recipe["config"]:
        raise IconError(f"The cache has changed since {out} was trained, or is another one. Choose another --out.")
    if changed := differences(run.recipe, recipe):
        raise IconError(f"{out} holds a run with other settings ({'; '.join(changed[:4])}). Choose another --out.")
    return run


def _benchmark(cache: Cache, config: Config, device: torch.device, shared: dict[Any, Any] | None) -> CachedBenchmark:
    if shared is None:
        return load_benchmark(cache, config.scenario, device)
    if shared.get("scenario") != config.scenario:
        shared.clear()
        shared.update(scenario=config.scenario, benchmark=load_benchmark(cache, config.scenario, device))
    benchmark: CachedBenchmark = shared["benchmark"]
    return benchmark


def _new_model(
    cache: Cache,
    config: Config,
    benchmark: CachedBenchmark,
    stabilizer: Stabilizer | None,
    device: torch.device,
) -> Model:
    space = feature_space(cache)
    if stabilizer and not stabilizer.feature_map.inference_only:
        space = replace(space, text_aligned=False)  # the map has moved the images away from the texts
    classifier = Classifier(config.scenario.method, config.settings, space, config.scenario.seed, device)
    if stabilizer:
        classifier.feature_map = stabilizer.feature_map
    texts = benchmark.texts if classifier.learner.uses_texts else None
    return Model(
        classifier, benchmark.class_names, texts, cache.source, stabilized=stabilizer.summary if stabilizer else None
    )


def _learn(
    run: Run,
    model: Model,
    record: Record,
    benchmark: CachedBenchmark,
    stabilizer: Stabilizer | None,
    steps: int,
    shared: dict[Any, Any] | None,
    show: Callable[[list[Json]], None],
) -> None:
    classifier, log, tasks = model.classifier, Log(run, record.steps_done), len(benchmark.scenario)
    if record.steps_done and shared is None:
        note(f"Resuming {run.path} after task {record.steps_done} of {tasks}.")
    try:
        with progress(
            f"Training {classifier.method}", tasks, "tasks", record.steps_done, quiet=shared is not None
        ) as advance:
            for step in run_tasks(classifier, benchmark, record.steps_done, log, shared):
                if step.index == tasks - 1 and stabilizer and stabilizer.final_state:
                    classifier.learner.load_state(stabilizer.final_state)
                    step = replace(step, evaluation=evaluate(classifier, benchmark, step.index))
                record.add(step, classifier, benchmark, log.entries)
                log({"stage": "evaluation", "accuracy": record.counts.last, "seconds": step.seconds})
                run.save(model, record)
                show(log.entries)
                log.next_task()
                advance(1)
                if record.steps_done == steps:
                    break
    except Diverged as error:
        kept = f"The checkpoint after task {record.steps_done} is kept" if record.steps_done else "Nothing was stored"
        raise Diverged(f"Task {log.task}: {error}\n{kept} in {run.path}.") from error


@contextmanager
def _board(run: Run, steps_done: int, wanted: bool) -> Iterator[Callable[[list[Json]], None]]:
    if not wanted:
        yield lambda entries: None
        return
    board = Board(run.path / "tensorboard")
    with closing(board.writer):
        board.show([entry for entry in run.log() if entry["task"] <= steps_done])
        yield board.show
