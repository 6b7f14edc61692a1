"""Linear discriminant analysis, from class means and one pooled covariance."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from icon_core.learner import Learner, Settings, Task
from icon_core.methods.baselines.closed_form import COSINE_TEMPERATURE
from icon_core.methods.memory import hold_out_rows
from icon_core.objectives import nce_logits
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import ClassMoments, with_ridge

SHRINKAGES = (0.5, 0.3, 0.7, 0.1, 0.9, 0.03, 0.01)  # a tie goes to the first
HELD_OUT_SHARE = 0.25
HELD_OUT_ROWS = 1000


class LdaSettings(Settings):
    shrinkage: float | None = Field(default=None, gt=0, le=1)  # None: chosen on held-out rows


class Lda(Learner):
    """The covariance is shrunk toward a multiple of the identity. All classes are as likely.

    Without a set shrinkage, held-out rows of every task vote on it, and on how whitened rows and means are compared:
    by distance, or by the cosine seen from the middle of the means.
    """

    defaults = LdaSettings()
    revision = 2
    hits: Tensor  # of held-out rows, by distance and by cosine, for each shrinkage

    def __init__(self, settings: LdaSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.moments = ClassMoments(space.dimensions)
        self.register_buffer("hits", torch.zeros(2, len(SHRINKAGES), dtype=torch.long))

    def learn(self, task: Task) -> None:
        features = F.normalize(task.features, dim=1)
        labels = task.labels
        if self.settings.shrinkage is None:
            counts = labels.bincount()
            quota = (counts * min(HELD_OUT_SHARE, HELD_OUT_ROWS / len(labels)) + 0.3).long()
            if (held := hold_out_rows(labels, quota, task.tuned_on)).any():
                without = copy.deepcopy(self.moments)
                without.add(features[~held], labels[~held], task.classes)
                self.hits = self.hits + _hits(without, features[held], labels[held])
        self.moments.add(features, labels, task.classes)

    def prepare(self) -> None:
        covariance = self.moments.covariance.double()
        shrinkage = self.settings.shrinkage
        self.by_cosine = False
        if shrinkage is None and self.hits.min() < self.hits.max():
            rule, position = divmod(int(self.hits.argmax()), len(SHRINKAGES))
            shrinkage = SHRINKAGES[position]
            self.by_cosine = bool(rule)
        shrinkage = shrinkage or oracle_shrinkage(covariance, self.moments.degrees_of_freedom)
        shrunk = with_ridge((1 - shrinkage) * covariance, shrinkage * max(self.moments.variance, 1e-9))
        self.middle = self.moments.means.mean(0)
        centred = (self.moments.means - self.middle).double()
        if self.by_cosine:
            whitener = torch.linalg.cholesky(shrunk).inverse().T
            self.whitener = whitener.float()
            self.directions = (centred @ whitener).float()
        else:
            weights = torch.linalg.solve(shrunk, centred.T)
            self.weights = weights.float()
            self.biases = (-0.5 * (centred.T * weights).sum(0)).float()

    def score(self, features: Tensor) -> Tensor:
        centred = F.normalize(features, dim=1) - self.middle
        if self.by_cosine:
            return nce_logits(centred @ self.whitener, self.directions, COSINE_TEMPERATURE)
        return torch.addmm(self.biases, centred, self.weights)

    def regroup(self, places: Tensor) -> None:
        self.moments.regroup(places)

    def _pool_again(self, features: Tensor, labels: Tensor) -> None:
        self.moments.pool_again(F.normalize(features, dim=1), labels)

    def append(self, other: Self) -> None:
        self.moments.append(other.moments)
        self.hits = self.hits + other.hits


def _hits(moments: ClassMoments, features: Tensor, labels: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(moments.covariance.double())
    middle = moments.means.mean(0)
    variances = variances.float().clamp_min(0)
    points, means = ((rows - middle) @ axes.float() for rows in (features, moments.means))
    hits = []
    for shrinkage in SHRINKAGES:
        scales = ((1 - shrinkage) * variances + shrinkage * max(moments.variance, 1e-9)).rsqrt()
        products = points * scales @ (means * scales).T
        lengths = (means * scales).norm(dim=1).clamp_min(1e-12)
        scores = torch.stack([products - lengths.square() / 2, products / lengths])
        hits.append((scores.argmax(2) == labels).sum(1))
    return torch.stack(hits, 1)


def oracle_shrinkage(covariance: Tensor, rows: int) -> float:
    """The OAS estimate of Chen, Wiesel, Eldar and Hero (2010), for as long as held-out rows have no preference."""
    squares = float(covariance.square().sum())
    trace = float(covariance.trace())
    distance = (rows + 1) * (squares - trace**2 / len(covariance))
    return min(1.0, (squares + trace**2) / distance) if distance > 0 else 1.0
