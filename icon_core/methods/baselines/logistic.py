"""Multinomial logistic regression, fitted to convergence on each task and the exemplars."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from icon_core.learner import FeatureSpace, Learner, Settings, Task, grown
from icon_core.methods.memory import Memory
from icon_core.statistics.input_map import InputMap

MOST_STEPS = 100


class LogisticSettings(Settings):
    ridge: float = Field(default=100, gt=0)  # on the weights, against the summed loss, for inputs of unit variance
    memory: int = Field(default=2000, ge=0)


class Logistic(Learner):
    """The logits are adjusted for the classes' unequal numbers, as those of `replay` are."""

    defaults = LogisticSettings()
    weights: Tensor  # (classes, dimensions + 1), the biases last

    def __init__(self, settings: LogisticSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.input_map, self.memory = InputMap(space.dimensions), Memory(settings.memory, space.dimensions)
        self.register_buffer("weights", torch.zeros(0, space.dimensions + 1))

    def learn(self, task: Task) -> None:
        features, labels = self.memory.joined_with(task.features, task.labels)
        self.input_map.fit(features, rotate=False)
        inputs, log_priors = self._inputs(features), labels.bincount(minlength=task.classes).clamp_min(1).log()
        weights = grown(self.weights, task.classes).requires_grad_()
        optimiser = torch.optim.LBFGS(
            [weights], max_iter=MOST_STEPS, tolerance_change=1e-5, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            penalty = self.settings.ridge / 2 * weights.square().sum() / len(labels)
            total: Tensor = F.cross_entropy(inputs @ weights.T + log_priors, labels) + penalty
            total.backward()
            return total.detach()

        optimiser.step(loss)
        self.weights = weights.detach()
        self.memory.add(task.features, task.labels)

    def score(self, features: Tensor) -> Tensor:
        return self._inputs(features) @ self.weights.T

    def _inputs(self, features: Tensor) -> Tensor:
        """The constant is as long as a row, so that the ridge hardly holds the biases back."""
        return F.pad(self.input_map(features), (0, 1), value=self.space.dimensions**0.5)
