"""Rows drawn class by class: those that are held out, and a bounded memory of exemplars."""

import torch
from torch import Tensor, nn

from icon_core.learner import Task
from icon_core.scenarios import hold_out_together, ranks_within_class


def ranks_by(priorities: Tensor, labels: Tensor) -> Tensor:
    """`ranks_within_class`, for tensors."""
    return torch.from_numpy(ranks_within_class(labels.cpu().numpy(), priorities.cpu().numpy())).to(labels.device)


def hold_out_rows(task: Task, quota: Tensor) -> Tensor:
    """Marks about `quota[c]` random rows of each class c: in whole groups, and none that the backbone was tuned on."""
    labels = task.labels
    barred = torch.zeros_like(labels, dtype=torch.bool) if task.tuned_on is None else task.tuned_on
    if task.groups is not None:
        strata, groups, wanted, kept = (one.cpu().numpy() for one in (labels, task.groups, quota, barred))
        held = hold_out_together(strata, groups, wanted, int(torch.randint(2**31, ())), kept)
        return torch.from_numpy(held).to(labels.device)
    ranks = ranks_by(torch.rand(len(labels), device=labels.device) + barred, labels)
    return (ranks < quota[labels]) & ~barred


def dealt_folds(labels: Tensor, groups: Tensor, folds: int) -> Tensor:
    """Each row's fold. A group has one, and each class's groups are dealt evenly."""
    _, groups = groups.unique(return_inverse=True)
    of_group = labels.new_zeros(int(groups.max()) + 1).scatter_reduce(0, groups, labels, "amax")
    return ((ranks_by(torch.rand(len(of_group), device=labels.device), of_group) + of_group) % folds)[groups]


class Memory(nn.Module):
    """Random rows of each class. Room that a small class cannot fill goes to the others."""

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.rows: Tensor = nn.Buffer(torch.zeros(0, width, dtype=torch.float16))
        self.labels: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        # drawn once for each row, so that a class met again stays a uniform sample
        self.priorities: Tensor = nn.Buffer(torch.zeros(0))

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, rows: Tensor, labels: Tensor) -> None:
        priorities = torch.cat([self.priorities, torch.rand(len(labels), device=labels.device)])
        labels = torch.cat([self.labels, labels])
        kept = (ranks_by(priorities, labels) + priorities.double()).argsort(stable=True)[: self.capacity]
        self.rows = torch.cat([self.rows, rows.clamp(-65_504, 65_504).half()])[kept]
        self.labels = labels[kept]
        self.priorities = priorities[kept]

    def regroup(self, places: Tensor) -> None:
        labels = places[self.labels]
        self.rows, self.labels, self.priorities = (t[labels >= 0] for t in (self.rows, labels, self.priorities))

    def joined_with(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([features, self.rows[:, : features.shape[1]].float()]), torch.cat([labels, self.labels])
