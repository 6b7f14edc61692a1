"""`icon evaluate`: a run's results, checked against its stored model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.metrics import Breakdown, breakdown, extreme_edges, shift_breakdown
from icon_core.scenarios import Indices
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.environment.terminal import note
from icon_pipeline.runs.benchmarks import CachedBenchmark, load_benchmark
from icon_pipeline.runs.identity import warn_of_other_code
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.assessments import ByClass
from icon_pipeline.schema.runs import Check, Evaluation

# Another processor rounds differently, which can flip a row whose two best classes tie.
SHARE_THAT_MAY_DIFFER = 0.001


@dataclass(frozen=True)
class TestedRows:
    """A run's test rows, in the cache as it is now."""

    cache: Cache
    split: str
    rows: Rows
    positions: Indices  # among `rows`, of each row that the run was tested on; -1 where it is gone


def tested_rows(run: Run, cache: Cache) -> TestedRows:
    split, tested = "train" if run.scenario.validation else "test", run.history().arrays["rows"]
    if run.was_trained_on(cache):
        return TestedRows(cache, split, cache.load(split), tested)
    earlier = cache.earlier_rows(run.recipe.cache_fingerprint, split)
    if earlier is None:
        raise run.outdated_by(cache)
    return TestedRows(cache, split, earlier[0], earlier[1][tested])


def by_class(run: Run) -> ByClass:
    names, arrays = run.results().class_order, run.history().arrays
    return ByClass.of(names, *([names[label] for label in arrays[key].tolist()] for key in ("labels", "predictions")))


def evaluate_run(run: Run, device: torch.device, cache_path: Path | None = None) -> Evaluation:
    results, cache, classes = run.results(), run.find_cache(cache_path), by_class(run)
    tested, classifier = tested_rows(run, cache), run.model(device)
    warn_of_other_code(run)
    check, factors = None, dict[str, Breakdown]()
    if gone := int((tested.positions < 0).sum()):
        note(f"{gone:,} of the run's test rows are gone from {cache.path}, so these are its stored results, unchecked.")
    else:
        check = _check(run, classifier, torch.from_numpy(tested.rows.features[tested.positions]))
    if not run.was_trained_on(cache):
        note(f"{cache.path} has changed since. The results are on the rows that it had then.")
    elif tested.rows.factors or cache.views("test"):
        benchmark = load_benchmark(cache, run.scenario, device)
        factors = _measured_factors(classifier, benchmark)
        if not run.scenario.validation:
            factors |= _shifted_factors(classifier, benchmark, cache)
    recalls = {name: scores.recall for name, scores in classes.per_class.items()}
    return Evaluation(**dict(results), **dict(classes), class_accuracies=recalls, check=check, factors=factors)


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
    rows, factors = benchmark.tested_rows(len(benchmark.scenario) - 1), {}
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
            note(f"Passing over {table}, which is not yet complete.")
            continue
        views = cache.load(table)
        labels = benchmark.scenario.positions(views.labels)
        if (known := labels >= 0).any():
            ((name, column),) = views.factors.items()
            features, truths = torch.from_numpy(views.features[known]), torch.from_numpy(labels[known])
            title = f"{name} (shifted)" if name in benchmark.test.factors else name
            factors[title] = shift_breakdown(column[known], *_hits_and_scores(classifier, features, truths))
    return factors


def _hits_and_scores(
    classifier: Classifier, features: Tensor, labels: Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Whether each row is labelled right, and its probability of the true class."""
    hits, scores = [], []
    for batch, truth in zip(classifier.batches(features), classifier.batches(labels), strict=True):
        probabilities = classifier.probabilities(batch)
        hits.append(probabilities.argmax(1) == truth)
        scores.append(probabilities.gather(1, truth[:, None])[:, 0])
    return torch.cat(hits).numpy(), torch.cat(scores).double().numpy()
