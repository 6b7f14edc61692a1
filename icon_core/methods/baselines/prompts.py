"""Baselines that learn prompts through a frozen text tower. They keep what it gave, and score without it."""

from typing import Protocol

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.learner import Learner, Task
from icon_core.methods.memory import Memory
from icon_core.objectives import CLIP_TEMPERATURE, nce_logits
from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.space import FeatureSpace

KEY_WEIGHT = 0.7
DIVERSITY_WEIGHT = 0.3
FIRST_KEY_STD = 0.02
FIRST_PROMPT_STD = 0.002


class PromptTower(Protocol):
    """A text tower that knows the names of the classes seen so far."""

    @property
    def width(self) -> int:
        """Of a word's embedding."""

    def __call__(self, prompts: Tensor, classes: Tensor | None) -> Tensor:
        """Embeddings (prompts, classes, dimensions) of each prompt before each name, or with None before no name.

        `prompts` (prompts, words, width) is added to the words of a plain prompt, so zeros leave that as it is.
        """


class PromptSettings(GradientSettings):
    batch_size: int = Field(default=256, ge=4, le=65_536)
    prompt_length: int = Field(default=4, ge=1, le=64)
    memory: int = Field(default=2000, ge=0)


class PromptLearner(Learner):
    needs_aligned_text = True

    def __init__(self, settings: PromptSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.tower: PromptTower | None = None  # set by whoever calls `learn`
        self.memory = Memory(settings.memory, space.dimensions)
        self.prompts = nn.Parameter(torch.zeros(0))
        self.class_vectors: Tensor = nn.Buffer(torch.zeros(0))

    def learn(self, task: Task) -> None:
        if self.tower is None:
            raise IconError("A method that learns prompts needs a text tower: train it on a cache, with icon train.")
        tower = self.tower
        features, labels = self.memory.joined_with(task.features, task.labels)
        features = F.normalize(features, dim=1)
        classes, labels = labels.unique(return_inverse=True)
        if not self.prompts.numel():
            self.prompts = nn.Parameter(self.first_prompts(tower.width).to(labels.device))
        batches = shuffled_batches(len(labels), self.settings.batch_size, labels.device)

        def losses() -> dict[str, Tensor]:
            rows = next(batches)
            return self.losses(tower, features[rows], labels[rows], classes)

        minimise(losses, self.parameters(), self.settings.steps(len(labels)), self.settings, "prompts", task.record)
        self.class_vectors = tower(self.final_prompts(features), torch.arange(task.classes, device=labels.device))
        self.memory.add(task.features, task.labels)

    def first_prompts(self, width: int) -> Tensor:
        raise NotImplementedError

    def losses(self, tower: PromptTower, features: Tensor, labels: Tensor, classes: Tensor) -> dict[str, Tensor]:
        """`labels` are positions in `classes`."""
        raise NotImplementedError

    def final_prompts(self, features: Tensor) -> Tensor:
        raise NotImplementedError


class Coop(PromptLearner):
    """One learned prompt for all classes (CoOp; Zhou, Yang, Loy and Liu, 2022), with exemplars."""

    defaults = PromptSettings()

    def first_prompts(self, width: int) -> Tensor:
        return torch.zeros(1, self.settings.prompt_length, width)

    def losses(self, tower: PromptTower, features: Tensor, labels: Tensor, classes: Tensor) -> dict[str, Tensor]:
        logits = nce_logits(features, tower(self.prompts, classes)[0], CLIP_TEMPERATURE)
        return {"cross_entropy": F.cross_entropy(logits, labels)}

    def final_prompts(self, features: Tensor) -> Tensor:
        return self.prompts

    def score(self, features: Tensor) -> Tensor:
        return nce_logits(features, self.class_vectors[0], CLIP_TEMPERATURE)


class AttriClipSettings(PromptSettings):
    prompt_length: int = Field(default=12, ge=1, le=64)
    attributes: int = Field(default=10, ge=2, le=1000)
    chosen_attributes: int = Field(default=3, ge=1)
    memory: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _has_enough_attributes(self) -> "AttriClipSettings":
        if self.chosen_attributes > self.attributes:
            raise ValueError("chosen_attributes cannot be more than attributes")
        return self


class AttriClip(PromptLearner):
    """A bank of keys and prompts, of which an image takes those whose keys are nearest (Wang et al., 2023).

    It keeps the class vectors of each choice that a training row has made, and a test row takes the best of those.
    """

    defaults = AttriClipSettings()

    def __init__(self, settings: AttriClipSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.keys = nn.Parameter(FIRST_KEY_STD * torch.randn(settings.attributes, space.dimensions))
        self.choices: Tensor = nn.Buffer(torch.zeros(0, settings.chosen_attributes, dtype=torch.long))

    def first_prompts(self, width: int) -> Tensor:
        return FIRST_PROMPT_STD * torch.randn(self.settings.attributes, self.settings.prompt_length, width)

    def losses(self, tower: PromptTower, features: Tensor, labels: Tensor, classes: Tensor) -> dict[str, Tensor]:
        nearness, chosen = self._nearest_keys(features)
        choices, own = chosen.unique(dim=0, return_inverse=True)
        logits = _logits_by_choice(features, tower(self.prompts[choices].flatten(1, 2), classes), own)
        alone = F.normalize(tower(self.prompts, None)[:, 0], dim=1)
        return {
            "cross_entropy": F.cross_entropy(logits, labels),
            "keys": KEY_WEIGHT * (1 - nearness.mean()),
            "diversity": DIVERSITY_WEIGHT * (alone @ alone.T).triu(1).abs().sum() * 2 / (len(alone) ** 2 - len(alone)),
        }

    def final_prompts(self, features: Tensor) -> Tensor:
        self.choices = torch.cat([self.choices, self._nearest_keys(features)[1]]).unique(dim=0)
        return self.prompts[self.choices].flatten(1, 2)

    def score(self, features: Tensor) -> Tensor:
        own = nce_logits(features, self.keys, 1)[:, self.choices].sum(2).argmax(1)
        return _logits_by_choice(F.normalize(features, dim=1), self.class_vectors, own)

    def _nearest_keys(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Their cosines, and their numbers in the bank's order."""
        nearness, chosen = nce_logits(features, self.keys, 1).topk(self.settings.chosen_attributes)
        return nearness, chosen.sort().values


def _logits_by_choice(unit_features: Tensor, vectors: Tensor, own: Tensor) -> Tensor:
    """`vectors` is (choices, classes, dimensions), and `own` has each row's choice."""
    cosines = torch.einsum("rd,kcd->rkc", unit_features, F.normalize(vectors, dim=2))
    return cosines.gather(1, own[:, None, None].expand(-1, 1, vectors.shape[1]))[:, 0] / CLIP_TEMPERATURE
