"""Baselines that are trained by gradient steps."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.learner import Learner, Settings, Task, grown
from icon_core.methods.baselines.closed_form import CLIP_TEMPERATURE
from icon_core.methods.memory import Memory
from icon_core.objectives import nce_logits
from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.space import FeatureSpace
from icon_core.statistics.input_map import InputMap

MOST_STEPS = 100


class RehearsingLearner(Learner):
    """Cross-entropy on the new rows and the exemplars, with logits adjusted for the classes' unequal numbers."""

    memory: Memory

    def rehearse(self, task: Task) -> None:
        features, labels = self.memory.joined_with(task.features, task.labels)
        log_priors = labels.bincount(minlength=task.classes).clamp_min(1).log() * bool(len(self.memory))
        batches = shuffled_batches(len(labels), self.settings.batch_size, labels.device)

        def losses() -> dict[str, Tensor]:
            rows = next(batches)
            return {"cross_entropy": F.cross_entropy(self.score(features[rows]) + log_priors, labels[rows])}

        minimise(losses, self.parameters(), self.settings.steps(len(labels)), self.settings, "train", task.record)
        self.memory.add(task.features, task.labels)


class MlpSettings(GradientSettings):
    batch_size: int = Field(default=256, ge=4, le=65_536)
    min_steps: int = Field(default=50, ge=1)
    width: int = Field(default=1024, ge=1, le=65_536)
    dropout: float = Field(default=0.15, ge=0, lt=1)
    memory: int = Field(default=2000, ge=0)


class Replay(RehearsingLearner):
    """An MLP with one hidden layer, trained on each task and its exemplars."""

    defaults = MlpSettings()

    def __init__(self, settings: MlpSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.input_map = InputMap(space.dimensions)
        self.hidden = nn.Linear(space.dimensions, settings.width)
        self.output = nn.Parameter(torch.zeros(0, settings.width))
        self.memory = Memory(settings.memory, space.dimensions)

    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.input_map.fit(task.features)
        self.output = nn.Parameter(grown(self.output.detach(), task.classes))
        self.rehearse(task)

    def score(self, features: Tensor) -> Tensor:
        hidden = F.gelu(self.hidden(F.dropout(self.input_map(features), self.settings.dropout, self.training)))
        return hidden @ self.output.T


class Finetune(Replay):
    """The same MLP with no exemplars."""

    defaults = MlpSettings(memory=0)


class Joint(Replay):
    """The same MLP, trained afresh at each step on every row so far."""

    defaults = MlpSettings(memory=2**62)
    upper_bound = True

    def learn(self, task: Task) -> None:
        self.hidden.reset_parameters()
        self.input_map.fit(self.memory.joined_with(task.features, task.labels)[0])
        self.output = nn.Parameter(self.output.new_zeros(task.classes, self.settings.width))
        self.rehearse(task)


class AdapterSettings(GradientSettings):
    lr: float = Field(default=0.001, gt=0, le=1e6)
    ratio: float = Field(default=0.2, ge=0, le=1)
    memory: int = Field(default=2000, ge=0)


class Adapter(RehearsingLearner):
    """A residual bottleneck before the zero-shot head, with exemplars (CLIP-Adapter, Gao et al., 2024)."""

    defaults = AdapterSettings()
    needs_aligned_text = True
    texts: Tensor

    def __init__(self, settings: AdapterSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        size = space.dimensions
        narrow = max(1, space.dimensions // 4)
        self.bottleneck = nn.Sequential(
            nn.Linear(size, narrow, bias=False), nn.ReLU(), nn.Linear(narrow, size, bias=False), nn.ReLU()
        )
        self.memory = Memory(settings.memory, size)
        self.register_buffer("texts", torch.zeros(0, size))

    def learn(self, task: Task) -> None:
        assert task.texts is not None
        self.texts = task.texts.clone()
        self.rehearse(task)

    def score(self, features: Tensor) -> Tensor:
        unit = F.normalize(features, dim=1)
        return nce_logits(unit.lerp(self.bottleneck(unit), self.settings.ratio), self.texts, CLIP_TEMPERATURE)


class LogisticSettings(Settings):
    ridge: float = Field(default=100, gt=0)  # on the weights, against the summed loss, for inputs of unit variance
    memory: int = Field(default=2000, ge=0)


class Logistic(Learner):
    """The logits are adjusted for the classes' unequal numbers, as those of `replay` are."""

    defaults = LogisticSettings()
    weights: Tensor  # (classes, dimensions + 1), the biases last

    def __init__(self, settings: LogisticSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.input_map = InputMap(space.dimensions)
        self.memory = Memory(settings.memory, space.dimensions)
        self.register_buffer("weights", torch.zeros(0, space.dimensions + 1))

    def learn(self, task: Task) -> None:
        features, labels = self.memory.joined_with(task.features, task.labels)
        self.input_map.fit(features, rotate=False)
        inputs = self._inputs(features)
        log_priors = labels.bincount(minlength=task.classes).clamp_min(1).log()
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
