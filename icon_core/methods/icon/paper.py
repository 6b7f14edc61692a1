"""ICON as published (Li, Zheng, Xiong, Wang and Huang, arXiv 2509.23027)."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from icon_core.flows import Gaussian, PosteriorFlow
from icon_core.learner import Learner, Task
from icon_core.methods.icon.network import Batch, IconNetwork, NetworkSettings
from icon_core.methods.memory import Memory
from icon_core.optimisation import shuffled_batches
from icon_core.space import FeatureSpace
from icon_core.statistics.input_map import InputMap, JoinedMap


class PaperSettings(NetworkSettings):
    """What the paper leaves open was chosen with benchmarks/paper_readings.py."""

    min_steps: int = Field(default=10, ge=1)  # a long likelihood stage bends the flow away from the classes
    head_steps: int = Field(default=200, ge=1)  # the fewest of the NCE stage
    dropout: float = Field(default=0.35, ge=0, lt=1)  # on the flow's input, or its couplings learn the rows by heart
    flow_blocks: int = Field(default=1, ge=0, le=64)
    flow_width: int = Field(default=16, ge=1, le=16_384)
    kl_weight: float = Field(default=0.005, ge=0)
    posterior_std: float = Field(default=0.6, gt=0)
    principal_axes: bool = False
    linear_coupling: bool = True

    def steps(self, rows: int, epochs: float | None = None) -> int:
        """`epochs` is None for the NCE stage."""
        return max(super().steps(rows, epochs), self.head_steps if epochs is None else 0)


class FlowLearner(Learner):
    """What both ICONs are made of: an input map, and the network on top of it."""

    def __init__(self, settings: NetworkSettings, space: FeatureSpace, network: IconNetwork) -> None:
        super().__init__(settings, space)
        self.input_map: InputMap | JoinedMap = InputMap(space.dimensions)
        self.network = network
        self.latest_pta: list[PosteriorFlow] = []  # in a list, which keeps it out of the state

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        flows = self.latest_pta if partial else [self.network.ata]
        return flows[0].mean(self.input_map(features)) if flows else None


class PaperIcon(FlowLearner):
    """Each exemplar is stored with its PTA posterior, so earlier PTA flows need not be kept."""

    defaults = PaperSettings()
    settings: PaperSettings

    def __init__(self, settings: PaperSettings, space: FeatureSpace) -> None:
        network = IconNetwork(settings, space, fixed_texts=True, sheared=settings.linear_coupling)
        super().__init__(settings, space, network)
        self.uses_texts = bool(space.text_dimensions) and settings.similarity == "cosine"
        self.memory = Memory(settings.memory, space.dimensions + 2 * self.network.ata.latent_dim)

    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.input_map.fit(task.features, self.settings.principal_axes)
        task = replace(task, features=self.input_map(task.features))
        pta = self.network.learn(task, self._batches(task), len(task.labels) + len(self.memory))
        self.latest_pta = [pta]
        self.memory.add(torch.cat([torch.cat([b, *pta(b)], 1) for b in task.features.split(8192)]), task.labels)

    def _batches(self, task: Task) -> Iterator[Batch]:
        """Every task so far gets the same share of a batch, as in the averages of Eq. 13 and 14."""
        size = self.settings.batch_size
        device = task.labels.device
        new = max(1, size // (task.index + 1)) if len(self.memory) else size
        features, labels = self.memory.joined_with(task.features, task.labels)
        anchors = Gaussian(*self.memory.rows[:, self.space.dimensions :].float().chunk(2, dim=1))
        for rows in shuffled_batches(len(task.labels), new, device):
            old = torch.randint(max(1, len(self.memory)), (size - new,), device=device)
            both = torch.cat([rows, len(task.labels) + old])
            thinned = F.dropout(features[both], self.settings.dropout)
            yield Batch(thinned, labels[both], len(rows), anchors.rows(old) if len(old) else None)

    def score(self, features: Tensor) -> Tensor:
        scores: Tensor = self.network(self.input_map(features))
        return scores


class JointIcon(PaperIcon):
    """Eq. 13 read literally: all tasks and all class texts at once."""

    defaults = PaperSettings(memory=0, head_steps=600, dropout=0.3, flow_blocks=2, flow_width=128, kl_weight=0.02)
    upper_bound = True
    sees_future = True
