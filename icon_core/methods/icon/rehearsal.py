"""How the default method trains its network: on a task's rows, beside samples of the earlier classes."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from icon_core.flows import PosteriorFlow
from icon_core.learner import Task
from icon_core.methods.icon.network import Batch, IconNetwork
from icon_core.methods.icon.settings import IconSettings
from icon_core.methods.memory import Memory
from icon_core.statistics.mixtures import ClassMixtures

EXEMPLAR_SHARE = 0.1  # of the replayed rows
ANCHORED_SHARE = 0.25  # of the replayed rows, those that the KL is estimated on


@dataclass(frozen=True)
class Rehearsal:
    settings: IconSettings
    network: IconNetwork
    mixtures: ClassMixtures
    memory: Memory

    def train(self, task: Task, known: int) -> PosteriorFlow:
        """Replays the first `known` classes, and returns the task's PTA flow."""
        settings, device = self.settings, task.labels.device
        counts = task.labels.bincount(minlength=task.classes)
        earlier = torch.arange(known, device=device) if settings.statistical_replay else self.memory.labels.unique()
        present = int(counts.count_nonzero())
        # The new task gets its fair share of a batch, or `new_share` if that is more.
        share = max(settings.new_share, present / (present + len(earlier)))
        new = max(1, min(round(share * settings.batch_size), settings.batch_size - bool(len(earlier))))
        if len(earlier):  # a few rows are not repeated until they fill their share
            new = min(new, 2 * len(task.labels))

        priors = (counts > 0) * (new / present)
        priors[earlier] += (settings.batch_size - new) / max(1, len(earlier))
        log_priors = priors.clamp_min(1e-3).log() if settings.adjust_logits else None
        batches = self._batches(task, earlier, new)
        rows = round(len(task.labels) / settings.new_share)
        return self.network.learn(task, batches, rows, log_priors)

    def _batches(self, task: Task, earlier: Tensor, new: int) -> Iterator[Batch]:
        """Class-balanced batches. Until it is trained further, the ATA flow is the PTA flow of all earlier tasks."""
        settings, earlier_pta = self.settings, copy.deepcopy(self.network.ata)
        old = settings.batch_size - new if len(earlier) else 0
        stored = old if not settings.statistical_replay else int(EXEMPLAR_SHARE * old) if len(self.memory) else 0
        streams = [_balanced(task.features, task.labels, new)]
        if stored:
            streams.append(_balanced(self.memory.rows.float(), self.memory.labels, stored))
        if old > stored:
            streams.append(self.mixtures.batches(earlier, old - stored))
        anchored = math.ceil(ANCHORED_SHARE * old) if settings.kl_weight else 0

        def batch() -> Batch:
            with torch.no_grad():
                features, labels = (torch.cat(parts) for parts in zip(*map(next, streams), strict=True))
                return Batch(features, labels, new, earlier_pta(features[-anchored:]) if anchored else None)

        return iter(batch, None)


def _balanced(features: Tensor, labels: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches without end in which every class is as likely, and a class's rows take turns."""
    present, counts = labels.unique(return_counts=True)
    each = max(len(labels) // len(present), -(-size // len(present)))
    turns = torch.arange(each, device=labels.device)
    starts = (counts.cumsum(0) - counts)[:, None]
    while True:
        order = torch.randperm(len(labels), device=labels.device)
        rows = order[labels[order].argsort(stable=True)][starts + turns % counts[:, None]].flatten()
        rows = rows[torch.randperm(len(rows), device=labels.device)]
        for batch in rows[: len(rows) // size * size].split(size):
            yield features[batch], labels[batch]
