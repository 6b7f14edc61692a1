"""Which rows make up each task, and the protocols that thin or mix the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
DEFAULT_SEED = 1993
DEFAULT_TASKS = 10
Random = np.random.Generator
LabelsAndTasks = tuple[Indices, Sequence[str]]


@dataclass(frozen=True)
class Scenario:
    """Tasks as row numbers. A learner knows a class by its position in `class_order`."""

    class_order: list[int]
    classes_seen: list[int]  # after each task
    train_rows: list[Indices]
    test_rows: list[Indices]
    main_classes: list[list[int]] | None = None  # where tasks are blurred, the positions that each is tested on
    tests_all_tasks: bool = False  # after every one, and not only those so far

    def __len__(self) -> int:
        return len(self.train_rows)

    def tested_after(self, step: int) -> list[Indices]:
        return self.test_rows if self.tests_all_tasks else self.test_rows[: step + 1]

    def positions(self, labels: Indices) -> Indices:
        """Each label's position in the class order, or -1 for a class that takes no part."""
        table = np.full(max(max(self.class_order), labels.max(initial=0)) + 1, -1)
        table[self.class_order] = np.arange(len(self.class_order))
        return table[labels]


def seeded_order(classes: Sequence[int], seed: int) -> list[int]:
    return [classes[position] for position in np.random.RandomState(seed).permutation(len(classes))]


def task_sizes(classes: int, tasks: int, first_task: int | None = None) -> list[int]:
    """Classes in each task. `tasks` counts the first, and where the split is uneven earlier tasks get more."""
    if first_task is None:
        if tasks > classes:
            raise IconError(f"{tasks} tasks need at least {tasks} classes, and there are {classes}. Lower --tasks.")
        return [classes // tasks + (task < classes % tasks) for task in range(tasks)]
    rest = classes - first_task
    if rest < tasks - 1 or (tasks == 1 and rest):
        raise IconError(f"{plural(classes, 'class')} cannot make {plural(tasks, 'task')}, the first of {first_task}.")
    return [first_task, *task_sizes(rest, tasks - 1)]


def incremental_sizes(classes: int, increment: int, first_task: int | None = None) -> list[int]:
    """The last task has what is left."""
    first = min(increment, classes) if first_task is None else first_task
    if first > classes:
        raise IconError(f"The first task cannot have {first} of {classes} classes.")
    return [first, *(min(increment, classes - start) for start in range(first, classes, increment))]


def by_class(order: Sequence[int], sizes: Sequence[int], train_labels: Indices, test_labels: Indices) -> Scenario:
    """Class-incremental: each task brings the next classes of `order`."""
    if sum(sizes) != len(order):
        raise IconError(f"The task sizes add up to {sum(sizes)}, and there are {len(order)} classes.")
    ends = np.cumsum(sizes).tolist()
    groups = [order[end - size : end] for end, size in zip(ends, sizes, strict=True)]
    train = [np.flatnonzero(np.isin(train_labels, group)) for group in groups]
    test = [np.flatnonzero(np.isin(test_labels, group)) for group in groups]
    return Scenario(list(order), ends, train, test)


def by_task_column(order: Sequence[int], names: Sequence[str], train: LabelsAndTasks, test: LabelsAndTasks) -> Scenario:
    """Tasks may share classes, as domains do."""

    def rows(labels: Indices, tasks: Sequence[str]) -> list[Indices]:
        wanted = np.isin(labels, order)
        column = np.array(tasks, dtype=str)
        return [np.flatnonzero(wanted & (column == name)) for name in names]

    return as_they_arrive(order, train[0], rows(*train), rows(*test))


def as_they_arrive(
    order: Sequence[int], labels: Indices, train_rows: list[Indices], test_rows: list[Indices]
) -> Scenario:
    """Classes are numbered by the first task that has them, and within that as in `order`."""
    arrived = dict[int, None]()
    seen = []
    for rows in train_rows:
        present = set(labels[rows].tolist())
        arrived.update(dict.fromkeys(label for label in order if label in present))
        seen.append(len(arrived))
    return Scenario(list(arrived), seen, train_rows, test_rows)


def ranks_within_class(labels: Indices, priorities: NDArray[Any] | None = None) -> Indices:
    """0 for each class's first row, or its row of the lowest priority, 1 for the next, and so on."""
    order = np.lexsort((labels,) if priorities is None else (priorities, labels))
    ranks = np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def hold_out(
    strata: Indices, share: float, seed: int, barred: Mask | None = None, groups: Indices | None = None
) -> Mask:
    """Marks `share` of each stratum's rows: at least one where there are two, and never all of them.

    No `barred` row is marked, even if the others are too few. Rows of one of the `groups` are marked together.
    """
    if groups is not None:
        return hold_out_together(strata, groups, share * np.bincount(strata), seed, barred)
    held = np.zeros(len(strata), dtype=bool)
    order = np.argsort(strata, kind="stable")
    labels, starts = np.unique(strata[order], return_index=True)
    for label, rows in zip(labels, np.split(order, starts[1:]), strict=False):
        count = min(max(1, round(share * len(rows))), len(rows) - 1) if share else 0
        drawn = np.random.default_rng([seed, label]).permutation(rows)
        held[(drawn if barred is None else drawn[~barred[drawn]])[:count]] = True
    return held


def hold_out_together(strata: Indices, groups: Indices, wanted: NDArray[Any], seed: int, barred: Mask | None) -> Mask:
    """Marks whole groups, so that each stratum has about the `wanted` number of rows marked, and never all of them."""
    sizes = np.bincount(strata)
    held = np.zeros(len(strata), dtype=bool)
    marked = np.zeros_like(sizes)
    members = np.split(np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1].cumsum()[:-1])
    for group in np.random.default_rng(seed).permutation(len(members)):
        own, counts = np.unique(strata[members[group]], return_counts=True)
        before = marked[own]
        after = marked[own] + counts
        is_first = wanted[own][before == 0].any()
        helps = is_first or np.abs(after - wanted[own]).sum() < np.abs(before - wanted[own]).sum()
        if helps and (after < sizes[own]).all() and (barred is None or not barred[members[group]].any()):
            marked[own] = after
            held[members[group]] = True
    return held


def dealt_by_tags(marks: NDArray[Any], shares: Sequence[float], seed: int, groups: Indices | None = None) -> Indices:
    """Each row's part, so that the parts have those `shares` of each tag, and an image of it if there are enough.

    The rarest tag is dealt first (Sechidis et al., 2011). Rows of one of the `groups` stay together.
    """
    _, units = np.unique(np.arange(len(marks)) if groups is None else groups, return_inverse=True)
    has = np.zeros((units.max(initial=-1) + 1, marks.shape[1] + 1), bool)
    np.logical_or.at(has, units, np.pad(marks > 0, ((0, 0), (0, 1)), constant_values=True))
    wanted = np.outer(shares, has.sum(0)).clip(1)
    parts = np.full(len(has), -1)
    order = np.random.default_rng(seed).permutation(len(has))
    for tag in np.argsort(has.sum(0), kind="stable"):
        for unit in order[has[order, tag] & (parts[order] < 0)]:
            parts[unit] = np.lexsort((-wanted[:, -1], -wanted[:, tag]))[0]
            wanted[parts[unit]] -= has[unit]
    return parts[units]


def linked(count: int, first: Indices, second: Indices) -> Indices:
    """For each of `count` rows, the first one that these pairs link it to, directly or through others."""
    from scipy.sparse import coo_array, csgraph

    _, sets = csgraph.connected_components(coo_array((np.ones(len(first)), (first, second)), shape=(count, count)))
    return _firsts(sets)


def joined_sets(*columns: NDArray[Any]) -> Indices:
    """Rows are linked by a value that they share in any column. An empty text or a zero links none."""
    rows = np.arange(len(columns[0]))
    firsts = [np.where(column.astype(bool), _firsts(column), rows) for column in columns]
    return linked(len(rows), np.tile(rows, len(columns)), np.concatenate(firsts))


def _firsts(values: NDArray[Any]) -> Indices:
    _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    return firsts[places]


def long_tailed(scenario: Scenario, labels: Indices, ratio: float, shuffled: bool, random: Random) -> Scenario:
    """Class sizes decay exponentially, from the largest class's to `ratio` of that (Liu et al., 2022)."""
    order = scenario.class_order
    counts = np.bincount(labels[np.concatenate(scenario.train_rows)])
    ranks = random.permutation(len(order)) if shuffled else np.arange(len(order))
    shares = np.zeros(len(counts))
    shares[order] = counts.max() * ratio ** (ranks / max(1, len(order) - 1)) / counts[order]

    def thinned(rows: Indices) -> Indices:
        quota = shares * np.bincount(labels[rows], minlength=len(shares))
        return rows[_ranks(labels[rows], random) < np.floor(quota + 1e-9).clip(1)[labels[rows]]]

    return replace(scenario, train_rows=[thinned(rows) for rows in scenario.train_rows])


def few_shot(scenario: Scenario, labels: Indices, shots: int, random: Random) -> Scenario:
    """Every task but the first keeps `shots` rows of each class (Tao et al., 2020)."""
    base, *later = scenario.train_rows
    return replace(scenario, train_rows=[base, *(rows[_ranks(labels[rows], random) < shots] for rows in later)])


def blurred(scenario: Scenario, labels: Indices, share: float, random: Random, pinned: Mask | None = None) -> Scenario:
    """Each task deals `share` of every class's rows out to the other tasks, evenly (Bang et al., 2021).

    A `pinned` row stays where it is.
    """
    tasks = len(scenario)
    rows = np.concatenate(scenario.train_rows)
    places = []
    for task, own in enumerate(scenario.train_rows):
        stays = np.zeros(len(own), dtype=bool) if pinned is None else pinned[own]
        counts = np.bincount(labels[own])
        quota = np.minimum((share * counts).round(), counts - 1)[labels[own]]
        ranks = _ranks(labels[own], random, last=stays)
        steps = 1 + (ranks + random.integers(tasks, size=len(counts))[labels[own]]) % max(1, tasks - 1)
        places.append(np.where((ranks < quota) & ~stays, (task + steps) % tasks, task))
    dealt = [np.sort(rows[np.concatenate(places) == task]) for task in range(tasks)]
    mixed = as_they_arrive(scenario.class_order, labels, dealt, scenario.test_rows)
    main = [np.unique(mixed.positions(labels[own])).tolist() for own in scenario.train_rows]
    return replace(mixed, main_classes=main)


def _ranks(labels: Indices, random: Random, last: Mask | bool = False) -> Indices:
    """Each row's place in a random order of its class."""
    return ranks_within_class(labels, random.random(len(labels)) + last)
