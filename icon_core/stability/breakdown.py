"""Accuracy by the value of one factor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.metrics import Floats

MOST_DISTINCT_VALUES = 12
BINS = 10


def extreme_shifts(values: Floats) -> NDArray[np.bool_]:
    """Of an intervention, where 0 changes nothing: the values beyond half of the largest."""
    return np.asarray(np.abs(values) > np.abs(values).max() / 2)


def extreme_edges(values: Floats) -> NDArray[np.bool_]:
    """Of a measured factor: the tenth of its range at either end, as in appendix C."""
    middle, half_range = (values.max() + values.min()) / 2, np.ptp(values) / 2
    return np.asarray((np.abs(values - middle) >= (0.8 - 1e-9) * half_range) & (half_range > 0))


def breakdown(
    values: Floats, hits: NDArray[np.bool_], true_scores: Floats, extreme: NDArray[np.bool_]
) -> dict[str, Any]:
    """`true_scores` is each row's probability of its true class. Many distinct values are put in bins."""

    def summary(rows: NDArray[np.bool_]) -> dict[str, Any]:
        if not rows.any():
            return {"rows": 0, "accuracy": None, "true_class_score": None}
        return {
            "rows": int(rows.sum()),
            "accuracy": 100 * float(hits[rows].mean()),
            "true_class_score": float(true_scores[rows].mean()),
        }

    levels = values
    if len(np.unique(values)) > MOST_DISTINCT_VALUES:
        width = np.ptp(values) / BINS
        levels = values.min() + width * (np.minimum((values - values.min()) // width, BINS - 1) + 0.5)
    seen, unseen = summary(~extreme), summary(extreme)
    return {
        "by_value": [{"value": float(level), **summary(levels == level)} for level in np.unique(levels)],
        "seen": seen,
        "unseen": unseen,
        "drop": seen["accuracy"] - unseen["accuracy"] if seen["rows"] and unseen["rows"] else None,
    }
