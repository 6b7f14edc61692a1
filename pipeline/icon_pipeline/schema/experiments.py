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
    forgetting: Spread
    train_seconds: Spread
    state_bytes: Spread
    difference: Differences | None  # None of the reference itself
    runs: list[str]  # relative to the comparison's folder


class Comparison(Frozen):
    format: str
    version: int
    path: str
    cache: str
    evaluated_on: EvaluatedOn
    seeds: list[int]
    reference: str
    methods: list[ComparedMethod]
    caveats: list[str]


class TrialScores(Frozen):
    tasks_done: int
    avg_accuracy: float
    last_accuracy: float


class TrialFailure(Frozen):
    error: str


class BestTrial(TrialScores):
    settings: ConfigValues


class ScoredTrial(BestTrial):
    state: Literal["complete", "pruned"]


class FailedTrial(TrialFailure):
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
