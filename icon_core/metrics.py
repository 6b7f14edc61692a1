"""Continual-learning metrics, all derived from one matrix of counts, and accuracy by a factor. All are in percent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MOST_DISTINCT_VALUES = 12
BINS = 10


@dataclass(frozen=True)
class Counts:
    """`correct[s][t]` of task t's `totals[t]` test rows were right after step s, for t ≤ s, or for every t.

    A task with no test rows has no accuracy: it is None in the matrix, and left out of every mean.
    """

    correct: Sequence[Sequence[int]]
    totals: Sequence[int]

    @property
    def accuracy_matrix(self) -> list[list[float | None]]:
        steps = range(len(self.correct))
        return [[percent(row[t], self.totals[t]) if t < len(row) else None for t in steps] for row in self.correct]

    @property
    def step_accuracies(self) -> list[float | None]:
        """Top-1 accuracy on the pooled test rows of the tasks so far."""
        return [percent(sum(row), sum(self.totals[: len(row)])) for row in self.correct]

    @property
    def average(self) -> float | None:
        return mean_of(self.step_accuracies)

    @property
    def last(self) -> float | None:
        return self.step_accuracies[-1]

    @property
    def forgetting_by_task(self) -> list[float | None]:
        """For each task but the last: its best accuracy before the last step, less its final one."""
        return [max(history[:-1]) - history[-1] if history else None for history in self._histories()]

    @property
    def forgetting(self) -> float:
        """Chaudhry et al. (2018). Zero with one task, where nothing could be forgotten."""
        return mean_of(self.forgetting_by_task) or 0.0

    @property
    def backward_transfer(self) -> float:
        """Lopez-Paz and Ranzato (2017): each earlier task's final accuracy, less its accuracy when just learned."""
        return mean_of([history[-1] - history[0] for history in self._histories() if history]) or 0.0

    @property
    def base_and_novel(self) -> tuple[float | None, float | None, float | None]:
        """After the last step: the accuracy on the first task, on all later ones, and their harmonic mean."""
        first, *later = self.correct[-1]
        base = percent(first, self.totals[0])
        novel = percent(sum(later), sum(self.totals[1:]))
        if base is None or novel is None:
            return base, novel, None
        return base, novel, 2 * base * novel / (base + novel) if base + novel else 0.0

    def _histories(self) -> list[list[float]]:
        columns = list(zip(*self.accuracy_matrix, strict=True))[:-1]
        return [[one for one in column[task:] if one is not None] for task, column in enumerate(columns)]


def percent(correct: int, total: int) -> float | None:
    return 100 * correct / total if total else None


def mean_of(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def calibration_error(confidences: Floats, correct: NDArray[np.bool_], bins: int = 15) -> float:
    """The expected calibration error over equal-width bins of the top probability (Guo et al., 2017)."""
    which = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(100 * np.abs(np.bincount(which, confidences - correct)).sum() / len(confidences))


def reliability(confidences: Floats, correct: NDArray[np.bool_]) -> list[tuple[float, float, int]]:
    """For each tenth of the probabilities that has rows: their mean probability, their accuracy and their number."""
    which = np.minimum((confidences * BINS).astype(int), BINS - 1)
    bins = which == np.unique(which)[:, None]
    return [(100 * confidences[rows].mean(), 100 * correct[rows].mean(), rows.sum()) for rows in bins]


def precisions_and_recalls(scores: Floats, is_positive: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """At each threshold that takes in another positive row, from the highest down."""
    thresholds = np.unique(scores[is_positive])[::-1]
    taken, found = (len(own) - np.searchsorted(np.sort(own), thresholds) for own in (scores, scores[is_positive]))
    return 100 * found / taken, 100 * found / is_positive.sum()


def precision_shares(scores: Floats, marks: NDArray[Any]) -> Floats:
    """Each row's share of each tag's average precision, which a column adds up to. -1 marks what was not asked."""
    shares = np.zeros(marks.shape)
    for tag, (own, truths) in enumerate(zip(scores.T, marks.T, strict=True)):
        positives = own[truths == 1]
        taken, found = (len(one) - np.searchsorted(np.sort(one), positives) for one in (own[truths >= 0], positives))
        shares[truths == 1, tag] = 100 * found / taken / len(positives)
    return shares


def mean_average_precision(scores: Floats, marks: NDArray[Any]) -> float | None:
    """Over the tags that some row has."""
    return mean_of(precision_shares(scores, marks).sum(0)[(marks == 1).any(0)].tolist())


def map_interval(scores: Floats, marks: NDArray[Any], groups: NDArray[np.int64] | None = None) -> tuple[float, float]:
    """At 95%, by drawing the rows or their groups again."""
    _, units = np.unique(np.arange(len(marks)) if groups is None else groups, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(count := units.max() + 1, np.full(count, 1 / count), 200)
    drawn = (np.repeat(np.arange(len(marks)), times[units]) for times in draws)
    low, high = np.percentile(
        list(filter(None, (mean_average_precision(scores[r], marks[r]) for r in drawn))), [2.5, 97.5]
    )
    return low, high


def auroc(known: Floats, unknown: Floats) -> float:
    """The chance that a row of an unknown class has the higher novelty than one of a known class. A tie is half."""
    ordered = np.sort(known)
    below, not_above = (np.searchsorted(ordered, unknown, side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(known))


def row_shares(hits: Sequence[NDArray[np.bool_]], rows: int) -> Floats:
    """Each test row's share of Avg and of Last, (rows, 2), so that the columns add up to those metrics.

    `hits[s]` says which of the rows tested at step s were right. Rows are in task order, so those are the first ones.
    """
    shares = np.zeros((rows, 2))
    tested = [step for step in hits if len(step)]
    for step in tested:
        shares[: len(step), 0] += 100 * step / len(step) / len(tested)
    shares[: len(hits[-1]), 1] = 100 * hits[-1] / max(1, len(hits[-1]))
    return shares


def bootstrap_interval(row_differences: Floats, draws: int = 2000, seed: int = 0) -> Floats:
    """The 95% interval, (2, columns), of each column's sum when the rows are drawn again with replacement."""
    random = np.random.default_rng(seed)
    rows = len(row_differences)
    sums = [np.bincount(random.integers(rows, size=rows), minlength=rows) @ row_differences for _ in range(draws)]
    return np.percentile(sums, [2.5, 97.5], axis=0)


def margin_over_runs_and_rows(differences: Floats) -> Floats:
    """Half the 95% interval of a mean difference, were both the runs and the test rows drawn again.

    `differences` are (runs, rows, columns), and a run's add up to its difference. The runs' part has Student's t. The
    rows' part is what two runs have in common, since the rest of it already shows between the runs.
    """
    from scipy.special import ndtri, stdtrit

    runs = len(differences)
    of_runs = differences.sum(1).var(0, ddof=1) / runs
    centred = differences - differences.mean(1, keepdims=True)
    of_rows = (np.square(centred.sum(0)) - np.square(centred).sum(0)).sum(0) / (runs * (runs - 1))
    return np.asarray(np.sqrt(stdtrit(runs - 1, 0.975) ** 2 * of_runs + ndtri(0.975) ** 2 * of_rows.clip(0)))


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


def extreme_edges(values: Floats) -> NDArray[np.bool_]:
    """Of a measured factor: the tenth of its range at either end, as in appendix C."""
    middle = (values.max() + values.min()) / 2
    half_range = np.ptp(values) / 2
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
    seen = subset(~extreme)
    unseen = subset(extreme)
    drop = None if seen.accuracy is None or unseen.accuracy is None else seen.accuracy - unseen.accuracy
    return Breakdown(by_value, seen, unseen, drop)


def shift_breakdown(values: Floats, hits: NDArray[np.bool_], true_scores: Floats) -> ShiftBreakdown:
    """Of an intervention, where 0 changes nothing. The values beyond half of the largest are extreme."""
    found = breakdown(values, hits, true_scores, np.abs(values) > np.abs(values).max() / 2)
    return ShiftBreakdown(**vars(found), shifted_accuracy=100 * float(hits[values != 0].mean()))


def accuracy_interval(hits: NDArray[np.bool_], groups: NDArray[np.int64] | None = None) -> tuple[float, float]:
    """Wilson's, at 95%. Rows of one group count for less, as far as they are right or wrong together."""
    from scipy.special import ndtri

    share = float(hits.mean())
    rows = float(len(hits))
    if groups is not None:
        variance = np.square(np.bincount(groups, hits - share)).sum() / rows**2
        rows = min(rows, share * (1 - share) / variance) if variance else len(np.unique(groups))
    added = float(ndtri(0.975)) ** 2 / rows
    middle = (share + added / 2) / (1 + added)
    margin = (added * share * (1 - share) + added**2 / 4) ** 0.5 / (1 + added)
    return 100 * max(0, min(share, middle - margin)), 100 * min(1, max(share, middle + margin))
