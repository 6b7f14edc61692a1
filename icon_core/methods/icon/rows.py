"""Which of a task's rows count, and which are scored before they are learned."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.learner import Task, grown
from icon_core.methods.icon.head_weights import BANK_ROWS
from icon_core.methods.memory import hold_out_rows, ranks_by
from icon_core.objectives import group_sums
from icon_core.statistics.moments import ShrunkMoments

FOLDS, ROWS_CROSS_SCORED, HELD_OUT_A_CLASS = 5, 800, 30


def some_rows(task: Task, chosen: Tensor) -> Task:
    tuned_on = None if task.tuned_on is None else task.tuned_on[chosen]
    return replace(task, features=task.features[chosen], labels=task.labels[chosen], tuned_on=tuned_on)


def one_row_a_burst(task: Task, leaders: Tensor) -> Task:
    """Rows of one leader become one, in the direction of their mean."""
    leaders, bursts = leaders.unique(return_inverse=True)
    if len(leaders) == len(bursts):
        return task
    tuned_on = None if task.tuned_on is None else bursts[task.tuned_on].bincount(minlength=len(leaders)) > 0
    sums = group_sums(F.normalize(task.features), bursts, len(leaders))
    return replace(task, features=sums, labels=task.labels[leaders], tuned_on=tuned_on)


def held_out(task: Task) -> Tensor:
    """An equal few rows of each class: about a fifth at most, and one of three."""
    counts = task.labels.bincount()
    most = min(HELD_OUT_A_CLASS, max(1, BANK_ROWS // int(counts.count_nonzero())))
    return hold_out_rows(task.labels, ((counts + 2) // FOLDS).clamp_max(most), task.tuned_on)


def folds(task: Task, earlier: ShrunkMoments, one_is_enough: bool) -> Iterator[tuple[Tensor, ShrunkMoments]]:
    """Rows to score, with moments that have all earlier rows and the task's other folds.

    Any row will do whose class has another, so a known class's single new row is scored too.
    """
    labels = task.labels
    ranks = ranks_by(torch.rand(len(labels), device=labels.device), labels)
    scorable = (grown(earlier.counts, task.classes) + labels.bincount(minlength=task.classes))[labels] > 1
    if task.tuned_on is not None:
        scorable &= ~task.tuned_on
    by_rank, wanted = ranks.argsort(stable=True), ROWS_CROSS_SCORED
    for fold in range(1 if one_is_enough else FOLDS):
        left_out = scorable & (ranks % FOLDS == fold)
        if len(rows := by_rank[left_out[by_rank]][:wanted]):
            others = earlier
            if not left_out.all():
                others = copy.deepcopy(earlier)
                others.add(task.features[~left_out], labels[~left_out], task.classes)
            wanted -= len(rows)
            yield rows, others
