"""How the default method trains its network: on a task's rows, beside samples of the earlier classes."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from icon_core.learner import Task
from icon_core.methods.icon.network import Batch
from icon_core.methods.icon.state import IconState

EXEMPLAR_SHARE = 0.1  # of the replayed rows
ANCHORED_SHARE = 0.25  # of the replayed rows, those that the KL is estimated on


def rehearse(state: IconState, task: Task, waiting: Tensor) -> None:
    """`waiting` counts each earlier class's rows that the network has not seen. Samples stand in for them."""
    if state.settings.nce_head:
        if waiting.any():
            features, labels = next(state.mixtures.batches(waiting.nonzero()[:, 0], int(waiting.sum())))
            task = replace(task, features=torch.cat([task.features, features]), labels=torch.cat([task.labels, labels]))
        _train_network(state, task)
    state.rehearsed = state.mixtures.moments.counts.clone()


def _train_network(state: IconState, task: Task) -> None:
    settings, counts = state.settings, task.labels.bincount(minlength=task.classes)
    if settings.statistical_replay:
        earlier = torch.arange(len(state.rehearsed), device=task.labels.device)
    else:
        earlier = state.memory.labels.unique()
    present = int(counts.count_nonzero())
    # The new task gets its fair share of a batch, or `new_share` if that is more.
    share = max(settings.new_share, present / (present + len(earlier)))
    new = max(1, min(round(share * settings.batch_size), settings.batch_size - bool(len(earlier))))
    if len(earlier):  # a few rows are not repeated until they fill their share
        new = min(new, 2 * len(task.labels))

    priors = (counts > 0) * (new / present)
    priors[earlier] += (settings.batch_size - new) / max(1, len(earlier))
    log_priors = priors.clamp_min(1e-3).log() if settings.adjust_logits else None
    rows = round(len(task.labels) / settings.new_share)
    state.latest_pta = [state.network.learn(task, _batches(state, task, earlier, new), rows, log_priors)]


def _batches(state: IconState, task: Task, earlier: Tensor, new: int) -> Iterator[Batch]:
    """Class-balanced batches. Until it is trained further, the ATA flow is the PTA flow of all earlier tasks."""
    settings, memory, earlier_pta = state.settings, state.memory, copy.deepcopy(state.network.ata)
    stored = old = settings.batch_size - new if len(earlier) else 0
    if settings.statistical_replay:
        stored = int(EXEMPLAR_SHARE * old) if len(memory) else 0
    streams = [_balanced(task.features, task.labels, new)]
    if stored:
        streams.append(_balanced(memory.rows.float(), memory.labels, stored))
    if old > stored:
        streams.append(state.mixtures.batches(earlier, old - stored))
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
