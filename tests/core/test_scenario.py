import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icon_core.errors import IconError
from icon_core.scenarios.tasks import by_class, by_task_column, hold_out, seeded_order, task_sizes


def test_the_usual_order():
    assert seeded_order(range(100), 1993)[:6] == [68, 56, 78, 8, 23, 84]


def test_task_sizes():
    assert task_sizes(19, 10) == [2] * 9 + [1]
    assert task_sizes(100, 6, first_task=50) == [50] + [10] * 5
    assert task_sizes(5, 1, first_task=5) == [5]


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
