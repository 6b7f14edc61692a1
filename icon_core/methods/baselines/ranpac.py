"""RanPAC (McDonnell et al., 2023) without its first-task adapter: ridge regression on random ReLU features."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from icon_core.learner import Learner, Settings, Task, grown
from icon_core.objectives import group_sums
from icon_core.space import FeatureSpace

PANEL_COLUMNS = 1000
ROWS_AT_ONCE = 5000
ROWS_FOR_TUNING = 2500
RIDGES = tuple(10 ** (power / 2) for power in range(-6, 3))  # in units of a row's mean squared length


class RanpacSettings(Settings):
    columns: int = Field(default=10_000, ge=1, le=50_000)
    ridge: float | None = Field(default=None, gt=0)  # None: chosen on held-out rows of each task
    balance: float = Field(default=0, ge=0, le=1)  # a class's scores are divided by its rows to this power


class Ranpac(Learner):
    """HᵀH is symmetric, so only its lower panels are computed and kept."""

    defaults = RanpacSettings()
    projection: Tensor
    targets: Tensor
    weights: Tensor
    counts: Tensor  # kept only with `balance`

    def __init__(self, settings: RanpacSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        columns = settings.columns
        self.register_buffer("projection", torch.randn(space.dimensions, columns) * (2 / columns) ** 0.5)
        self.register_buffer("targets", torch.zeros(0, columns))
        self.register_buffer("weights", torch.zeros(columns, 0))
        if settings.balance:
            self.register_buffer("counts", torch.zeros(0, dtype=torch.long))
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
        if task.tuned_on is not None:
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
