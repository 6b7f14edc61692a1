"""`icon sweep`: grids and searches, scored on validation rows.

Every decision follows from the seed and from finished trials, which are ordinary runs. So a repeated
command retraces the same search, finds the finished work, and ends where an undisturbed one would.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
import torch

from icon_core.errors import IconError, unknown
from icon_pipeline.cache.reader import Cache
from icon_pipeline.devices import cpu_count
from icon_pipeline.extras import require
from icon_pipeline.files import Json, claim_folder, sole_writer, write_file, write_json
from icon_pipeline.progress import progress
from icon_pipeline.runs.config import make_config, parse_value, split_assignment, split_list
from icon_pipeline.runs.store import RUNS
from icon_pipeline.runs.trial_pool import trial_pool

VALIDATION_SHARE = 0.2
PRUNING_RUNGS = (
    (0.2, 1),
    (0.5, 1 / 5),
    (1.0, 1 / 10),
)  # the share of the tasks, and of the trials that get there
ASKED_AT_ONCE = 4  # not the number of jobs, so that the search does not depend on it
MOST_TRIALS = 10_000
METRICS = {"avg": "avg_accuracy", "last": "last_accuracy"}


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool


Space = dict[str, Range | list[Any]]


@dataclass
class Trial:
    settings: Json
    scores: Json = field(default_factory=dict)
    share: float = 0.0


def parse_space(texts: Sequence[str]) -> Space:
    """Each text is KEY=A,B,C or KEY=LOW:HIGH, with :log for a logarithmic range."""
    space: Space = {}
    for key, text in map(split_assignment, texts):
        if ":" not in text and split_list(text):
            space[key] = [parse_value(item) for item in split_list(text)]
            continue
        ends = [parse_value(end) for end in text.removesuffix(":log").split(":")]
        log = text.endswith(":log")
        if (
            len(ends) != 2
            or not all(isinstance(end, int | float) for end in ends)
            or not ends[0] < ends[1]
            or (log and ends[0] <= 0)
        ):
            raise IconError(f"Cannot read {key}={text}. Write A,B,C or LOW:HIGH or, above zero, LOW:HIGH:log.")
        space[key] = Range(ends[0], ends[1], log)
    return space


def sweep(
    cache: Cache,
    values: Json,
    grid: Space,
    search: Space,
    device: torch.device,
    out: Path | None = None,
    trials: int = 20,
    jobs: int | None = None,
    metric: str = "avg",
    prune: bool | None = None,
) -> Json:
    """A grid runs every combination to the end; a search is pruned. `prune` overrules either."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    exemplars = cache.exemplars
    base = values | {"validation": values.get("validation") or VALIDATION_SHARE}
    first = make_config(base, exemplars)
    space = _checked_space(base, grid, search, cache.dimensions)
    trials = math.prod(len(options) for options in grid.values() if isinstance(options, list)) if grid else trials
    jobs = (1 if device.type == "cuda" else min(cpu_count(), ASKED_AT_ONCE)) if jobs is None else jobs
    if not 1 <= trials <= MOST_TRIALS or jobs < 1:
        raise IconError(f"A sweep takes 1 to {MOST_TRIALS:,} trials, and at least one job.")
    rungs = PRUNING_RUNGS if (not grid if prune is None else prune) else ((1.0, 1),)
    sizes = [min(trials, max(2, math.ceil(trials * kept))) for _, kept in rungs]
    out = out or RUNS / f"sweep-{cache.path.resolve().stem}-{first.scenario.method}"

    def merit(trial: Trial) -> tuple[float, float]:
        return (trial.share, trial.scores[METRICS[metric]]) if "error" not in trial.scores else (-1, 0)

    with sole_writer(out):
        claim_folder(out, "sweep")
        with (
            trial_pool(cache.path, out / "trials", device, min(jobs, trials)) as score_all,
            progress("Sweeping", sum(sizes), "steps") as advance,
        ):

            def run(batch: Sequence[Trial], share: float) -> None:
                configs = [make_config(base | trial.settings, exemplars).flat() for trial in batch]
                distinct = [config for index, config in enumerate(configs) if config not in configs[:index]]
                for config, scores in zip(distinct, score_all(distinct, share), strict=True):
                    for trial in (trial for trial, own in zip(batch, configs, strict=True) if own == config):
                        trial.scores, trial.share = scores, share
                        advance(1)

            if grid:
                choices = [options for options in space.values() if isinstance(options, list)]
                done = [Trial(dict(zip(space, choice, strict=True))) for choice in itertools.product(*choices)]
                run(done, rungs[0][0])
            else:
                done = _search(space, trials, first.flat(), METRICS[metric], lambda batch: run(batch, rungs[0][0]))
            for (share, _), size in zip(rungs[1:], sizes[1:], strict=True):
                run(sorted(done, key=merit, reverse=True)[:size], share)

        best, *_ = ranked = sorted(done, key=merit, reverse=True)
        if merit(best)[0] < 1:
            raise IconError(
                f"No trial reached the last task. {next(t.scores['error'] for t in done if 'error' in t.scores)}"
            )
        chosen = make_config(base | best.settings, exemplars).flat()
        write_file(
            out / "best.toml",
            tomli_w.dumps({k: v for k, v in chosen.items() if v is not None and k != "validation"}),
        )
        result = {
            "config_file": str(out / "best.toml"),
            "metric": METRICS[metric],
            "evaluated_on": "validation",
            "best": {"settings": best.settings, **best.scores},
            "trials": [{"settings": t.settings, "state": _state(t), **t.scores} for t in ranked],
        }
        write_json(out / "sweep.json", result)
    return result


def _state(trial: Trial) -> str:
    return "failed" if "error" in trial.scores else "complete" if trial.share == 1 else "pruned"


def _checked_space(base: Json, grid: Space, search: Space, dimensions: int) -> Space:
    if grid and search:
        raise IconError("Give --grid or --search, not both. A search takes lists too: --search KEY=A,B,C.")
    if any(isinstance(options, Range) for options in grid.values()):
        raise IconError("A grid takes lists, as in KEY=A,B,C. Ranges go with --search.")
    settings, space = make_config(base).flat(), grid or search
    if not space:
        usual: Space = {
            "lr": Range(3e-4, 1e-2, log=True),
            "kl_weight": Range(0.01, 10.0, log=True),
            "latent_dim": Range(min(24, dimensions - 1), dimensions, log=False),
        }
        space = {key: options for key, options in usual.items() if key in settings and key not in base}
    if not space:
        raise IconError(f"Say what to vary for {settings['method']}, with --grid or --search.")
    if "validation" in space:
        raise IconError("The validation share cannot be swept: all trials are scored on the same rows.")
    for key, options in space.items():
        ends = options if isinstance(options, list) else (options.low, options.high)
        typed = [make_config(base | {key: value}).flat()[key] for value in ends]
        if isinstance(options, Range):  # so that `kl_weight=0:2` is not taken for whole numbers
            space[key] = Range(typed[0], typed[1], options.log)
    return space


def _search(space: Space, trials: int, start: Json, metric: str, run: Callable[[list[Trial]], None]) -> list[Trial]:
    """Optuna's TPE proposes; the first trial is the config as it stands."""
    require("sweep", "A search")
    import optuna

    def suggest(asked: Any, key: str, options: Range | list[Any]) -> Any:
        if isinstance(options, list):
            return options[asked.suggest_categorical(key, range(len(options)))]
        pick = asked.suggest_int if isinstance(options.low, int) else asked.suggest_float
        return pick(key, options.low, options.high, log=options.log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=8, seed=start["seed"])
    )
    study.enqueue_trial(
        {
            key: options.index(start[key])
            if isinstance(options, list)
            else min(max(start[key], options.low), options.high)
            for key, options in space.items()
            if (start.get(key) in options if isinstance(options, list) else start.get(key) is not None)
        }
    )
    done: list[Trial] = []
    while len(done) < trials:
        asked = [study.ask() for _ in range(min(ASKED_AT_ONCE, trials - len(done)))]
        batch = [Trial({key: suggest(one, key, options) for key, options in space.items()}) for one in asked]
        run(batch)
        for one, trial in zip(asked, batch, strict=True):
            study.tell(one, trial.scores.get(metric, 0.0))
        done += batch
    return done
