"""Drives one learner: seeds it, scores rows in bounded batches, and takes it through a scenario."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import Diverged, IconError, some
from icon_core.feature_maps import FeatureMap
from icon_core.learner import (
    Learner,
    Settings,
    State,
    Task,
    assign_state,
    plain_torch,
    scoring_batches,
    seeded,
    threads_for,
)
from icon_core.methods import method_named
from icon_core.metrics import auroc
from icon_core.optimisation import GradientSettings
from icon_core.scenarios import Indices, Scenario
from icon_core.space import FeatureSpace
from icon_core.statistics.shares import Additive

MAP_PREFIX = "feature_map:"


class Classifier(torch.nn.Module):
    """A learner, behind the feature map of `icon stabilize` if it has one."""

    kind_of = staticmethod(method_named)

    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__()
        kind = self.kind_of(method)
        if kind.needs_aligned_text and not space.text_aligned:
            raise IconError(f"{method} needs class texts in the same space as the images, as CLIP gives them.")
        self.method = method
        self.space = space
        self.seed = seed
        self.device = device
        if not kind.reads_inner(settings):
            space = replace(space, dimensions=space.own_dimensions, inner_dimensions=0)
        self.begin(settings, space)
        self.feature_map: FeatureMap | None = None

    def begin(self, settings: Settings, space: FeatureSpace) -> None:
        """With a learner that knows nothing."""
        with plain_torch(self.device), seeded(self.seed):
            self.learner = self.kind_of(self.method)(settings, space).to(self.device).eval()
        self.tasks_learned = 0

    @property
    def can_regroup(self) -> bool:
        return type(self.learner).regroup is not Learner.regroup

    @property
    def class_count(self) -> int:
        """For sizing the work. A learner's state does not tell it, so it is 0 unless a subclass knows."""
        return 0

    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: Tensor | None = None, **more: Any) -> None:
        """`more` are further fields of the `Task`."""
        # A seed for each task is what lets a resumed run end like an undisturbed one.
        with self._working_on(features, classes), seeded(self.seed, 1 + self.tasks_learned):
            # The copy is an ordinary tensor even if the caller's was made in inference mode.
            features = self.as_learned(features)
            labels = labels.to(self.device, copy=True)
            texts = None if texts is None else F.normalize(texts[:classes].to(self.device).float(), dim=1)
            more = {name: one.to(self.device) if isinstance(one, Tensor) else one for name, one in more.items()}
            self.learner.train().learn(Task(self.tasks_learned, features, labels, classes, texts, **more))
            self.learner.eval().prepare()
        self.tasks_learned += 1

    def regroup(self, places: Tensor) -> None:
        """Class c becomes class `places[c]`. Classes of one place are joined, and those of -1 are dropped.

        `catch_up` must follow.
        """
        used = places[places >= 0].unique()
        if not len(used) or len(used) != used[-1] + 1:
            raise IconError("At least one class must stay, and the new places must run from 0 without a gap.")
        self._change(lambda: self.learner.regroup(places.to(self.device)), "drop or join classes")

    def catch_up(self) -> None:
        if isinstance(learner := self.learner, Additive):
            self._change(learner.catch_up, "catch up")

    def require_mergeable(self, other: "Classifier") -> None:
        own = {"method": self.method, "features": self.space, **dict(self.learner.settings)}
        theirs = {"method": other.method, "features": other.space, **dict(other.learner.settings)}
        binding = [key for key in own if key not in self.learner._settings_free_in_a_merge]
        if differing := [f"{key} ({own[key]}, {theirs.get(key)})" for key in binding if own[key] != theirs.get(key)]:
            raise IconError(f"Learners that differ cannot be merged, and these differ in {some(differing, 3)}.")
        if self.feature_map is not None or other.feature_map is not None:
            raise IconError("A learner behind a feature map of icon stabilize cannot be merged.")
        if type(self.learner).append is Learner.append:
            raise IconError(f"{self.method} cannot be merged. icon, lda and ncm can.")

    def append(self, other: "Classifier") -> None:
        """Adds the classes of `other` after its own, from their states alone. `catch_up` must follow."""
        self.require_mergeable(other)
        self._change(lambda: self.learner.append(other.learner), "be merged")
        self.tasks_learned += other.tasks_learned

    @contextmanager
    def changing(self) -> Iterator[None]:
        with plain_torch(self.device), seeded(self.seed, 1 + self.tasks_learned):
            yield

    def _change(self, change: Callable[[], None], what: str) -> None:
        with self.changing():
            try:
                change()
            except NotImplementedError:
                raise IconError(f"{self.method} cannot {what}. icon, lda and ncm can.") from None
            self.learner.eval().prepare()

    def as_learned(self, features: Tensor) -> Tensor:
        """The features as the learner sees them in training."""
        return self.mapped(features, self.feature_map is not None and not self.feature_map.inference_only)

    def mapped(self, features: Tensor, with_map: bool = True) -> Tensor:
        features = features.to(self.device).float()
        features = self.feature_map(features) if with_map and self.feature_map is not None else features
        return features[:, : self.learner.space.dimensions]

    def scores(self, features: Tensor) -> Tensor:
        return self.learner.score(self.mapped(features))

    def novelties(self, features: Tensor) -> Tensor | None:
        return self.learner.novelty(self.mapped(features))

    @torch.no_grad()
    def top(
        self, features: Tensor, count: int = 1, among: int | None = None, by: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The best `count` of the first `among` classes for each row: probabilities and classes, on the CPU.

        `by` ranks the classes, given their probabilities.
        """
        values = []
        classes = []
        for batch in scoring_batches(features, self.class_count):
            scores = self._checked_scores(batch)[:, :among]
            best = (by(scores.softmax(1)) if by else scores).topk(min(count, scores.shape[1])).indices
            values.append(scores.softmax(1).gather(1, best).cpu())
            classes.append(best.cpu())
        return torch.cat(values), torch.cat(classes)

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> Tensor:
        batches = scoring_batches(features, self.class_count)
        return torch.cat([self._checked_scores(batch).softmax(1).cpu() for batch in batches])

    def novelty(self, features: Tensor) -> Tensor | None:
        """For each row, on the CPU: the share of the known classes' own images that look more familiar."""
        with self._working_on(features, self.class_count):
            parts = [self.novelties(batch) for batch in scoring_batches(features, self.class_count)]
        return None if parts[0] is None else torch.cat([part for part in parts if part is not None]).cpu()

    @contextmanager
    def _working_on(self, features: Tensor, classes: int) -> Iterator[None]:
        """However few the rows, a covariance has one for each dimension, and the means one for each class."""
        with plain_torch(self.device), threads_for(max(classes, *features.shape) * features.shape[1]):
            yield

    def _checked_scores(self, features: Tensor) -> Tensor:
        with self._working_on(features, self.class_count):
            scores = self.scores(features)
        if scores.isnan().any() or scores.isposinf().any():
            raise Diverged(f"{self.method} gave scores that are not numbers. If it is trained by gradient, lower lr.")
        return scores

    def state(self) -> State:
        mapping = {} if self.feature_map is None else self.feature_map.state_dict(prefix=MAP_PREFIX)
        return self.learner.state() | mapping

    @torch.no_grad()
    def load_state(self, state: State, tasks_learned: int) -> None:
        mapping = {name.removeprefix(MAP_PREFIX): t for name, t in state.items() if name.startswith(MAP_PREFIX)}
        if mapping:
            self.feature_map = FeatureMap(self.space.dimensions).to(self.device)
            assign_state(self.feature_map, mapping)
        self.learner.load_state({name: t for name, t in state.items() if not name.startswith(MAP_PREFIX)})
        self.tasks_learned = tasks_learned


@dataclass(frozen=True)
class Benchmark:
    """A scenario with its data. Labels and texts follow the scenario's class order."""

    scenario: Scenario
    train_features: Tensor
    train_labels: Tensor
    test_features: Tensor
    test_labels: Tensor
    texts: Tensor | None
    tuned_on: Tensor | None = field(default=None, kw_only=True)  # this and the next are of the training rows
    groups: Tensor | None = field(default=None, kw_only=True)

    def tested_rows(self, step: int) -> Indices:
        """In task order."""
        return np.concatenate(self.scenario.tested_after(step))


class Predictions(NamedTuple):
    """One entry for each of `Benchmark.tested_rows`."""

    labels: NDArray[np.int64]
    classes: NDArray[np.int64]
    confidences: NDArray[np.float64]
    correct: list[int]  # for each task

    @property
    def hits(self) -> NDArray[np.bool_]:
        return np.asarray(self.classes == self.labels)


class Step(NamedTuple):
    task: int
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
    ends = np.cumsum([len(task) for task in scenario.tested_after(step)[:-1]], dtype=int)
    correct = [int(hits.sum()) for hits in np.split(predictions == labels, ends)]
    return Predictions(labels, predictions, confidences, correct)


def novelty_auroc(classifier: Classifier, benchmark: Benchmark, step: int) -> float | None:
    """How well novelty tells the test rows of the classes not yet seen from those tested so far."""
    scenario = benchmark.scenario
    known = benchmark.tested_rows(step)
    rows = np.concatenate(scenario.test_rows)
    unknown = rows[benchmark.test_labels[rows].cpu().numpy() >= scenario.classes_seen[step]]
    known = known[~np.isin(known, unknown)]
    if not len(known) or not len(unknown):
        return None
    novelty = classifier.novelty(benchmark.test_features[np.concatenate([known, unknown])])
    return None if novelty is None else auroc(*np.split(novelty.double().numpy(), [len(known)]))


def run_tasks(classifier: Classifier, benchmark: Benchmark, first_step: int = 0, **more: Any) -> Iterator[Step]:
    """Hands the learner one task's rows and the texts of the classes seen, and nothing else but `more`."""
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
            columns = {"tuned_on": benchmark.tuned_on, "groups": benchmark.groups}
            own = {name: values[rows] for name, values in columns.items() if values is not None}
            classifier.learn(features, labels, classes, benchmark.texts, **own, **more)
        if classifier.device.type == "cuda":
            torch.cuda.synchronize(classifier.device)
        seconds = time.perf_counter() - start
        predictions = predict_tested(classifier, benchmark, step)
        yield Step(step, seconds, predictions, novelty_auroc(classifier, benchmark, step))
