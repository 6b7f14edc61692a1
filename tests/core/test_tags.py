import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score

from icon_core import metrics
from icon_core.errors import Overlap
from icon_core.learner import Settings, seeded, state_bytes
from icon_core.methods import tags
from icon_core.scenarios import dealt_by_tags
from icon_core.space import FeatureSpace
from samples import tagged_rows

ARRAYS = tagged_rows(train=400, test=2000)
FEATURES, TEST = (torch.tensor(ARRAYS[f"{split}/features"]).float() for split in ("train", "test"))
MARKS, TRUTHS = (torch.tensor(ARRAYS[f"{split}/labels"]) for split in ("train", "test"))
ROWS = torch.arange(len(MARKS))


def learned(*batches, method="icon", texts=False):
    """Each batch is rows, their marks and a source."""
    learner = tags.TAG_METHODS[method](Settings(), FeatureSpace(16, 16, texts))
    learner.arrange(torch.full((4,), -1))
    if texts:
        learner.texts = torch.nn.functional.normalize(torch.tensor(ARRAYS["text_embeddings"]).float()).T
    with seeded(0):
        for rows, marks, source in batches:
            learner.add(FEATURES[rows], marks[rows], rows, source)
    return learner


def only(*asked):
    return torch.where(torch.isin(torch.arange(4), torch.tensor(asked)), MARKS, -1)


def map_of(learner):
    return metrics.mean_average_precision(learner.score(TEST).numpy(), TRUTHS.numpy())


@pytest.fixture
def one_ridge(monkeypatch):
    monkeypatch.setattr(tags, "RIDGES", (1.0,))


def test_each_tag_is_a_ridge_regression_on_the_rows_that_were_asked(one_ridge):
    marks = MARKS.masked_fill(torch.rand(MARKS.shape, generator=torch.Generator().manual_seed(0)) < 0.4, -1)
    learner = learned((ROWS, marks, 1))
    unit = torch.nn.functional.normalize(FEATURES)
    for tag, own in enumerate(marks.T):
        reference = Ridge(float(unit.var(0, correction=0).sum())).fit(unit[own >= 0], own[own >= 0].float())
        np.testing.assert_allclose(learner.weights[:-1, tag], reference.coef_, atol=2e-3)
    before = learner.weights.clone()
    learner.refit(torch.ones(4, dtype=torch.bool))
    torch.testing.assert_close(learner.weights, before, atol=1e-3, rtol=0)


def test_batches_with_all_tags_add_up_to_one_batch(one_ridge):
    parts = learned(*((rows, MARKS, source) for source, rows in enumerate(ROWS.split(20))))
    torch.testing.assert_close(parts.weights, learned((ROWS, MARKS, 1)).weights, atol=1e-3, rtol=0)
    assert len(parts.grams) == tags.MOST_SHARES


def test_a_tag_that_was_not_asked_is_not_absent():
    first = ROWS[:200], only(0, 1), 1
    both = learned(first, (ROWS[200:], only(2, 3), 1))
    assert torch.equal(both.score(TEST)[:, :2], learned(first).score(TEST)[:, :2])
    assert map_of(both) > map_of(learned((ROWS, MARKS, 1))) - 1


def test_a_tag_goes_on_learning_after_its_rows_were_pooled_with_others():
    batches = [(rows, only(at % 4), 1) for at, rows in enumerate(ROWS.split(10))]
    at_once = learned((ROWS, torch.cat([marks[rows] for rows, marks, _ in batches]), 1))
    assert map_of(learned(*batches)) > max(map_of(at_once) - 1, map_of(learned(*batches[:4])) + 5)


def test_the_state_grows_by_a_few_bytes_a_row_and_no_more():
    few, many = (learned(*((rows, MARKS, at) for at, rows in enumerate(ROWS.split(10)[:n]))) for n in (10, 40))
    assert state_bytes(many.state()) - state_bytes(few.state()) == 300 * (16 + 3 * 4)


def test_answers_are_corrected_and_withdrawn_exactly(one_ridge):
    wrong = torch.where(ROWS[:, None] < 50, 1 - MARKS, MARKS)
    learner = learned((ROWS[:200], wrong, 1), (ROWS[200:], MARKS, 2))
    learner.correct(FEATURES[:60], MARKS[:60], ROWS[:60])
    torch.testing.assert_close(learner.weights, learned((ROWS, MARKS, 1)).weights, atol=1e-3, rtol=0)
    learner.withdraw(2)
    torch.testing.assert_close(learner.weights, learned((ROWS[:200], MARKS, 1)).weights, atol=1e-3, rtol=0)


def test_a_merge_counts_an_answer_once_or_refuses(one_ridge):
    base = ROWS[:200], MARKS, 1
    learner = learned(base, (ROWS[200:300], MARKS, 0))
    learner.append(learned(base, (ROWS[300:], MARKS, 0)))
    assert len(learner.keys) == 400
    torch.testing.assert_close(learner.weights, learned((ROWS, MARKS, 1)).weights, atol=1e-3, rtol=0)
    with pytest.raises(Overlap):
        learned(base).append(learned((ROWS[100:300], MARKS, 2)))


def test_texts_help_a_tag_of_few_images():
    few = ROWS[:6], MARKS, 1
    assert map_of(learned(few, texts=True)) > map_of(learned(few)) + 3


@pytest.mark.parametrize("method", tags.TAG_METHODS)
def test_probabilities_are_calibrated_and_thresholds_near_the_best(method):
    learner = learned((ROWS, MARKS, 1), method=method, texts=True)
    chances = learner.score(TEST).sigmoid()
    assert metrics.calibration_error(chances.flatten().numpy(), TRUTHS.flatten().numpy() == 1) < 2.5

    def f1(thresholds):
        return 2 * ((chances > thresholds) * TRUTHS).sum(0) / ((chances > thresholds).sum(0) + TRUTHS.sum(0))

    assert (f1(learner.calibration[2]) > torch.stack(list(map(f1, torch.linspace(0, 1, 50)))).amax(0) - 0.03).all()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-1, 1)), min_size=1).filter(lambda rows: (0, 1) in rows))
def test_average_precision_is_scikit_learns(rows):
    scores, marks = np.array(rows).T
    expected = 100 * average_precision_score(marks[marks >= 0], scores[marks >= 0])
    assert metrics.mean_average_precision(scores[:, None], marks[:, None]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_split_has_rare_tags_on_both_sides_and_keeps_groups(seed):
    marks = (np.random.default_rng(seed).random((300, 8)) < 0.4).astype(int)
    marks[:, :4] = 0
    for tag, count in enumerate((1, 2, 2, 3)):
        marks[20 * tag + 2 * np.arange(count), tag] = 1
    is_test = dealt_by_tags(marks, [0.8, 0.2], seed, np.arange(300) // 2) == 1
    assert marks[~is_test].any(0).all() and marks[is_test, 1:].any(0).all()
    assert 0.15 < is_test.mean() < 0.25 and (is_test[::2] == is_test[1::2]).all()
