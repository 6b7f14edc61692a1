"""`icon evaluate`: a run's results, checked against its stored model."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.learner import ROWS_SCORED_AT_ONCE
from icon_core.loop import predict_tested
from icon_core.stability.breakdown import Breakdown, breakdown, extreme_edges, shift_breakdown
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment.terminal import note
from icon_pipeline.runs.benchmarks import CachedBenchmark, load_benchmark
from icon_pipeline.runs.identity import warn_of_other_code
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.runs import Check, Evaluation

# Another processor rounds differently, which can flip a row whose two best classes tie.
SHARE_THAT_MAY_DIFFER = 0.001


def evaluate_run(run: Run, device: torch.device, cache_path: Path | None = None) -> Evaluation:
    results, stored = run.results(), run.history().arrays["predictions"].numpy()
    cache = run.open_cache(cache_path)
    benchmark, classifier = load_benchmark(cache, run.scenario, device), run.model(device)
    warn_of_other_code(run)
    fresh = predict_tested(classifier, benchmark, len(benchmark.scenario) - 1)
    differing = int((fresh.classes != stored).sum())
    if differing > SHARE_THAT_MAY_DIFFER * len(stored) + (len(stored) > 100):
        raise IconError(
            f"The model in {run.path} labels {differing:,} of {len(stored):,} rows otherwise than when it was "
            "trained, so its results cannot be trusted. Train again, into another --out."
        )
    rows = np.bincount(fresh.labels, minlength=len(benchmark.class_names))
    hits = np.bincount(fresh.labels, fresh.hits, minlength=len(rows))
    by_class = zip(benchmark.class_names, hits, rows, strict=True)
    factors = _measured_factors(classifier, benchmark)
    if not run.scenario.validation:
        factors |= _shifted_factors(classifier, benchmark, cache)
    return Evaluation(
        **dict(results),
        class_accuracies={name: 100 * float(right / total) if total else None for name, right, total in by_class},
        check=Check(rows=len(stored), differing=differing),
        factors=factors,
    )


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
            values = column[known]
            hits, scores = _hits_and_scores(
                classifier, torch.from_numpy(views.features[known]), torch.from_numpy(labels[known])
            )
            title = f"{name} (shifted)" if name in benchmark.test.factors else name
            factors[title] = shift_breakdown(values, hits, scores)
    return factors


def _hits_and_scores(
    classifier: Classifier, features: Tensor, labels: Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Whether each row is labelled right, and its probability of the true class."""
    hits, scores = [], []
    for batch, truth in zip(features.split(ROWS_SCORED_AT_ONCE), labels.split(ROWS_SCORED_AT_ONCE), strict=True):
        probabilities = classifier.probabilities(batch)
        hits.append(probabilities.argmax(1) == truth)
        scores.append(probabilities.gather(1, truth[:, None])[:, 0])
    return torch.cat(hits).numpy(), torch.cat(scores).double().numpy()
