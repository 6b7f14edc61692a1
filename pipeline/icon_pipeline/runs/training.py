"""`icon train`: a scenario, with a checkpoint and a log after each task."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.classifier import Benchmark, Classifier, Predictions, run_tasks
from icon_core.errors import Diverged
from icon_core.feature_maps import FeatureMap
from icon_core.learner import LogEntry, SharedWork, state_bytes
from icon_pipeline.cache.reader import Cache
from icon_pipeline.devices import device_name, learning_device
from icon_pipeline.environment import log, progress
from icon_pipeline.io import sole_writer
from icon_pipeline.model.ledger import Share, source_of
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import Stabilization
from icon_pipeline.runs.config import CachedBenchmark, Config, ScenarioConfig, feature_space, load_benchmark
from icon_pipeline.runs.folder import RUNS, History, MapRecipe, Tally
from icon_pipeline.runs.store import Run, default_folder, existing_run, recipe_of

Watcher = Callable[[Run, int], None]
"""Told of a run and of how many of its tasks are done: once it is open, and after each task."""

LATENT_ROWS = 300


class FittedMap(NamedTuple):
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

    def __post_init__(self) -> None:
        self.device = learning_device(self.device)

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
        model.take_features_of(self.cache.description, self.cache.backbone_update)
        if fitted:
            model.stabilize(fitted.feature_map, fitted.summary)
        rows = np.concatenate(benchmark.scenario.train_rows)
        labels = benchmark.train_labels[rows].cpu().numpy()
        images = Share(source_of(self.cache), 1, np.asarray(benchmark.train.digests)[rows], labels)
        model.expect(benchmark.class_names, benchmark.texts, images, self.cache.test_digests())
        return model

    def _learn(self, run: Run, model: Model, history: History, benchmark: CachedBenchmark, steps: int) -> None:
        done = history.steps_done
        tasks = len(benchmark.scenario)
        run.replace_log([entry for entry in run.log() if entry["task"] <= done])  # a stopped task is learned again

        def record(entry: LogEntry) -> None:
            entry = {"task": done + 1, **entry}
            history.tally.alignment += [entry] if entry.get("stage") == "alignment" else []
            with run.log_path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

        self._tell_watchers(run, history)
        what = f"Resuming {run.path} after task {done} of {tasks}," if done else f"Training {model.method}"
        self._say(f"{what} on {device_name(self.device)}.")
        tasks_to_come = run_tasks(model, benchmark, done, record=record, shared=self.shared_work)
        try:
            with progress(f"Training {model.method}", tasks, "tasks", done, self.quiet) as advance:
                for step in islice(tasks_to_come, steps - done):
                    history.tally.correct.append([])
                    history.tally.seconds.append(step.seconds)
                    history.tally.novelty_aurocs.append(step.novelty_auroc)
                    score_latest_step(history, step.predictions, model, benchmark)
                    _add_latents(history, step.task, model, benchmark)
                    record({"stage": "evaluation", "accuracy": history.counts.last, "seconds": step.seconds})
                    run.save(model, history)
                    self._tell_watchers(run, history)
                    done += 1
                    advance(1)
        except Diverged as error:
            kept = f"The checkpoint after task {done} is kept" if done else "Nothing was stored"
            raise Diverged(f"Task {done + 1}: {error}\n{kept} in {run.path}.") from error

    def _tell_watchers(self, run: Run, history: History) -> None:
        for watcher in self.watchers:
            watcher(run, history.steps_done)

    def _say(self, message: str) -> None:
        if not self.quiet:
            log.info(message)


def steps_in_share(tasks: int, share: float) -> int:
    return max(1, round(share * tasks))


def score_latest_step(history: History, predictions: Predictions, classifier: Classifier, benchmark: Benchmark) -> None:
    step = history.steps_done - 1
    history.tally.correct[step] = predictions.correct
    history.tally.state_bytes = state_bytes(classifier.state())
    history.arrays |= {
        f"hits/{step}": np.packbits(predictions.hits),
        "rows": benchmark.tested_rows(step),
        "labels": predictions.labels.astype(np.int32),
        "predictions": predictions.classes.astype(np.int32),
        "confidences": predictions.confidences.astype(np.float32),
    }


@torch.no_grad()
def _add_latents(history: History, step: int, classifier: Classifier, benchmark: Benchmark) -> None:
    """Each task's PTA latents, and at the end its ATA latents, on the PTA latents' two principal axes."""

    def latents(task: int, partial: bool) -> Tensor | None:
        rows = benchmark.scenario.train_rows[task]
        features = benchmark.train_features[rows[:: -(-len(rows) // LATENT_ROWS)]]
        found = classifier.learner.latents(classifier.as_learned(features), partial)
        return None if found is None else F.pad(found.cpu(), (0, 1))  # at least two axes

    if (pta := latents(step, partial=True)) is None or not pta.isfinite().all():
        return
    centred = F.pad(pta - pta.mean(0), (0, 0, 0, 1)).double()  # a second row, for a second axis
    axes = torch.linalg.svd(centred, full_matrices=False).Vh[:2].T.float().contiguous()
    history.arrays |= {f"axes/{step}": axes.numpy(), f"pta/{step}": (pta @ axes).numpy()}
    for task in range(step + 1) if history.finished else ():
        if f"axes/{task}" in history.arrays and (ata := latents(task, partial=False)) is not None:
            history.arrays[f"ata/{task}"] = ata.numpy() @ history.arrays.pop(f"axes/{task}")


class TensorBoard:
    """Mirrors a run's log from its first line, so that a resumed or finished run is shown whole."""

    def __init__(self) -> None:
        self.writer: Any = None
        self.tasks_shown = 0
        self.positions: Counter[str] = Counter()

    def __call__(self, run: Run, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run.path / "tensorboard"
        if self.writer is None:
            for old in folder.glob("events.out.tfevents.*"):
                old.unlink()
            self.writer = SummaryWriter(str(folder))
        for entry in run.log():
            if self.tasks_shown < entry["task"] <= steps_done:
                self.positions[stage := entry.get("stage", "log")] += 1
                for name in (name for name, value in entry.items() if isinstance(value, float)):
                    self.writer.add_scalar(f"{stage}/{name}", entry[name], self.positions[stage])
        self.tasks_shown = steps_done
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
