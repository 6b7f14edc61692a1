"""The results of comparisons, sweeps and simulations."""

import statistics
from typing import Literal, Self

from icon_pipeline.schema.frozen import Frozen
from icon_pipeline.schema.runs import ConfigValues, EvaluatedOn


class Spread(Frozen):
    mean: float
    std: float | None  # None of a single value
    values: list[int | float]

    @classmethod
    def of(cls, values: list[float]) -> Self:
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), std=std, values=values)


class Difference(Frozen):
    mean: float
    interval: tuple[float, float]


class Differences(Frozen):
    avg_accuracy: Difference
    last_accuracy: Difference


class ComparedMethod(Frozen):
    method: str
    upper_bound: bool
    avg_accuracy: Spread
    last_accuracy: Spread
    base_accuracy: Spread | None  # these three with `shots` alone
    novel_accuracy: Spread | None
    harmonic_accuracy: Spread | None
    forgetting: Spread
    train_seconds: Spread
    state_bytes: Spread
    difference: Differences | None  # None of the reference itself, and of a variant with other tasks
    devices: list[str]  # that its runs were timed on
    runs: list[str]  # relative to the comparison's folder


class ComparedGroup(Frozen):
    """The methods on one cache, under one protocol."""

    name: str
    cache: str
    seeds: list[int]
    reference: str
    methods: list[ComparedMethod]

    @property
    def has_one_device(self) -> bool:
        return len({device for method in self.methods for device in method.devices}) <= 1


class Comparison(Frozen):
    """`cache`, `seeds`, `reference` and `methods` are those of the first group."""

    format: str
    version: int
    path: str
    cache: str
    evaluated_on: EvaluatedOn
    seeds: list[int]
    reference: str
    methods: list[ComparedMethod]
    groups: list[ComparedGroup]
    caveats: list[str]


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
    caveats: list[str]


class SimulationResults(Frozen):
    seeds: int
    settings: ConfigValues
    figure: str
    without_kl: dict[str, Spread]
    with_kl: dict[str, Spread]
