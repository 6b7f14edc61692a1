"""The settings that a sweep may try."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from icon_core.errors import IconError
from icon_pipeline.config.keys import make_config
from icon_pipeline.config.parsing import parse_value, split_assignment, split_list
from icon_pipeline.schema.runs import ConfigValues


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
        if (
            len(ends) != 2
            or not all(isinstance(end, int | float) for end in ends)
            or not ends[0] < ends[1]
            or (log and ends[0] <= 0)
        ):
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
