from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from icon_core.classifier import run_tasks
from icon_core.errors import Diverged
from icon_core.methods import BUILT_IN, METHODS
from icon_core.methods.baselines import closed_form
from samples import DISTINCT, benchmark, classifier

CONTINUAL = [name for name in BUILT_IN if not METHODS[name].upper_bound]


def trained(method, data=None, **changes):
    learner = classifier(method, **changes)
    return learner, list(run_tasks(learner, data or benchmark()))


@pytest.mark.parametrize("method", BUILT_IN)
def test_contract(method):
    """It learns, repeats itself, resumes from its state, and scores each row on its own."""
    data = benchmark()
    whole, steps = trained(method)
    assert steps[-1].predictions.correct[-1] >= 27
    assert method == "finetune" or steps[-1].predictions.hits.mean() > 0.9

    begun, resumed = classifier(method), classifier(method)
    next(run_tasks(begun, data))
    resumed.load_state(begun.state(), begun.tasks_learned)
    list(run_tasks(resumed, data, first_step=1))
    expected = whole.probabilities(data.test_features)
    assert torch.equal(resumed.probabilities(data.test_features), expected)

    alone = torch.cat([whole.probabilities(row[None]) for row in data.test_features[::9]])
    torch.testing.assert_close(alone, expected[::9], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [*CONTINUAL, "icon-joint"])
def test_only_an_upper_bound_sees_later_tasks(method):
    data = benchmark()
    features, texts = data.train_features.clone(), data.texts.clone()
    features[data.train_labels >= 4], texts[4:] = torch.randn(80, 16), torch.randn(2, 16)
    other = replace(data, train_features=features, texts=texts, test_labels=data.test_labels.flip(0))
    pairs = list(zip(trained(method, data)[1], trained(method, other)[1], strict=True))
    unchanged = [np.array_equal(a.predictions.confidences, b.predictions.confidences) for a, b in pairs]
    assert unchanged == [method != "icon-joint"] * 2 + [False]


@pytest.mark.parametrize("method", DISTINCT)
@pytest.mark.parametrize("rows", [[1] * 6, [1, 2, 3, 200, 2, 1]])
def test_tiny_and_lopsided_classes_with_a_constant_column(method, rows):
    data = benchmark(tasks=6, train=rows, noise=0.1)
    data.train_features[:, 0] = data.test_features[:, 0] = 1
    learner, steps = trained(method, data)
    assert learner.probabilities(data.test_features).isfinite().all()
    if method in ("icon", "ncm", "lda"):
        assert steps[-1].predictions.hits.mean() > 0.95


def test_another_seed_gives_another_result_and_the_callers_generator_is_untouched():
    before = torch.get_rng_state()
    first, second = (trained("icon", seed=seed)[1][-1].predictions.confidences for seed in (0, 1))
    assert not np.array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("method", ["ncm", "lda", "fecam", "ranpac"])
def test_incremental_equals_batch_also_when_classes_return(method):
    data, changes = benchmark(), {"ranpac": {"ridge": 0.5}, "lda": {"shrinkage": 0.2}}.get(method, {})
    batch, stream = classifier(method, **changes), classifier(method, **changes)
    batch.learn(data.train_features, data.train_labels, 6)
    for rows, classes in ((slice(50), 2), (slice(50, 170), 5), (slice(170, None), 6)):
        stream.learn(data.train_features[rows], data.train_labels[rows], classes)
    scores = (model.learner.score(data.test_features) for model in (stream, batch))
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)


def test_lda_against_scikit_learn():
    data = benchmark(noise=2)
    train, test = (F.normalize(features).numpy() for features in (data.train_features, data.test_features))
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.2).fit(train, data.train_labels)
    expected = reference.decision_function(test) * (240 - 6) / 240  # it divides the scatter by n, we by n − classes
    found = trained("lda", data, shrinkage=0.2)[0].learner.score(data.test_features).numpy()
    np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], atol=1e-3)


def test_shrinkage_against_scikit_learn():
    rows = torch.randn(30, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * torch.arange(8)
    assert closed_form.oracle_shrinkage(rows.T.cov(correction=0), 30) == pytest.approx(oas(rows.numpy())[1])


@pytest.mark.parametrize(("spread", "rows", "shrinkages"), [(3, 300, (0.01, 0.3)), (0, 8, (0.5, 0.9))])
def test_lda_shrinks_as_held_out_rows_ask(spread, rows, shrinkages):
    """Many rows of lopsided noise need the covariance, and few rows of round noise are better off without."""
    data = benchmark(classes=30, train=rows, dimensions=64, noise=1.5)
    data.train_features[:, :4] += spread * 5 * torch.randn(30 * rows, 4, generator=torch.Generator().manual_seed(0))
    hits = trained("lda", data, dimensions=64)[0].learner.hits
    assert shrinkages[0] <= closed_form.SHRINKAGES[hits.amax(0).argmax()] <= shrinkages[1]


def test_ranpac_against_scikit_learn(monkeypatch):
    monkeypatch.setattr(closed_form, "PANEL_COLUMNS", 128)
    data = benchmark()
    learner = trained("ranpac", ridge=0.5)[0].learner
    reference = Ridge(0.5, fit_intercept=False).fit(learner.expand(data.train_features), F.one_hot(data.train_labels))
    expected = reference.predict(learner.expand(data.test_features))
    np.testing.assert_allclose(learner.score(data.test_features), expected, atol=1e-3)


def test_ranpacs_balance_lifts_small_classes_alone():
    data = benchmark()
    first, *later = data.scenario.train_rows
    data = replace(data, scenario=replace(data.scenario, train_rows=[first, *(rows[::10] for rows in later)]))
    plain, balanced = (trained("ranpac", data, balance=power)[0].learner for power in (0, 0.5))
    lifts = torch.tensor([1, 1, 10, 10, 10, 10]).sqrt()
    torch.testing.assert_close(balanced.score(data.test_features), lifts * plain.score(data.test_features))


def test_the_kl_stage_brings_the_flows_closer():
    log = []
    list(run_tasks(classifier("icon-paper", latent_dim=8), benchmark(), record=log.append))
    gaps = [entry for entry in log if entry["stage"] == "alignment"]
    assert len(gaps) == 3
    assert all(entry["gap_after"] < entry["gap_before"] for entry in gaps[1:])


def test_replay_from_statistics_is_what_keeps_old_classes():
    bare = {"aligned": False, "likelihood_head": False, "centre_head": False, "memory": 0, "epochs": 20}
    data, found = benchmark(), []
    for on in (True, False):
        learner = trained("icon", statistical_replay=on, **bare)[0].learner
        found.append(learner.network(learner.input_map(data.test_features[:30])).argmax(1) == data.test_labels[:30])
    assert found[0].sum() >= 28 > found[1].sum()


def test_a_loss_that_is_not_a_number_stops_at_its_step():
    with pytest.raises(Diverged, match=r"loss became (nan|inf) at step \d"):
        trained("replay", lr=1e6, weight_decay=1e6)
