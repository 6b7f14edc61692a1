"""Baselines that need no gradient steps."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.learner import Learner, Settings, Task, grown
from icon_core.methods.memory import hold_out_rows
from icon_core.objectives import CLIP_TEMPERATURE, group_sums, nce_logits
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import ClassMoments, ClassSums, with_ridge
from icon_core.statistics.shares import Additive

COSINE_TEMPERATURE = 0.05
# The learned classes add up their texts' votes, which would cost the named ones about six points.
LEAD_OF_THE_NAMED = 0.6
SHRINKAGES = (0.5, 0.3, 0.7, 0.1, 0.9, 0.03, 0.01)  # a tie goes to the first
HELD_OUT_SHARE = 0.25
HELD_OUT_ROWS = 1000
PANEL_COLUMNS = 1000
ROWS_AT_ONCE = 5000
ROWS_FOR_TUNING = 2500
RIDGES = tuple(10 ** (power / 2) for power in range(-6, 3))  # in units of a row's mean squared length


class ZeroShot(Learner):
    """Cosine to the texts of the classes seen (Continual-CLIP)."""

    needs_aligned_text = True

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.texts: Tensor = nn.Buffer(torch.zeros(0, space.text_dimensions))

    def learn(self, task: Task) -> None:
        assert task.texts is not None
        self.texts = task.texts.clone()

    def reword(self, texts: Tensor) -> None:
        self.texts = texts

    def score(self, features: Tensor) -> Tensor:
        return nce_logits(features, self.texts, CLIP_TEMPERATURE)


class ClassMeans(ClassSums, Additive):
    """Cosine to the class means (SimpleCIL)."""

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        Additive.__init__(self, settings, space)
        self.sums = nn.Buffer(torch.zeros(0, space.dimensions))

    def learn(self, task: Task) -> None:
        self.add(task.features, task.labels, task.classes)

    def score(self, features: Tensor) -> Tensor:
        return nce_logits(features, self.sums, temperature=COSINE_TEMPERATURE)

    @property
    def statistics(self) -> ClassSums:
        return self

    def no_statistics(self) -> ClassSums:
        return ClassSums(self.space.dimensions)

    def restate(self, statistics: ClassSums) -> None:
        self.sums = statistics.sums

    def means(self, counts: Tensor) -> Tensor:
        return self.sums / counts.clamp_min(1)[:, None]


class FecamSettings(Settings):
    shrinkage: float = Field(default=0.8, gt=0)


class Fecam(Learner):
    """Mahalanobis distance under each class's shrunk, correlation-normalised covariance (Goswami et al., 2023)."""

    defaults = FecamSettings()

    def __init__(self, settings: FecamSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.counts: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.means: Tensor = nn.Buffer(torch.zeros(0, space.dimensions))
        self.scatters: Tensor = nn.Buffer(torch.zeros(0, space.dimensions, space.dimensions))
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
            ridge = gamma * max(variance - off_diagonal, 1e-3 * variance)
            shrunk = with_ridge(covariance + gamma * off_diagonal, ridge)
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


class LdaSettings(Settings):
    shrinkage: float | None = Field(default=None, gt=0, le=1)  # None: chosen on held-out rows


class Lda(Additive):
    """The covariance is shrunk toward a multiple of the identity. All classes are as likely.

    Without a set shrinkage, held-out rows of every task vote on it, and on how whitened rows and means are compared:
    by distance, or by the cosine seen from the middle of the means.
    """

    defaults = LdaSettings()
    revision = 2

    def __init__(self, settings: LdaSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.moments = ClassMoments(space.dimensions)
        # of held-out rows, by distance and by cosine, for each shrinkage
        self.hits: Tensor = nn.Buffer(torch.zeros(2, len(SHRINKAGES), dtype=torch.long))

    def learn(self, task: Task) -> None:
        features = F.normalize(task.features, dim=1)
        labels = task.labels
        if self.settings.shrinkage is None:
            quota = (labels.bincount() * min(HELD_OUT_SHARE, HELD_OUT_ROWS / len(labels)) + 0.3).long()
            if (held := hold_out_rows(task, quota)).any():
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

    @property
    def statistics(self) -> ClassMoments:
        return self.moments

    def no_statistics(self) -> ClassMoments:
        return ClassMoments(self.space.dimensions)

    def restate(self, statistics: ClassMoments) -> None:
        self.moments = statistics

    def means(self, counts: Tensor) -> Tensor:
        return self.moments.means

    def summed(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(features, dim=1), labels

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


class RanpacSettings(Settings):
    columns: int = Field(default=10_000, ge=1, le=50_000)
    ridge: float | None = Field(default=None, gt=0)  # None: chosen on held-out rows of each task
    balance: float = Field(default=0, ge=0, le=1)  # a class's scores are divided by its rows to this power


class Ranpac(Learner):
    """Ridge regression on random ReLU features (McDonnell et al., 2023). HᵀH is kept as its lower panels."""

    defaults = RanpacSettings()

    def __init__(self, settings: RanpacSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        columns = settings.columns
        self.projection: Tensor = nn.Buffer(torch.randn(space.dimensions, columns) * (2 / columns) ** 0.5)
        self.targets: Tensor = nn.Buffer(torch.zeros(0, columns))
        self.weights: Tensor = nn.Buffer(torch.zeros(columns, 0))
        if settings.balance:
            self.counts: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))  # kept only with `balance`
        self.starts = range(0, columns, PANEL_COLUMNS)
        for start in self.starts:
            self.register_buffer(f"panel_{start}", torch.zeros(columns - start, min(PANEL_COLUMNS, columns - start)))

    def expand(self, features: Tensor) -> Tensor:
        return (F.normalize(features, dim=1) @ self.projection).relu_()

    def learn(self, task: Task) -> None:
        self.targets = grown(self.targets, task.classes)
        for features, labels in zip(task.features.split(ROWS_AT_ONCE), task.labels.split(ROWS_AT_ONCE), strict=True):
            hidden = self.expand(features)
            self.targets += group_sums(hidden, labels, task.classes)
            for start in self.starts:
                self.get_buffer(f"panel_{start}").addmm_(hidden[:, start:].T, hidden[:, start : start + PANEL_COLUMNS])
        ridge = self.settings.ridge or self._choose_ridge(task)
        while not self._solve(ridge):
            ridge *= 10
        if self.settings.balance:
            self.counts = grown(self.counts, task.classes) + task.labels.bincount(minlength=task.classes)
            self.weights *= (self.counts.max() / self.counts.clamp_min(1)) ** self.settings.balance
        task.record({"stage": "ridge", "ridge": ridge})

    def _solve(self, ridge: float) -> bool:
        """False if the ridge is too small for float32."""
        system = self.targets.new_zeros(self.settings.columns, self.settings.columns).T  # LAPACK's own layout
        for start in self.starts:
            system[start:, start : start + PANEL_COLUMNS] = self.get_buffer(f"panel_{start}")
        system.diagonal().add_(ridge)
        failed = torch.empty((), dtype=torch.int32, device=system.device)
        torch.linalg.cholesky_ex(system, out=(system, failed))
        if not failed:
            halfway = torch.linalg.solve_triangular(system, self.targets.T, upper=False)
            self.weights = torch.linalg.solve_triangular(system.T, halfway, upper=True).contiguous()
        return not failed

    def _choose_ridge(self, task: Task) -> float:
        """The authors' rule, the least squared error on a fifth of the task, solved in the small dual form."""
        rows = torch.randperm(len(task.labels), device=task.labels.device)[:ROWS_FOR_TUNING]
        fit = len(rows) * 4 // 5
        if task.groups is not None:
            held = hold_out_rows(task.only(rows), task.labels[rows].bincount() / 5)
            rows = rows[held.argsort(stable=True)]
            fit = int((~held).sum())
        elif task.tuned_on is not None:
            rows = rows[task.tuned_on[rows].argsort(descending=True, stable=True)]
            fit = max(fit, int(task.tuned_on[rows].sum()))
        if fit in (0, len(rows)):
            return 1.0
        hidden = self.expand(task.features[rows])
        targets = F.one_hot(task.labels[rows].unique(return_inverse=True)[1]).float()
        kernel = hidden @ hidden[:fit].T
        identity = torch.eye(fit, device=kernel.device)

        def error(ridge: float) -> float:
            dual = torch.cholesky_solve(targets[:fit], torch.linalg.cholesky(kernel[:fit] + ridge * identity))
            return float(F.mse_loss(kernel[fit:] @ dual, targets[fit:]))

        return min(RIDGES, key=error)

    def score(self, features: Tensor) -> Tensor:
        return self.expand(features) @ self.weights
