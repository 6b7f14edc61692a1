"""Baselines that are trained by gradient steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.learner import Learner, Settings, Task, grown
from icon_core.methods.memory import Memory
from icon_core.objectives import CLIP_TEMPERATURE, Gaussian, gaussian_kl, nce_logits
from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import InputMap

MOST_STEPS = 100
PRIOR_WEIGHT = 0.001
FIRST_STD = 0.005
SMALLEST_STD = 0.001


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

    def __init__(self, settings: AdapterSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        size = space.dimensions
        narrow = max(1, space.dimensions // 4)
        down = nn.Linear(size, narrow, bias=False)
        self.bottleneck = nn.Sequential(down, nn.ReLU(), nn.Linear(narrow, size, bias=False), nn.ReLU())
        self.memory = Memory(settings.memory, size)
        self.texts: Tensor = nn.Buffer(torch.zeros(0, size))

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

    def __init__(self, settings: LogisticSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.input_map = InputMap(space.dimensions)
        self.memory = Memory(settings.memory, space.dimensions)
        # (classes, dimensions + 1), the biases last
        self.weights: Tensor = nn.Buffer(torch.zeros(0, space.dimensions + 1))

    def learn(self, task: Task) -> None:
        features, labels = self.memory.joined_with(task.features, task.labels)
        self.input_map.fit(features, rotate=False)
        inputs = self._inputs(features)
        log_priors = labels.bincount(minlength=task.classes).clamp_min(1).log()
        weights = grown(self.weights, task.classes).requires_grad_()
        search: Any = {"tolerance_change": 1e-5, "history_size": 10, "line_search_fn": "strong_wolfe"}
        optimiser = torch.optim.LBFGS([weights], max_iter=MOST_STEPS, **search)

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


class ClapSettings(GradientSettings):
    lr: float = Field(default=0.0001, gt=0, le=1e6)
    batch_size: int = Field(default=256, ge=4, le=65_536)
    epochs: float = Field(default=3, gt=0)
    consolidation_epochs: float = Field(default=2, ge=0)
    consolidation_rate: float = Field(default=0.1, gt=0)  # as a share of `lr`
    distillation: float = Field(default=1.5, ge=0)
    samples: int = Field(default=20, ge=1, le=1000)
    width: int = Field(default=2048, ge=1, le=65_536)
    memory: int = Field(default=2000, ge=1)


class Clap(Learner):
    """CLAP (Jha, Gong and Yao, 2024) on fixed prompts: each task's class texts pass through a probabilistic adapter.

    The authors' attention looks at the whole test batch. Here it sees the exemplars, so a row is scored alone.
    """

    defaults = ClapSettings()
    needs_aligned_text = True
    settings: ClapSettings

    def __init__(self, settings: ClapSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        size = space.dimensions
        self.attention = nn.TransformerDecoderLayer(size, 1, settings.width, activation="gelu")
        nn.init.zeros_(self.attention.norm3.weight)  # so that it starts as zero-shot
        self.memory = Memory(settings.memory, size)
        self.texts: Tensor = nn.Buffer(torch.zeros(0, size))
        self.owners: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))  # each class's adapter
        # (adapters, dimensions + 1, 2 · dimensions): the weights and biases of μ and σ
        self.adapters: Tensor = nn.Buffer(torch.zeros(0, size + 1, 2 * size))

    def learn(self, task: Task) -> None:
        assert task.texts is not None
        if task.classes > len(self.texts):
            self._add_adapter(task.texts[len(self.texts) :])
        self.texts = task.texts.clone()
        settings = self.settings
        unit = F.normalize(task.features, dim=1)
        rows = self.memory.joined_with(unit, task.labels)
        self._fit(task, *rows, self.owners[task.labels].unique().tolist(), settings, "train")
        self.memory.add(unit, task.labels)
        if task.index and settings.consolidation_epochs:
            gentle = {"lr": settings.lr * settings.consolidation_rate, "epochs": settings.consolidation_epochs}
            self.eval()
            rows = self.memory.rows.float(), self.memory.labels
            self._fit(task, *rows, range(len(self.adapters)), settings.model_copy(update=gentle), "consolidation")

    def prepare(self) -> None:
        if len(self.texts):
            fused = self._fused(self.memory.rows.float())
            self.class_vectors = (fused + self._posterior(fused, self.adapters.unbind()).mean).detach()

    def score(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ self.class_vectors.T / CLIP_TEMPERATURE

    def _add_adapter(self, texts: Tensor) -> None:
        """μ starts from the second moment of the task's texts."""
        size = self.space.dimensions
        adapter = self.adapters.new_zeros(1, *self.adapters.shape[1:])
        adapter[0, :size, :size] = texts.T @ texts / size
        adapter[0, size, size:] = math.log(FIRST_STD)
        self.owners = torch.cat([self.owners, self.owners.new_full((len(texts),), len(self.adapters))])
        self.adapters = torch.cat([self.adapters, adapter])

    def _fused(self, context: Tensor) -> Tensor:
        """A text attends to the images of `context`, and to the texts of its own task alone."""
        fused: Tensor = self.texts + self.attention(self.texts, context, self.owners[:, None] != self.owners)
        return fused

    def _posterior(self, fused: Tensor, adapters: Sequence[Tensor]) -> Gaussian:
        parts = F.pad(fused, (0, 1), value=1).split(self.owners.bincount().tolist())
        mean, spread = torch.cat([part @ adapter for part, adapter in zip(parts, adapters, strict=True)]).chunk(2, 1)
        return Gaussian(mean, (F.softplus(spread) + SMALLEST_STD).log())

    def _fit(
        self, task: Task, features: Tensor, labels: Tensor, live: Sequence[int], settings: ClapSettings, stage: str
    ) -> None:
        """Trains the `live` adapters, and in training mode the attention too."""
        adapters = [nn.Parameter(one) if index in live else one for index, one in enumerate(self.adapters)]
        is_live = torch.isin(self.owners, self.owners.new_tensor(live))
        classes = is_live.nonzero()[:, 0]
        other_task = self.owners[is_live, None] != self.owners
        batches = shuffled_batches(len(labels), settings.batch_size, labels.device)

        def losses() -> dict[str, Tensor]:
            rows = next(batches)
            with torch.set_grad_enabled(self.training):
                fused = self._fused(features[rows])
            posterior = self._posterior(fused, adapters)
            # A sampled class vector gives a normal logit, and logits are cheaper to draw.
            logits = features[rows] @ (fused + posterior.mean).T
            deviations = (features[rows].square() @ (2 * posterior.log_std).exp().T).sqrt()
            sampled = logits + deviations * torch.randn(settings.samples, *logits.shape, device=logits.device)
            own = posterior.rows(classes)
            likeness = (own.mean @ self.texts.T).masked_fill(other_task, -torch.inf)
            truth = labels[rows].repeat(settings.samples)
            unit_normal = Gaussian(*logits.new_zeros(2, 1, 1))
            return {
                "cross_entropy": F.cross_entropy(sampled.flatten(0, 1) / CLIP_TEMPERATURE, truth),
                "prior": PRIOR_WEIGHT * len(live) * gaussian_kl(own, unit_normal).mean(),
                "distillation": settings.distillation * len(live) * F.cross_entropy(likeness, classes),
            }

        trained = [one for one in adapters if isinstance(one, nn.Parameter)]  # which share the buffer's memory
        trained += self.attention.parameters() if self.training else []
        minimise(losses, trained, settings.steps(len(labels)), settings, stage, task.record)
