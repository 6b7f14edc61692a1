"""`icon evaluate`: a run's results, class by class, checked against its stored model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.metrics import Breakdown, ShiftBreakdown, breakdown, extreme_edges, shift_breakdown
from icon_core.scenarios import Indices
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.environment import log
from icon_pipeline.records import Frozen
from icon_pipeline.runs.config import CachedBenchmark, load_benchmark
from icon_pipeline.runs.folder import Results
from icon_pipeline.runs.store import Run, warn_of_other_code

# Another processor rounds differently, which can flip a row whose two best classes tie.
SHARE_THAT_MAY_DIFFER = 0.001


class ClassScores(Frozen):
    images: int
    recall: float | None
    precision: float | None


class Confusion(Frozen):
    label: str
    predicted: str
    images: int


class ByClass(Frozen):
    """All shares are in percent."""

    per_class: dict[str, ClassScores]
    confusions: list[Confusion]  # the most frequent first

    @classmethod
    def of(cls, classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]) -> Self:
        given = Counter(labels)
        chosen = Counter(predicted)
        pairs = Counter(zip(labels, predicted, strict=True))

        def scores(name: str) -> ClassScores:
            recall, precision = (100 * pairs[name, name] / n if n else None for n in (given[name], chosen[name]))
            return ClassScores(images=given[name], recall=recall, precision=precision)

        confusions = [Confusion(label=a, predicted=b, images=n) for (a, b), n in pairs.most_common() if a != b]
        return cls(per_class={name: scores(name) for name in (*classes, *given)}, confusions=confusions)

    @property
    def mean_recall(self) -> float | None:
        recalls = [scores.recall for scores in self.per_class.values() if scores.recall is not None]
        return sum(recalls) / len(recalls) if recalls else None


class Check(Frozen):
    rows: int
    differing: int  # rows that the stored model labels otherwise than training counted


class Evaluation(Results, ByClass):
    """What `icon evaluate` prints."""

    check: Check | None  # None if the cache no longer has the rows, so that the results are as they were stored
    factors: dict[str, ShiftBreakdown | Breakdown]


@dataclass(frozen=True)
class TestedRows:
    """A run's test rows, in the cache as it is now."""

    rows: Rows
    positions: Indices  # among `rows`, of each row that the run was tested on; -1 where it is gone


def tested_rows(run: Run, cache: Cache) -> TestedRows:
    split = "train" if run.scenario.validation else "test"
    tested = run.history().arrays["rows"]
    if run.was_trained_on(cache):
        return TestedRows(cache.load(split), tested)
    if not (earlier := cache.earlier(run.recipe.cache_fingerprint)):
        raise run.outdated_by(cache)
    rows = cache.load(split)
    return TestedRows(rows, positions_of(earlier.column(split)[tested], row_digests(rows.features)))


def evaluate_run(run: Run, device: torch.device, cache_path: Path | None = None) -> Evaluation:
    results = run.results()
    cache = run.find_cache(cache_path)
    tested = tested_rows(run, cache)
    classifier = run.model(device)
    warn_of_other_code(run)
    check = None
    factors = dict[str, Breakdown]()
    if gone := int((tested.positions < 0).sum()):
        log.info(f"{gone:,} of the run's test rows are gone from {cache.path}, so its stored results are unchecked.")
    else:
        check = _check(run, classifier, torch.from_numpy(tested.rows.features[tested.positions]))
    if not run.was_trained_on(cache):
        log.info(f"{cache.path} has changed since. The results are on the rows that it had then.")
    elif tested.rows.factors or cache.views("test"):
        benchmark = load_benchmark(cache, run.scenario, device)
        factors = _measured_factors(classifier, benchmark)
        if not run.scenario.validation:
            factors |= _shifted_factors(classifier, benchmark, cache)
    classes = ByClass.of(results.class_order, *run.labels_and_predictions())
    return Evaluation(**dict(results), **dict(classes), check=check, factors=factors)


def _check(run: Run, classifier: Classifier, features: Tensor) -> Check:
    stored = torch.from_numpy(run.history().arrays["predictions"])
    differing = int((classifier.top(features)[1][:, 0] != stored).sum()) if len(stored) else 0
    if differing > SHARE_THAT_MAY_DIFFER * len(stored) + (len(stored) > 100):
        raise IconError(
            f"The model in {run.path} labels {differing:,} of {len(stored):,} rows otherwise than when it was "
            "trained, so its results cannot be trusted. Train again, into another --out."
        )
    return Check(rows=len(stored), differing=differing)


def _measured_factors(classifier: Classifier, benchmark: CachedBenchmark) -> dict[str, Breakdown]:
    rows = benchmark.tested_rows(len(benchmark.scenario) - 1)
    factors = {}
    if benchmark.test.factors and len(rows):
        hits, scores = _hits_and_scores(classifier, benchmark.test_features[rows], benchmark.test_labels[rows].cpu())
        for name, column in benchmark.test.factors.items():
            if (known := ~np.isnan(column[rows])).any():
                values = column[rows][known]
                factors[name] = breakdown(values, hits[known], scores[known], extreme_edges(values))
    return factors


def _shifted_factors(classifier: Classifier, benchmark: CachedBenchmark, cache: Cache) -> dict[str, Breakdown]:
    factors: dict[str, Breakdown] = {}
    for table in cache.views("test"):
        if cache.table(table).missing():
            log.info(f"Passing over {table}, which is not yet complete.")
            continue
        views = cache.load(table)
        labels = benchmark.scenario.positions(views.labels)
        if (known := labels >= 0).any():
            ((name, column),) = views.factors.items()
            features = torch.from_numpy(views.features[known])
            truths = torch.from_numpy(labels[known])
            title = f"{name} (shifted)" if name in benchmark.test.factors else name
            factors[title] = shift_breakdown(column[known], *_hits_and_scores(classifier, features, truths))
    return factors


def _hits_and_scores(
    classifier: Classifier, features: Tensor, labels: Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Whether each row is labelled right, and its probability of the true class."""
    hits = []
    scores = []
    for batch, truth in zip(classifier.batches(features), classifier.batches(labels), strict=True):
        probabilities = classifier.probabilities(batch)
        hits.append(probabilities.argmax(1) == truth)
        scores.append(probabilities.gather(1, truth[:, None])[:, 0])
    return torch.cat(hits).numpy(), torch.cat(scores).double().numpy()
