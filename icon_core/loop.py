"""The one loop that runs every method through a scenario."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.learner import Recorder, SharedWork
from icon_core.metrics import auroc
from icon_core.optimisation import GradientSettings
from icon_core.scenarios import Indices, Scenario


@dataclass(frozen=True)
class Benchmark:
    """A scenario with its data. Labels and texts follow the scenario's class order."""

    scenario: Scenario
    train_features: Tensor
    train_labels: Tensor
    test_features: Tensor
    test_labels: Tensor
    texts: Tensor | None
    tuned_on: Tensor | None = field(default=None, kw_only=True)  # of the training rows

    def tested_rows(self, step: int) -> Indices:
        """The test rows of the tasks up to `step`, in task order."""
        return np.concatenate(self.scenario.test_rows[: step + 1])


@dataclass(frozen=True)
class Predictions:
    """One entry for each of `Benchmark.tested_rows`."""

    labels: NDArray[np.int64]
    classes: NDArray[np.int64]
    confidences: NDArray[np.float64]
    correct: list[int]  # for each task

    @property
    def hits(self) -> NDArray[np.bool_]:
        return np.asarray(self.classes == self.labels)


@dataclass(frozen=True)
class Step:
    index: int
    seconds: float  # of training alone
    predictions: Predictions
    novelty_auroc: float | None


def predict_tested(classifier: Classifier, benchmark: Benchmark, step: int) -> Predictions:
    """Scores among all classes seen so far. The learner is told no task and no label."""
    rows = benchmark.tested_rows(step)
    scenario = benchmark.scenario
    labels = benchmark.test_labels[rows].cpu().numpy()
    predictions = labels[:0]
    confidences = np.zeros(0)
    if len(rows):
        probabilities, classes = classifier.top(benchmark.test_features[rows], among=scenario.classes_seen[step])
        predictions = classes[:, 0].numpy()
        confidences = probabilities[:, 0].double().numpy()
    ends = np.cumsum([len(task) for task in scenario.test_rows[:step]], dtype=int)
    correct = [int(hits.sum()) for hits in np.split(predictions == labels, ends)]
    return Predictions(labels, predictions, confidences, correct)


def novelty_auroc(classifier: Classifier, benchmark: Benchmark, step: int) -> float | None:
    """How well novelty tells the test rows of the classes not yet seen from those tested so far."""
    scenario = benchmark.scenario
    known = benchmark.tested_rows(step)
    rows = np.concatenate(scenario.test_rows)
    unknown = rows[benchmark.test_labels[rows].cpu().numpy() >= scenario.classes_seen[step]]
    if not len(known) or not len(unknown):
        return None
    novelty = classifier.novelty(benchmark.test_features[np.concatenate([known, unknown])])
    return None if novelty is None else auroc(*np.split(novelty.double().numpy(), [len(known)]))


def run_tasks(
    classifier: Classifier,
    benchmark: Benchmark,
    first_step: int = 0,
    record: Recorder = lambda entry: None,
    shared: SharedWork | None = None,
) -> Iterator[Step]:
    """Hands the learner one task's rows and the texts of the classes seen, and nothing else."""
    scenario = benchmark.scenario
    if isinstance(classifier.learner.settings, GradientSettings):
        # A process's first optimiser takes seconds to set up, and the clock would charge one method for that.
        torch.optim.AdamW([torch.zeros(1)])
    for step in range(first_step, len(scenario)):
        rows = scenario.train_rows[step]
        classes = scenario.classes_seen[step]
        if classifier.learner.sees_future:
            rows = np.concatenate(scenario.train_rows)
            classes = scenario.classes_seen[-1]
        start = time.perf_counter()
        if step == 0 or not classifier.learner.sees_future:
            features = benchmark.train_features[rows]
            labels = benchmark.train_labels[rows]
            tuned_on = None if benchmark.tuned_on is None else benchmark.tuned_on[rows]
            classifier.learn(features, labels, classes, benchmark.texts, record, shared, tuned_on)
        if classifier.device.type == "cuda":
            torch.cuda.synchronize(classifier.device)
        seconds = time.perf_counter() - start
        predictions = predict_tested(classifier, benchmark, step)
        yield Step(step, seconds, predictions, novelty_auroc(classifier, benchmark, step))
