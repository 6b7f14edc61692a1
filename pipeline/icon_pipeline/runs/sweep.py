"""`icon sweep`: grids and searches, scored on validation rows.

Every decision follows from the seed and from finished trials, which are ordinary runs. So a repeated
command retraces the same search, finds the finished work, and ends where an undisturbed one would.
"""

import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tomli_w
import torch
from pydantic import Field

from icon_core.errors import Diverged, IconError, unknown
from icon_core.metrics import Counts
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment import cpu_count, explained, log, progress, require
from icon_pipeline.io import Json, is_vacant, read_json, results_folder, write_file, write_json
from icon_pipeline.options import LOADED, load_plugins, parse_value, read_config, split_assignment, split_list
from icon_pipeline.records import ConfigValues, Frozen
from icon_pipeline.runs.config import SCENARIO_KEYS, make_config
from icon_pipeline.runs.folder import RUNS, EvaluatedOn
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer, steps_in_share

ASKED_AT_ONCE = 4  # not the number of jobs, so that the search does not depend on it
VALIDATION_SHARE = 0.2
PRUNING_RUNGS = ((0.2, 1), (0.5, 1 / 5), (1.0, 1 / 10))  # the share of the tasks, and of the trials that get there
MOST_TRIALS = 10_000
EDGE = 0.05  # of a range
METRICS = {"avg": "avg_accuracy", "last": "last_accuracy"}
Scorer = Callable[[Sequence[ConfigValues], float], Iterator[Counts | str]]
"""From flat configs and the share of the tasks to train on, to each config's validation counts, or its failure."""


class BestTrial(Frozen):
    tasks_done: int
    avg_accuracy: float
    last_accuracy: float
    settings: ConfigValues


class ScoredTrial(BestTrial):
    state: Literal["complete", "pruned"]


class FailedTrial(Frozen):
    error: str
    settings: ConfigValues
    state: Literal["failed"] = "failed"


class SweepResults(Frozen):
    config_file: str
    metric: str
    evaluated_on: EvaluatedOn = "validation"
    best: BestTrial
    trials: list[ScoredTrial | FailedTrial]  # the best first
    caveats: list[str] = Field(default_factory=list)


class Range(NamedTuple):
    low: float
    high: float
    is_logarithmic: bool


Space = dict[str, Range | list[Any]]


def parse_space(texts: Sequence[str]) -> Space:
    """Each text is KEY=A,B,C or KEY=LOW:HIGH, with :log for a logarithmic range."""
    space: Space = {}
    for key, text in map(split_assignment, texts):
        if key in space:
            raise IconError(f"{key} is given twice, and one would be lost. Give all its values at once.")
        if ":" not in text and split_list(text):
            space[key] = [parse_value(item) for item in split_list(text)]
            continue
        ends = [parse_value(end) for end in text.removesuffix(":log").split(":")]
        is_logarithmic = text.endswith(":log")
        are_two_numbers = len(ends) == 2 and all(isinstance(end, int | float) for end in ends)
        if not (are_two_numbers and ends[0] < ends[1]) or (is_logarithmic and ends[0] <= 0):
            raise IconError(f"Cannot read {key}={text}. Write A,B,C or LOW:HIGH or, above zero, LOW:HIGH:log.")
        space[key] = Range(ends[0], ends[1], is_logarithmic)
    return space


def checked_space(base: ConfigValues, grid: Space, search: Space, dimensions: int) -> Space:
    if grid and search:
        raise IconError("Give --grid or --search, not both. A search takes lists too: --search KEY=A,B,C.")
    if any(isinstance(options, Range) for options in grid.values()):
        raise IconError("A grid takes lists, as in KEY=A,B,C. Ranges go with --search.")
    settings = make_config(base).flat()
    space = grid or search
    if not space:
        usual: Space = {
            "lr": Range(3e-4, 1e-2, is_logarithmic=True),
            "kl_weight": Range(0.01, 10.0, is_logarithmic=True),
            "latent_dim": Range(min(24, dimensions - 1), dimensions, is_logarithmic=False),
        }
        space = {key: options for key, options in usual.items() if key in settings and key not in base}
    if not space:
        raise IconError(f"Say what to vary for {settings['method']}, with --grid or --search.")
    if "validation" in space:
        raise IconError("The validation share cannot be swept: all trials are scored on the same rows.")
    for key, options in space.items():
        ends = options if isinstance(options, list) else (options.low, options.high)
        typed = [make_config(base | {key: value}).flat()[key] for value in ends]
        # So that `kl_weight=0:2` is not taken for whole numbers.
        if isinstance(options, Range) and all(isinstance(end, int | float) for end in typed):
            space[key] = Range(typed[0], typed[1], options.is_logarithmic)
    return space


def search(space: Space, trials: int, start: ConfigValues, score: Callable[[list[ConfigValues]], list[float]]) -> None:
    """Hands `score` a few settings at a time. The first are those of `start`, as far as the space has them."""
    require("sweep", "A search")
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=8, seed=start["seed"])
    study = optuna.create_study(direction="maximize", sampler=sampler)
    first = {key: _nearest(options, start.get(key)) for key, options in space.items()}
    study.enqueue_trial({key: value for key, value in first.items() if value is not None})
    for done in range(0, trials, ASKED_AT_ONCE):
        asked = [study.ask() for _ in range(min(ASKED_AT_ONCE, trials - done))]
        proposals = [{key: _suggest(one, key, options) for key, options in space.items()} for one in asked]
        for one, value in zip(asked, score(proposals), strict=True):
            study.tell(one, value)


def _nearest(options: Range | list[Any], value: Any) -> float | None:
    """`value` as Optuna is asked for it: a position in a list, or a number in a range."""
    if isinstance(options, list):
        return options.index(value) if value in options else None
    if value == "all":
        return options.high
    return None if value is None else min(max(value, options.low), options.high)


def _suggest(asked: Any, key: str, options: Range | list[Any]) -> Any:
    if isinstance(options, list):
        return options[asked.suggest_categorical(key, range(len(options)))]
    pick = asked.suggest_int if isinstance(options.low, int) else asked.suggest_float
    return pick(key, options.low, options.high, log=options.is_logarithmic)


class SweepPlan(NamedTuple):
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
        counts = self.scores
        state = "complete" if self.share == 1 else "pruned"
        if isinstance(counts, str):
            return FailedTrial(settings=self.settings, error=counts)
        scores = {"tasks_done": len(counts.correct), "avg_accuracy": counts.average, "last_accuracy": counts.last}
        return ScoredTrial.model_validate({"settings": self.settings, "state": state, **scores})


def run_sweep(path: Path, values: Json, plan: SweepPlan, device: torch.device, out: Path | None) -> SweepResults:
    cache = Cache(path)
    if plan.metric not in METRICS:
        raise unknown("metric", plan.metric, METRICS)
    metric = METRICS[plan.metric]
    base = values | {"validation": values.get("validation") or VALIDATION_SHARE}

    def config_of(settings: ConfigValues) -> ConfigValues:
        return make_config(base | settings, cache.header.exemplars).flat()

    def ranked(trials: list[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.merit(metric), reverse=True)

    start = config_of({})
    space = checked_space(base, plan.grid, plan.search, cache.dimensions)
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

    with results_folder(out, "sweep"):
        if not is_vacant(out / "trials"):
            log.info(f"Reusing those of the trials that are already in {out / 'trials'}.")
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
                        trial.scores = scores
                        trial.share = share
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
        if not isinstance(best := listed[0], ScoredTrial) or best.state != "complete":
            failure = next(trial for trial in listed if isinstance(trial, FailedTrial))
            raise IconError(f"No trial reached the last task. {failure.error}")
        chosen = config_of(best.settings)
        unset = SCENARIO_KEYS - {"method", *values, *best.settings} | {"validation"}  # these are for its user to choose
        for_training = {key: value for key, value in chosen.items() if value is not None and key not in unset}
        write_file(file := out / "best.toml", tomli_w.dumps(for_training))
        run = Trainer(cache, device, out / "trials", quiet=True).train(make_config(chosen))  # which finds the trial's
        tied = [one.settings for one in trials if one.merit(metric) == ranked(trials)[0].merit(metric)]
        open_ended = {key: one for key, one in space.items() if (key, chosen[key]) != ("latent_dim", cache.dimensions)}
        caveats = [*run.results().feature_caveats, *edges_reached(open_ended, tied, chosen)]
        found: Json = {"best": BestTrial.among(dict(best)), "caveats": caveats}
        results = SweepResults(config_file=str(file), metric=metric, trials=listed, **found)
        write_json(out / "sweep.json", results.as_json())
    return results


def edges_reached(space: Space, best: Sequence[ConfigValues], config: ConfigValues) -> Iterator[str]:
    """Where all the equally `best` trials lie at one end of what was tried, and the setting could go further."""
    for key, options in space.items():
        values = options[:2] if isinstance(options, Range) else options
        if len(set(map(str, values))) < 2 or not all(type(value) in (int, float) for value in values):
            continue
        scale = math.log if isinstance(options, Range) and options.is_logarithmic else float
        margin = EDGE * (scale(values[1]) - scale(values[0])) if isinstance(options, Range) else 0
        for word, end, outward in (("lower", min(values), -1), ("upper", max(values), 1)):
            if all(abs(scale(settings[key]) - scale(end)) <= margin for settings in best):
                with suppress(IconError):
                    make_config(config | {key: end + outward * (1 if type(config[key]) is int else 1e-9)})
                    yield f"The best {key} is at the {word} edge of those tried, {end:g}. A better one may lie beyond."


def read_sweep(folder: Path) -> SweepResults:
    with explained(f"read {folder / 'sweep.json'}", "It is damaged or was edited. Repeat its icon sweep."):
        return SweepResults(**read_json(folder / "sweep.json"))


def best_run(folder: Path, results: SweepResults) -> Run | None:
    """None once the trials have been deleted."""
    chosen = read_config(folder / "best.toml")
    for run in (Run(path.parent) for path in sorted(folder.glob("trials/*/results.json"))):
        if chosen.items() <= run.recipe.config.items() and run.results().avg_accuracy == results.best.avg_accuracy:
            return run
    return None


@cache
def _trainer(cache_path: Path, runs: Path, device: torch.device) -> Trainer:
    """One for each process, so that its trials share their work."""
    return Trainer(Cache(cache_path), device, runs, quiet=True, shared_work={})


def _score(place: tuple[Path, Path, torch.device], share: float, values: ConfigValues) -> Counts | str:
    try:
        run = _trainer(*place).train(make_config(values), share_of_tasks=share)
    except Diverged as error:
        return str(error).splitlines()[0]
    # A resumed sweep may find the trial further on than asked, and must judge it as the first time.
    tally = run.history().tally
    counts = Counts(tally.correct[: steps_in_share(len(tally.totals), share)], tally.totals)
    if counts.average is None or counts.last is None:
        raise IconError("No class has a row to spare for validation.")
    return counts


def _start_worker(threads: int, plugins: list[Path]) -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    load_plugins(plugins)


@contextmanager
def trial_pool(cache_path: Path, runs: Path, device: torch.device, jobs: int) -> Iterator[Scorer]:
    place = cache_path, runs, device
    if jobs == 1:
        _trainer.cache_clear()
        yield lambda configs, share: map(partial(_score, place, share), configs)
        return
    threads = max(1, cpu_count() // jobs)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (threads, LOADED))
    others = set(multiprocessing.active_children())

    def score_all(configs: Sequence[ConfigValues], share: float) -> Iterator[Counts | str]:
        with ExitStack() as restoring:  # workers start here and inherit this, so Ctrl-C reaches this process alone
            restoring.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
            return pool.map(partial(_score, place, share), configs)

    try:
        yield score_all
    except BrokenProcessPool as error:
        raise IconError("A sweep worker was killed. Repeat the command, with fewer --jobs if memory is low.") from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)
