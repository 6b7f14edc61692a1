"""Drives one learner: seeds it, hands it tasks, and scores rows in bounded batches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import Diverged, IconError
from icon_core.learner import (
    ROWS_SCORED_AT_ONCE,
    FeatureSpace,
    Recorder,
    Settings,
    SharedWork,
    State,
    Task,
    assign_state,
    seeded,
)
from icon_core.methods import method_named
from icon_core.stability.maps import FeatureMap

MAP_PREFIX = "feature_map:"


class Classifier(torch.nn.Module):
    """A learner, behind the feature map of `icon stabilize` if it has one. Calling it gives probabilities."""

    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__()
        kind = method_named(method)
        if kind.needs_aligned_text and not space.text_aligned:
            raise IconError(f"{method} needs class texts in the same space as the images, as CLIP gives them.")
        self.method, self.seed, self.device = method, seed, device
        with seeded(seed):
            self.learner = kind(settings, space).to(device).eval()
        self.feature_map: FeatureMap | None = None
        self.tasks_learned = 0

    @torch.no_grad()
    def learn(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        texts: Tensor | None = None,
        record: Recorder = lambda entry: None,
        shared: SharedWork | None = None,
        tuned_on: Tensor | None = None,
    ) -> None:
        features = self.as_learned(features)
        texts = None if texts is None else F.normalize(texts[:classes].to(self.device).float(), dim=1)
        tuned_on = None if tuned_on is None else tuned_on.to(self.device)
        task = Task(self.tasks_learned, features, labels.to(self.device), classes, texts, record, shared, tuned_on)
        # A seed for each task is what lets a resumed run end like an undisturbed one.
        with seeded(self.seed, 1 + self.tasks_learned):
            self.learner.train().learn(task)
            self.learner.eval().prepare()
        self.tasks_learned += 1

    def as_learned(self, features: Tensor) -> Tensor:
        """The features as the learner sees them in training."""
        if self.feature_map is None or self.feature_map.inference_only:
            return features.to(self.device).float()
        return self.mapped(features)

    def mapped(self, features: Tensor) -> Tensor:
        features = features.to(self.device).float()
        return features if self.feature_map is None else self.feature_map(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.learner.score(self.mapped(features)).softmax(1)

    @torch.no_grad()
    def top(self, features: Tensor, count: int = 1, among: int | None = None) -> tuple[Tensor, Tensor]:
        """The best `count` of the first `among` classes for each row: probabilities and classes, on the CPU."""
        values, classes = [], []
        for batch in features.split(ROWS_SCORED_AT_ONCE):
            scores = self._checked_scores(batch)[:, :among]
            best = scores.topk(min(count, scores.shape[1])).indices
            values.append(scores.softmax(1).gather(1, best).cpu())
            classes.append(best.cpu())
        return torch.cat(values), torch.cat(classes)

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> Tensor:
        return torch.cat(
            [self._checked_scores(batch).softmax(1).cpu() for batch in features.split(ROWS_SCORED_AT_ONCE)]
        )

    def _checked_scores(self, features: Tensor) -> Tensor:
        scores = self.learner.score(self.mapped(features))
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
            self.feature_map = FeatureMap(self.learner.space.dimensions).to(self.device)
            assign_state(self.feature_map, mapping)
        self.learner.load_state({name: t for name, t in state.items() if not name.startswith(MAP_PREFIX)})
        self.tasks_learned = tasks_learned
