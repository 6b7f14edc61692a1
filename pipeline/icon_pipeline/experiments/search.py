"""Optuna's TPE, proposing the settings of a sweep's trials."""

from collections.abc import Callable
from typing import Any

from icon_pipeline.environment.extras import require
from icon_pipeline.experiments.spaces import Range, Space
from icon_pipeline.schema.runs import ConfigValues

ASKED_AT_ONCE = 4  # not the number of jobs, so that the search does not depend on it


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
