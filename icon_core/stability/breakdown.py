"""Accuracy by the value of one factor."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from icon_core.scenarios.metrics import Floats

MOST_DISTINCT_VALUES = 12
BINS = 10


@dataclass(frozen=True)
class Subset:
    """Some of the test rows. With none, it has no accuracy."""

    rows: int
    accuracy: float | None
    true_class_score: float | None


@dataclass(frozen=True)
class Level(Subset):
    value: float


@dataclass(frozen=True)
class Breakdown:
    by_value: list[Level]
    seen: Subset  # central values
    unseen: Subset  # extreme values
    drop: float | None


@dataclass(frozen=True)
class ShiftBreakdown(Breakdown):
    shifted_accuracy: float  # over all values but 0


def extreme_shifts(values: Floats) -> NDArray[np.bool_]:
    """Of an intervention, where 0 changes nothing: the values beyond half of the largest."""
    return np.asarray(np.abs(values) > np.abs(values).max() / 2)


def extreme_edges(values: Floats) -> NDArray[np.bool_]:
    """Of a measured factor: the tenth of its range at either end, as in appendix C."""
    middle, half_range = (values.max() + values.min()) / 2, np.ptp(values) / 2
    return np.asarray((np.abs(values - middle) >= (0.8 - 1e-9) * half_range) & (half_range > 0))


def breakdown(values: Floats, hits: NDArray[np.bool_], true_scores: Floats, extreme: NDArray[np.bool_]) -> Breakdown:
    """`true_scores` is each row's probability of its true class. Many distinct values are put in bins."""

    def subset(rows: NDArray[np.bool_]) -> Subset:
        if not rows.any():
            return Subset(0, None, None)
        return Subset(int(rows.sum()), 100 * float(hits[rows].mean()), float(true_scores[rows].mean()))

    levels = values
    if len(np.unique(values)) > MOST_DISTINCT_VALUES:
        width = np.ptp(values) / BINS
        levels = values.min() + width * (np.minimum((values - values.min()) // width, BINS - 1) + 0.5)
    by_value = [Level(**vars(subset(levels == level)), value=float(level)) for level in np.unique(levels)]
    seen, unseen = subset(~extreme), subset(extreme)
    drop = None if seen.accuracy is None or unseen.accuracy is None else seen.accuracy - unseen.accuracy
    return Breakdown(by_value, seen, unseen, drop)


def shift_breakdown(values: Floats, hits: NDArray[np.bool_], true_scores: Floats) -> ShiftBreakdown:
    found = breakdown(values, hits, true_scores, extreme_shifts(values))
    return ShiftBreakdown(**vars(found), shifted_accuracy=100 * float(hits[values != 0].mean()))
