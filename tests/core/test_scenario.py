from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icon_core import scenarios
from icon_core.classifier import run_tasks
from icon_core.errors import IconError
from icon_core.metrics import Counts
from icon_core.scenarios import (
    blurred,
    by_class,
    by_task_column,
    few_shot,
    hold_out,
    incremental_sizes,
    long_tailed,
    seeded_order,
    task_sizes,
)
from samples import benchmark, classifier

LABELS = np.arange(1000) % 10
PLAIN = by_class(range(9, -1, -1), [4, 3, 3], LABELS, LABELS)


def test_the_usual_order():
    assert seeded_order(range(100), 1993)[:6] == [68, 56, 78, 8, 23, 84]


def test_task_sizes():
    assert task_sizes(19, 10) == [2] * 9 + [1]
    assert task_sizes(100, 6, first_task=50) == [50] + [10] * 5
    assert task_sizes(5, 1, first_task=5) == [5]
    assert incremental_sizes(100, 10, first_task=50) == [50] + [10] * 5
    assert incremental_sizes(25, 10) == [10, 10, 5]


@pytest.mark.parametrize("arguments", [(3, 4), (5, 3, 4), (5, 1, 4), (5, 2, 9)])
def test_impossible_splits(arguments):
    with pytest.raises(IconError, match="classes"):
        task_sizes(*arguments)


@given(st.lists(st.integers(0, 11), min_size=1, max_size=60), st.integers(1, 12), st.integers(0, 99))
def test_tasks_partition_the_rows(labels, tasks, seed):
    labels, order = np.array(labels), seeded_order(range(12), seed)
    scenario = by_class(order, task_sizes(12, tasks), labels, labels)
    assert sorted(np.concatenate(scenario.train_rows)) == list(range(len(labels)))
    for rows, start, end in zip(scenario.train_rows, [0, *scenario.classes_seen], scenario.classes_seen, strict=False):
        assert set(labels[rows]) <= set(order[start:end])
    assert np.array(order)[scenario.positions(labels)].tolist() == labels.tolist()


def test_domains_share_classes():
    split = np.array([2, 0, 0, 1, 2]), ["day", "day", "night", "night", "night"]
    scenario = by_task_column([0, 1, 2], ["day", "night"], split, split)
    assert (scenario.class_order, scenario.classes_seen) == ([0, 2, 1], [2, 3])
    assert [rows.tolist() for rows in scenario.train_rows] == [[0, 1], [2, 3, 4]]


@given(st.lists(st.integers(0, 5), max_size=80), st.floats(0.01, 0.99))
def test_hold_out_is_stratified_and_leaves_every_class_a_row(labels, share):
    labels = np.array(labels, dtype=int)
    held = hold_out(labels, share, seed=1)
    for label, rows in zip(*np.unique(labels, return_counts=True), strict=True):
        count = held[labels == label].sum()
        assert abs(count - share * rows) <= 1
        assert (rows > 1) <= count < rows


def rows_by_task(scenario):
    """(tasks, classes), with the classes in the plain order."""
    return np.array([np.bincount(LABELS[rows], minlength=10)[::-1] for rows in scenario.train_rows])


def test_few_shots_spare_the_base_task():
    assert rows_by_task(few_shot(PLAIN, LABELS, 5, np.random.default_rng(0))).sum(0).tolist() == [100] * 4 + [5] * 6


def test_a_long_tail_decays_exponentially():
    ordered, shuffled = (
        rows_by_task(long_tailed(PLAIN, LABELS, 0.01, is_shuffled, np.random.default_rng(0))).sum(0).tolist()
        for is_shuffled in (False, True)
    )
    assert ordered == [100, 59, 35, 21, 12, 7, 4, 2, 1, 1] == sorted(shuffled, reverse=True) != shuffled


@given(st.integers(0, 99))
def test_blurring_deals_out_a_share_of_each_class_and_no_pinned_row(seed):
    pinned = (np.arange(1000) < 500) & (LABELS == 9)
    scenario = blurred(PLAIN, LABELS, 0.1, np.random.default_rng(seed), pinned)
    assert np.array_equal(rows_by_task(scenario), np.where(rows_by_task(PLAIN), 90, 5))
    assert sorted(np.concatenate(scenario.train_rows)) == list(range(1000))
    assert pinned[scenario.train_rows[0]].sum() == 50 and scenario.test_rows == PLAIN.test_rows


def test_a_blurry_stream_is_tested_on_every_class_at_every_step():
    data = benchmark(tasks=3)
    scenario = scenarios.blurred(data.scenario, data.train_labels.numpy(), 0.2, np.random.default_rng(0))
    steps = run_tasks(classifier("ncm"), replace(data, scenario=replace(scenario, tests_all_tasks=True)))
    assert [(len(step.predictions.labels), len(step.predictions.correct)) for step in steps] == [(90, 3)] * 3
    counts = Counts([[8, 1, 1], [6, 9, 1], [5, 7, 9]], [10, 10, 10])
    assert (counts.average, counts.forgetting, counts.backward_transfer) == pytest.approx((470 / 9, 25, -25))
