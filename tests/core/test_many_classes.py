import numpy as np
import pytest
import torch
import torch.nn.functional as F

from icon_core import learner, objectives
from icon_core.methods.icon.head_weights import HeadWeights, Prior
from icon_core.methods.icon.heads import TwoCovariances
from icon_pipeline import IconClassifier
from samples import blobs


def test_sampled_rivals_stand_for_all_classes():
    torch.manual_seed(0)
    logits, labels = torch.randn(64, 5000), torch.randint(5000, (64,))
    rivals, places, log_counts = objectives.sampled_rivals(labels, 5000)
    assert torch.equal(rivals[places], labels) and len(rivals.unique()) == len(rivals) < 600
    sampled = F.cross_entropy(logits[:, rivals] + log_counts, places)
    assert abs(sampled - F.cross_entropy(logits, labels)) < 0.03


@pytest.mark.parametrize("method", ["icon", "icon-paper"])
def test_the_network_learns_as_well_from_sampled_classes(monkeypatch, method):
    data = blobs(classes=120, train=30, test=10, dimensions=24, noise=0.8)

    def accuracy_of_the_network():
        model = IconClassifier(method, settings={"batch_size": 32}).fit(data["train/features"], data["train/labels"])
        learner = model._model.learner
        logits = learner.network(learner.input_map(torch.tensor(data["test/features"]).float()))
        return (model.classes_[logits.argmax(1)] == data["test/labels"]).mean()

    with_all = accuracy_of_the_network()
    monkeypatch.setattr(objectives, "CLASSES_A_STEP", 32)
    assert accuracy_of_the_network() > with_all - 0.03 > 0.7


def test_a_score_keeps_its_weight_where_the_true_class_is_seldom_among_its_best():
    torch.manual_seed(0)
    scores = 1.5 * torch.randn(1000, 3000)
    weights = HeadWeights({"score": Prior(0.5, 1)})
    weights.deposit({"score": scores}, torch.multinomial(scores.softmax(1), 1)[:, 0])
    weights.refit()
    assert weights.weights["score"] == pytest.approx(1, abs=0.2)


@pytest.fixture
def tables(monkeypatch):
    """The size of each table of scores that is made, and the threads that it had."""
    made, forward = [], TwoCovariances.forward

    def recorded(head, features):
        made.append((len(features) * len(head.constants), torch.get_num_threads()))
        return forward(head, features)

    monkeypatch.setattr(TwoCovariances, "forward", recorded)
    return made


def test_many_classes_are_scored_in_small_tables_to_the_same_result(monkeypatch, tables):
    data = blobs(classes=340, train=5, test=1, noise=0.8)

    def outputs():
        model = IconClassifier().fit(data["train/features"], data["train/labels"])
        tested = torch.tensor(data["test/features"])
        return model.predict_proba(data["test/features"]), model._model.top(tested)[0], model._model.novelty(tested)

    at_once = outputs()
    assert max(size for size, _ in tables) >= 340 * 340
    tables.clear()
    monkeypatch.setattr(learner, "SCORES_AT_ONCE", 100 * 340)
    for found, expected in zip(outputs(), at_once, strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-3)
    assert max(size for size, _ in tables) == 100 * 340


@pytest.mark.parametrize(("classes", "threads"), [(10, 1), (100, 2)])
def test_a_few_rows_get_more_threads_where_the_classes_are_many(monkeypatch, tables, two_threads, classes, threads):
    data = blobs(classes, train=2, test=1)
    model = IconClassifier().fit(data["train/features"], data["train/labels"])
    monkeypatch.setattr(learner, "VALUES_A_THREAD", 50 * 16)
    tables.clear()
    model.predict(data["test/features"][:2])
    model.partial_fit(data["test/features"][:2], data["test/labels"][:2])
    assert {used for _, used in tables} == {threads}
