"""`icon sweep`: grids and searches, scored on validation rows.

Every decision follows from the seed and from finished trials, which are ordinary runs. So a repeated
command retraces the same search, finds the finished work, and ends where an undisturbed one would.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w
import torch

from icon_core.errors import IconError, unknown
from icon_core.metrics import Counts
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import make_config
from icon_pipeline.config.parsing import read_config
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.experiments.spaces import ASKED_AT_ONCE, Space, checked_space, search
from icon_pipeline.experiments.trial_pool import trial_pool
from icon_pipeline.runs.folder import RUNS
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer
from icon_pipeline.schema.experiments import BestTrial, FailedTrial, ScoredTrial, SweepResults
from icon_pipeline.schema.runs import ConfigValues
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.json_files import read_json, write_json
from icon_pipeline.storage.ownership import claim_folder, is_vacant, sole_writer

VALIDATION_SHARE = 0.2
PRUNING_RUNGS = ((0.2, 1), (0.5, 1 / 5), (1.0, 1 / 10))  # the share of the tasks, and of the trials that get there
MOST_TRIALS = 10_000
METRICS = {"avg": "avg_accuracy", "last": "last_accuracy"}


@dataclass(frozen=True)
class SweepPlan:
    grid: Space
    search: Space
    trials: int = 20  # of a search
    jobs: int | None = None
    metric: str = "avg"
    prune: bool | None = None  # by default a search is pruned, and a grid runs every combination to the end


@dataclass
class Trial:
    settings: ConfigValues
    scores: Counts | str = ""  # a text says why it failed
    share: float = 0.0  # of the tasks, on which it was scored

    def merit(self, metric: str) -> tuple[float, float]:
        return (-1, 0) if isinstance(self.scores, str) else (self.share, getattr(self.listed(), metric))

    def listed(self) -> ScoredTrial | FailedTrial:
        counts, state = self.scores, "complete" if self.share == 1 else "pruned"
        if isinstance(counts, str):
            return FailedTrial(settings=self.settings, error=counts)
        scores = {"tasks_done": len(counts.correct), "avg_accuracy": counts.average, "last_accuracy": counts.last}
        return ScoredTrial.model_validate({"settings": self.settings, "state": state, **scores})


def sweep(cache: Cache, values: ConfigValues, plan: SweepPlan, device: torch.device, out: Path | None) -> SweepResults:
    if plan.metric not in METRICS:
        raise unknown("metric", plan.metric, METRICS)
    metric, base = METRICS[plan.metric], values | {"validation": values.get("validation") or VALIDATION_SHARE}

    def config_of(settings: ConfigValues) -> ConfigValues:
        return make_config(base | settings, cache.exemplars).flat()

    def ranked(trials: list[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.merit(metric), reverse=True)

    start, space = config_of({}), checked_space(base, plan.grid, plan.search, cache.dimensions)
    choices = [options for options in plan.grid.values() if isinstance(options, list)]
    count = math.prod(map(len, choices)) if plan.grid else plan.trials
    usual_jobs = 1 if device.type == "cuda" else min(cpu_count(), ASKED_AT_ONCE)
    jobs = usual_jobs if plan.jobs is None else plan.jobs
    if not 1 <= count <= MOST_TRIALS or jobs < 1:
        raise IconError(f"A sweep takes 1 to {MOST_TRIALS:,} trials, and at least one job.")
    prunes = not plan.grid if plan.prune is None else plan.prune
    rungs = PRUNING_RUNGS if prunes else ((1.0, 1),)
    sizes = [min(count, max(2, math.ceil(count * kept))) for _, kept in rungs]
    out = out or RUNS / f"sweep-{cache.path.resolve().stem}-{start['method']}"

    with sole_writer(out):
        claim_folder(out, "sweep")
        if not is_vacant(out / "trials"):
            note(f"Reusing those of the trials that are already in {out / 'trials'}.")
        with (
            trial_pool(cache.path, out / "trials", device, min(jobs, count)) as score_all,
            progress("Sweeping", sum(sizes), "steps") as advance,
        ):
            trials: list[Trial] = []

            def score(batch: Sequence[Trial], share: float) -> None:
                configs = [config_of(trial.settings) for trial in batch]
                distinct = [config for index, config in enumerate(configs) if config not in configs[:index]]
                for config, scores in zip(distinct, score_all(distinct, share), strict=True):
                    for trial in (trial for trial, own in zip(batch, configs, strict=True) if own == config):
                        trial.scores, trial.share = scores, share
                        advance(1)

            def begin(proposals: list[ConfigValues]) -> list[float]:
                batch = [Trial(settings) for settings in proposals]
                trials.extend(batch)
                score(batch, rungs[0][0])
                return [trial.merit(metric)[1] for trial in batch]

            if plan.grid:
                begin([dict(zip(space, choice, strict=True)) for choice in itertools.product(*choices)])
            else:
                search(space, count, start, begin)
            for (share, _), size in zip(rungs[1:], sizes[1:], strict=True):
                score(ranked(trials)[:size], share)
        listed = [trial.listed() for trial in ranked(trials)]
        trainer = Trainer(cache, device, out / "trials", quiet=True)
        return _write_results(listed, config_of(listed[0].settings), metric, trainer)


def read_sweep(folder: Path) -> SweepResults:
    try:
        return SweepResults.model_validate({"caveats": []} | read_json(folder / "sweep.json"))
    except ValueError as error:
        raise IconError(f"{folder / 'sweep.json'} is damaged or was edited. Repeat its icon sweep.") from error


def best_run(folder: Path, results: SweepResults) -> Run | None:
    """None once the trials have been deleted."""
    chosen = read_config(folder / "best.toml")
    for run in (Run(path.parent) for path in sorted(folder.glob("trials/*/results.json"))):
        if chosen.items() <= run.recipe.config.items() and run.results().avg_accuracy == results.best.avg_accuracy:
            return run
    return None


def _write_results(
    trials: list[ScoredTrial | FailedTrial], chosen: ConfigValues, metric: str, trainer: Trainer
) -> SweepResults:
    best, out = trials[0], trainer.runs.parent
    if not isinstance(best, ScoredTrial) or best.state != "complete":
        failure = next(trial for trial in trials if isinstance(trial, FailedTrial))
        raise IconError(f"No trial reached the last task. {failure.error}")
    for_training = {key: value for key, value in chosen.items() if value is not None and key != "validation"}
    write_file(out / "best.toml", tomli_w.dumps(for_training))
    caveats = trainer.train(make_config(chosen)).results().feature_caveats  # which finds the best trial's run
    top = BestTrial.among(dict(best))
    results = SweepResults(config_file=str(out / "best.toml"), metric=metric, best=top, trials=trials, caveats=caveats)
    write_json(out / "sweep.json", results.as_json())
    return results
