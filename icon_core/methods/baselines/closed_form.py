"""Baselines that need no gradient steps."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from icon_core.learner import Learner, Settings, Task, grown
from icon_core.objectives import group_sums, nce_logits
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import ClassMoments, with_ridge

CLIP_TEMPERATURE = 0.01
COSINE_TEMPERATURE = 0.05
# The learned classes add up their texts' votes, which would cost the named ones about six points.
LEAD_OF_THE_NAMED = 0.6


class ZeroShot(Learner):
    """Cosine to the texts of the classes seen (Continual-CLIP)."""

    needs_aligned_text = True
    texts: Tensor

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.register_buffer("texts", torch.zeros(0, space.text_dimensions))

    def learn(self, task: Task) -> None:
        assert task.texts is not None
        self.texts = task.texts.clone()

    def score(self, features: Tensor) -> Tensor:
        return nce_logits(features, self.texts, CLIP_TEMPERATURE)


class ClassMeans(Learner):
    """Cosine to the class means (SimpleCIL)."""

    sums: Tensor

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.register_buffer("sums", torch.zeros(0, space.dimensions))

    def learn(self, task: Task) -> None:
        self.sums = grown(self.sums, task.classes) + group_sums(task.features, task.labels, task.classes)

    def score(self, features: Tensor) -> Tensor:
        return nce_logits(features, self.sums, temperature=COSINE_TEMPERATURE)

    def regroup(self, places: Tensor) -> None:
        self.sums = group_sums(self.sums[places >= 0], places[places >= 0], int(places.max()) + 1)

    def append(self, other: Self) -> None:
        self.sums = torch.cat([self.sums, other.sums])


class FecamSettings(Settings):
    shrinkage: float = Field(default=0.8, gt=0)


class Fecam(Learner):
    """Mahalanobis distance under each class's shrunk, correlation-normalised covariance (Goswami et al., 2023)."""

    defaults = FecamSettings()
    counts: Tensor
    means: Tensor
    scatters: Tensor

    def __init__(self, settings: FecamSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.register_buffer("counts", torch.zeros(0, dtype=torch.long))
        self.register_buffer("means", torch.zeros(0, space.dimensions))
        self.register_buffer("scatters", torch.zeros(0, space.dimensions, space.dimensions))
        self.whiteners: dict[int, Tensor] = {}

    def learn(self, task: Task) -> None:
        self.counts = grown(self.counts, task.classes)
        self.means = grown(self.means, task.classes)
        self.scatters = grown(self.scatters, task.classes)
        for label in task.labels.unique().tolist():
            rows = F.normalize(task.features[task.labels == label], dim=1)
            one = ClassMoments(0)
            one.counts = self.counts[label, None]
            one.means = self.means[label, None]
            one.scatter = self.scatters[label]
            one.add(rows, task.labels.new_zeros(len(rows)), 1)
            self.counts[label] = one.counts[0]
            self.means[label] = one.means[0]
            self.scatters[label] = one.scatter
            self.whiteners.pop(label, None)

    def prepare(self) -> None:
        for label in set(range(len(self.counts))) - self.whiteners.keys():
            covariance = self.scatters[label].double()
            size = len(covariance)
            variance = max(float(covariance.diagonal().mean()), 1e-12)
            off_diagonal = max(0.0, float(covariance.sum() - covariance.trace()) / (size * (size - 1)))
            # The authors raise γ by hand for few-shot data; here it rises as rows get few.
            gamma = self.settings.shrinkage * (1 + size / int(self.counts[label]))
            shrunk = with_ridge(
                covariance + gamma * off_diagonal, gamma * max(variance - off_diagonal, 1e-3 * variance)
            )
            deviations = shrunk.diagonal().sqrt()
            lower = torch.linalg.cholesky(shrunk / deviations / deviations[:, None])
            identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
            self.whiteners[label] = torch.linalg.solve_triangular(lower, identity, upper=False).T.float()

    def score(self, features: Tensor) -> Tensor:
        unit = F.normalize(features, dim=1)
        means = F.normalize(self.means, dim=1)
        return -torch.stack([((unit - mean) @ self.whiteners[c]).square().sum(1) for c, mean in enumerate(means)], 1)


def with_named_classes(learned: Tensor, features: Tensor, texts: Tensor) -> Tensor:
    """Scores for the `learned` classes and then the named ones, from `texts` of both in that order.

    The texts choose between the two groups, and the learner among its own.
    """
    by_text = nce_logits(features[:, : texts.shape[1]], texts, CLIP_TEMPERATURE)
    of_learned = by_text[:, : learned.shape[1]]
    of_named = by_text[:, learned.shape[1] :]
    return torch.cat([learned.log_softmax(1) + of_learned.logsumexp(1, keepdim=True), of_named + LEAD_OF_THE_NAMED], 1)
