"""`icon train`: a scenario, with a checkpoint after each task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import Diverged
from icon_core.feature_maps import FeatureMap
from icon_core.learner import SharedWork
from icon_core.loop import run_tasks
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import Config, ScenarioConfig, make_config
from icon_pipeline.environment.devices import device_name
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.models.history import step_now
from icon_pipeline.models.ledger import Ledger
from icon_pipeline.models.model import Model
from icon_pipeline.runs.benchmarks import CachedBenchmark, feature_space, load_benchmark
from icon_pipeline.runs.folder import RUNS
from icon_pipeline.runs.history import History, Tally
from icon_pipeline.runs.identity import default_folder, existing_run, recipe_of
from icon_pipeline.runs.logs import Log
from icon_pipeline.runs.recording import record_step
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.runs import MapRecipe, Stabilization
from icon_pipeline.storage.ownership import sole_writer

Watcher = Callable[[Run, int], None]
"""Told of a run and of how many of its tasks are done: once it is open, and after each task."""


@dataclass(frozen=True)
class FittedMap:
    """A feature map, to put before the learner."""

    recipe: MapRecipe
    feature_map: FeatureMap
    summary: Stabilization


@dataclass
class Trainer:
    """Trains runs on one cache. Those without an `out` go under `runs`, in folders named by their recipes."""

    cache: Cache
    device: torch.device
    runs: Path = RUNS
    watchers: Sequence[Watcher] = ()
    quiet: bool = False
    shared_work: SharedWork | None = None  # of the learners, for as long as the scenario stays the same
    _loaded: tuple[ScenarioConfig, CachedBenchmark] | None = field(default=None, init=False)

    def train(
        self, config: Config, out: Path | None = None, fitted: FittedMap | None = None, share_of_tasks: float = 1.0
    ) -> Run:
        """Starts, resumes or reuses a run."""
        recipe = recipe_of(self.cache, config, fitted.recipe if fitted else None)
        out = out or default_folder(self.runs, self.cache, recipe)
        with sole_writer(out):
            run = existing_run(out, recipe)
            history = run.history() if run and run.checkpoint_path.exists() else None
            if run and history and history.steps_done >= steps_in_share(len(history.tally.totals), share_of_tasks):
                self._say(f"Reusing {out}, which is already trained.")
                self._tell_watchers(run, history)
            else:
                config = make_config(run.recipe.config) if run else config  # which may have former defaults
                benchmark = self._benchmark(config.scenario)
                model = run.model(self.device) if run and history else self._new_model(config, benchmark, fitted)
                run = run or Run.create(out, recipe, self.cache, self.device)
                history = history or History(Tally.of(benchmark.scenario, benchmark.task_names))
                self._learn(run, model, history, benchmark, steps_in_share(len(benchmark.scenario), share_of_tasks))
            if history.finished:
                run.publish_results()
        return run

    def _benchmark(self, scenario: ScenarioConfig) -> CachedBenchmark:
        if self._loaded is None or self._loaded[0] != scenario:
            self._loaded = None  # frees the earlier features first
            if self.shared_work:
                self.shared_work.clear()
            self._loaded = scenario, load_benchmark(self.cache, scenario, self.device)
        return self._loaded[1]

    def _new_model(self, config: Config, benchmark: CachedBenchmark, fitted: FittedMap | None) -> Model:
        space = feature_space(self.cache)
        if fitted:
            # The map has moved the images away from the texts, and mixed a joined row's parts.
            space = replace(space, text_aligned=False, inner_dimensions=0)
        model = Model(config.scenario.method, config.settings, space, config.scenario.seed, self.device)
        model.class_names, model.texts = benchmark.class_names, benchmark.texts if model.learner.uses_texts else None
        model.source, model.backbone_update = self.cache.feature_source, self.cache.backbone_update
        rows = np.concatenate(benchmark.scenario.train_rows)
        labels = benchmark.train_labels[rows].cpu().numpy()
        model.ledger = Ledger().with_rows(labels, len(model.class_names), benchmark.train.image_keys()[rows])
        model.history = (step_now("stabilize" if fitted else "train", len(rows), model.class_names),)
        if fitted:
            model.feature_map, model.stabilized = fitted.feature_map, fitted.summary
        return model

    def _learn(self, run: Run, model: Model, history: History, benchmark: CachedBenchmark, steps: int) -> None:
        log, tasks = Log(run, history.steps_done), len(benchmark.scenario)
        self._tell_watchers(run, history)
        if history.steps_done:
            self._say(f"Resuming {run.path} after task {history.steps_done} of {tasks}, on {device_name(self.device)}.")
        else:
            self._say(f"Training {model.method} on {device_name(self.device)}.")
        try:
            with progress(f"Training {model.method}", tasks, "tasks", history.steps_done, self.quiet) as advance:
                for step in run_tasks(model, benchmark, history.steps_done, log, self.shared_work):
                    record_step(history, step, model, benchmark, log.entries)
                    log({"stage": "evaluation", "accuracy": history.counts.last, "seconds": step.seconds})
                    run.save(model, history)
                    self._tell_watchers(run, history)
                    log.next_task()
                    advance(1)
                    if history.steps_done == steps:
                        break
        except Diverged as error:
            done = history.steps_done
            kept = f"The checkpoint after task {done} is kept" if done else "Nothing was stored"
            raise Diverged(f"Task {log.task}: {error}\n{kept} in {run.path}.") from error

    def _tell_watchers(self, run: Run, history: History) -> None:
        for watcher in self.watchers:
            watcher(run, history.steps_done)

    def _say(self, message: str) -> None:
        if not self.quiet:
            note(message)


def steps_in_share(tasks: int, share: float) -> int:
    return max(1, round(share * tasks))
