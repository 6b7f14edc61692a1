import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from icon_core.metrics import (
    Counts,
    accuracy_interval,
    bootstrap_interval,
    calibration_error,
    margin_over_runs_and_rows,
    row_shares,
)


def test_a_table_with_unequal_tasks():
    counts = Counts([[8], [9, 16], [5, 14, 45]], totals=[10, 20, 50])
    assert counts.accuracy_matrix == [[80, None, None], [90, 80, None], [50, 70, 90]]
    assert counts.step_accuracies == pytest.approx([80, 2500 / 30, 80])
    assert counts.average == pytest.approx((80 + 2500 / 30 + 80) / 3)
    assert counts.last == 80
    assert counts.forgetting_by_task == [40, 10]
    assert counts.forgetting == 25
    assert counts.backward_transfer == -20


def test_one_and_two_tasks():
    one = Counts([[7]], [10])
    assert (one.average, one.last, one.forgetting, one.backward_transfer) == (70, 70, 0, 0)
    assert Counts([[9], [6, 1]], [10, 10]).forgetting == 30
    assert Counts([[6], [9, 1]], [10, 10]).forgetting == -30


def test_a_task_without_test_rows_counts_nowhere():
    counts = Counts([[0], [0, 8], [0, 6, 10]], [0, 10, 10])
    assert counts.step_accuracies == [None, 80, 80]
    assert (counts.average, counts.forgetting_by_task, counts.forgetting) == (80, [None, 20], 20)


def test_calibration_error():
    confidences, correct = np.array([0.9, 0.9, 0.3, 0.3]), np.array([True, False, True, False])
    assert calibration_error(confidences, correct) == pytest.approx(30)  # half at 40 points off, half at 20


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 999))
def test_metrics_agree_with_the_rows(totals, seed):
    random, ends = np.random.default_rng(seed), np.cumsum(totals)
    hits = [random.random(end) < 0.7 for end in ends]
    counts = Counts([[int(part.sum()) for part in np.split(row, ends[:s])] for s, row in enumerate(hits)], totals)
    assert counts.average == pytest.approx(100 * np.mean([row.mean() for row in hits]))
    assert row_shares(hits, ends[-1]).sum(0) == pytest.approx([counts.average, counts.last])
    assert counts.forgetting >= -counts.backward_transfer - 1e-9


def test_bootstrap_matches_the_normal_interval():
    differences = np.random.default_rng(0).normal(0.1, 1, (2000, 1))
    half_width = 1.96 * differences.std() * 2000**0.5
    expected = [differences.sum() - half_width, differences.sum() + half_width]
    assert bootstrap_interval(differences)[:, 0] == pytest.approx(expected, abs=0.1 * half_width)


@pytest.mark.parametrize(("runs", "of_runs", "of_rows"), [(3, 1, 0), (3, 0, 1), (3, 0.03, 1), (2, 0, 0), (8, 0.1, 0.5)])
def test_an_interval_covers_both_the_runs_and_the_rows(runs, of_runs, of_rows):
    """A thousand pairs of equal methods, one in each column."""
    noise = np.random.default_rng(0).normal
    differences = of_runs * noise(size=(runs, 1, 1000)) + of_rows * noise(size=(400, 1000))
    differences += 0.3 * noise(size=(runs, 400, 1000))
    excludes_zero = np.abs(differences.sum(1).mean(0)) > margin_over_runs_and_rows(differences)
    assert 0.01 <= excludes_zero.mean() <= 0.07


def test_an_accuracys_interval_counts_a_group_once():
    hits = np.arange(20) < 15
    assert accuracy_interval(hits) == pytest.approx(
        [100 * end for end in binomtest(15, 20).proportion_ci(method="wilson")]
    )
    assert accuracy_interval(hits.repeat(9), np.arange(20).repeat(9)) == pytest.approx(accuracy_interval(hits))
