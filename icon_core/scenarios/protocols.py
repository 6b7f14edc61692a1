"""Protocols that thin or mix a scenario's training rows. They compose, and leave the test rows alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from icon_core.scenarios.tasks import Indices, Scenario, as_they_arrive, ranks_within_class

Random = np.random.Generator


def long_tailed(scenario: Scenario, labels: Indices, ratio: float, shuffled: bool, random: Random) -> Scenario:
    """Class sizes decay exponentially, from the largest class's to `ratio` of that (Liu et al., 2022)."""
    order, counts = scenario.class_order, np.bincount(labels[np.concatenate(scenario.train_rows)])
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


def blurred(
    scenario: Scenario, labels: Indices, share: float, random: Random, pinned: NDArray[np.bool_] | None = None
) -> Scenario:
    """Each task deals `share` of every class's rows out to the other tasks, evenly (Bang et al., 2021).

    A `pinned` row stays where it is.
    """
    tasks, rows, places = len(scenario), np.concatenate(scenario.train_rows), []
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


def _ranks(labels: Indices, random: Random, last: NDArray[np.bool_] | bool = False) -> Indices:
    """Each row's place in a random order of its class."""
    return ranks_within_class(labels, random.random(len(labels)) + last)
