"""The settings that a sweep may try, and the search among them with Optuna's TPE."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from icon_core.errors import IconError
from icon_pipeline.config.keys import make_config
from icon_pipeline.config.parsing import parse_value, split_assignment, split_list
from icon_pipeline.environment.extras import require
from icon_pipeline.schema.runs import ConfigValues

ASKED_AT_ONCE = 4  # not the number of jobs, so that the search does not depend on it


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool


Space = dict[str, Range | list[Any]]


def parse_space(texts: Sequence[str]) -> Space:
    """Each text is KEY=A,B,C or KEY=LOW:HIGH, with :log for a logarithmic range."""
    space: Space = {}
    for key, text in map(split_assignment, texts):
        if ":" not in text and split_list(text):
            space[key] = [parse_value(item) for item in split_list(text)]
            continue
        ends = [parse_value(end) for end in text.removesuffix(":log").split(":")]
        log = text.endswith(":log")
        are_two_numbers = len(ends) == 2 and all(isinstance(end, int | float) for end in ends)
        if not (are_two_numbers and ends[0] < ends[1]) or (log and ends[0] <= 0):
            raise IconError(f"Cannot read {key}={text}. Write A,B,C or LOW:HIGH or, above zero, LOW:HIGH:log.")
        space[key] = Range(ends[0], ends[1], log)
    return space


def checked_space(base: ConfigValues, grid: Space, search: Space, dimensions: int) -> Space:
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
        # So that `kl_weight=0:2` is not taken for whole numbers.
        if isinstance(options, Range) and all(isinstance(end, int | float) for end in typed):
            space[key] = Range(typed[0], typed[1], options.log)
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
    return pick(key, options.low, options.high, log=options.log)
