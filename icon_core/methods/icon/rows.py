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

USUAL = 0.4  # this quantile of the squared distances in a class lies between its sets of near-duplicates, given three
NEAR = 0.2  # of that distance
SAME = 1e-6  # the squared distance between two unit rows that only rounding parts
GAP = 3.0  # in squared distance, from such a set to the next row. Narrow features are near without one
ROWS_COMPARED_AT_ONCE = 2048  # near-duplicates mostly follow each other
ROWS_FOR_THE_QUANTILE = 128
FOLDS = 5
ROWS_CROSS_SCORED = 800
HELD_OUT_A_CLASS = 30


def find_near_duplicates(features: Tensor, labels: Tensor) -> Tensor:
    """For each unit row, the first row of its class that it nearly duplicates, or else itself.

    Near is measured against the class's own spread, since all images of a fixed camera are near by any other measure.
    """
    leaders = torch.arange(len(labels), device=labels.device)
    for rows_of_class in labels.argsort(stable=True).split(labels.bincount().tolist()):
        for rows in rows_of_class.split(ROWS_COMPARED_AT_ONCE) if len(rows_of_class) > 1 else ():
            deviations = features[rows] - features[rows].mean(0)
            distances = torch.cdist(deviations, deviations).square().fill_diagonal_(0)
            usual = distances[:: -(-len(rows) // ROWS_FOR_THE_QUANTILE)].sort().values[:, 1:].quantile(USUAL)
            near = max(NEAR * float(usual), SAME)
            if (distances <= near).sum() == len(rows):  # each row is near itself alone
                continue
            firsts = _first_of_each_set(distances, near)
            # Where another class is as near, the small differences are what tells the two apart.
            heads = (firsts.bincount() > 1).nonzero()[:, 0]
            if not len(heads):
                continue
            is_near = features[rows[heads]] @ features.T >= 1 - near / 2
            contested = torch.isin(firsts, heads[(is_near & (labels != labels[rows[0]])).any(1)])
            leaders[rows] = torch.where(contested, rows, rows[firsts])
    return leaders


def _first_of_each_set(distances: Tensor, near: float) -> Tensor:
    firsts = torch.arange(len(distances), device=distances.device)
    crowded = (distances <= near).sum(1) > 1
    ordered = F.pad(distances[crowded].sort().values, (0, 1), value=torch.inf)
    ends_a_set = (ordered[:, :-1] <= near) & (ordered[:, 1:] > GAP * ordered[:, :-1])
    radii = (ordered[:, :-1] * ends_a_set).amax(1, keepdim=True)
    firsts[crowded] = (distances[crowded] <= radii).byte().argmax(1)
    return firsts


def some_rows(task: Task, chosen: Tensor) -> Task:
    tuned_on = None if task.tuned_on is None else task.tuned_on[chosen]
    return replace(task, features=task.features[chosen], labels=task.labels[chosen], tuned_on=tuned_on)


def without_near_duplicates(task: Task, leaders: Tensor) -> Task:
    """Rows of one leader are one observation. They become one row, in the direction of their mean."""
    leaders, sets = leaders.unique(return_inverse=True)
    if len(leaders) == len(sets):
        return task
    tuned_on = None if task.tuned_on is None else sets[task.tuned_on].bincount(minlength=len(leaders)) > 0
    sums = group_sums(F.normalize(task.features), sets, len(leaders))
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
    by_rank = ranks.argsort(stable=True)
    wanted = ROWS_CROSS_SCORED
    for fold in range(1 if one_is_enough else FOLDS):
        left_out = scorable & (ranks % FOLDS == fold)
        if len(rows := by_rank[left_out[by_rank]][:wanted]):
            others = earlier
            if not left_out.all():
                others = copy.deepcopy(earlier)
                others.add(task.features[~left_out], labels[~left_out], task.classes)
            wanted -= len(rows)
            yield rows, others
