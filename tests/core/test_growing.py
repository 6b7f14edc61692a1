"""The default learner as people use it: small classes, single rows, bursts, foreign rows, dropping and merging."""

import copy

import pytest
import torch
from sklearn.metrics import roc_auc_score

from icon_core import IconError
from icon_core.classifier import run_tasks
from icon_core.methods.icon import state
from icon_core.methods.icon.paper import IconNetwork
from samples import benchmark, classifier

WIDTH = 48
DATA = benchmark(classes=20, train=100, test=100, dimensions=WIDTH, noise=2.2)


def rows(classes, count=100):
    chosen = torch.isin(DATA.train_labels, torch.tensor(classes)) & (torch.arange(2000) % 100 < count)
    return DATA.train_features[chosen], DATA.train_labels[chosen]


def fitted(features, labels, method="icon", **changes):
    model = classifier(method, WIDTH, aligned=False, **changes)
    model.learn(features, labels, int(labels.max()) + 1)
    return model


def accuracy_and_confidence(model, classes):
    chosen = torch.isin(DATA.test_labels, torch.tensor(classes))
    confidences, found = model.top(DATA.test_features[chosen])
    return (found[:, 0] == DATA.test_labels[chosen]).float().mean().item(), confidences.mean().item()


def accuracy(model, classes):
    return accuracy_and_confidence(model, classes)[0]


@pytest.fixture(scope="module")
def ten():
    return fitted(*rows(range(10)))


def test_one_image_takes_little_from_the_known_classes(ten):
    before = accuracy(ten, range(10))
    for image in rows(range(10, 20), 2)[0]:
        model = copy.deepcopy(ten)
        model.learn(image[None], torch.tensor([10]), 11)
        assert before - accuracy(model, range(10)) < 0.03


def test_small_classes_beside_large_ones_are_found_more_often_than_by_lda(ten):
    icon, lda = copy.deepcopy(ten), fitted(*rows(range(10)), "lda", shrinkage=0.5)
    for model in (icon, lda):
        model.learn(*rows(range(10, 20), 2), 20)
    assert accuracy(icon, range(10, 20)) > accuracy(lda, range(10, 20)) + 0.1
    assert accuracy(icon, range(20)) > accuracy(lda, range(20))


def test_one_row_at_a_time_ends_like_one_batch_and_seldom_trains_the_network(monkeypatch):
    features, labels = rows(range(10), 15)
    batch, stream, trainings, learn = (
        fitted(features, labels),
        classifier("icon", WIDTH, aligned=False),
        [],
        IconNetwork.learn,
    )
    monkeypatch.setattr(IconNetwork, "learn", lambda *arguments: trainings.append(1) or learn(*arguments))
    for turn, row in enumerate(torch.arange(150).view(10, 15).T.flatten()):
        stream.learn(features[row, None], labels[row, None], min(turn + 1, 10))
    found, confidence = accuracy_and_confidence(stream, range(10))
    assert found == pytest.approx(accuracy(batch, range(10)), abs=0.01)
    assert -0.1 < confidence - found < 0.05  # early rows were scored by a weaker learner, which errs toward doubt
    assert len(trainings) == 9  # at 1, 2, 4 … 32 rows, and then at every 32

    restored = classifier("icon", WIDTH, aligned=False)
    restored.load_state(stream.state(), stream.tasks_learned)
    assert torch.equal(restored.probabilities(features), stream.probabilities(features))


def test_a_mislabelled_early_row_never_turns_the_classifier_around():
    model = fitted(*rows(range(3), 1))
    model.learn(rows([0], 1)[0] + 0.5 * DATA.train_features[1], torch.tensor([1]), 3)
    assert model.learner.coarse_weights.weights["two_covariances"] == pytest.approx(0.01 * 18 / WIDTH)  # its least
    assert model.top(rows([2], 1)[0])[1].item() == 2


def test_a_small_update_builds_no_fine_head(ten, monkeypatch):
    model = copy.deepcopy(ten)
    monkeypatch.setattr(state, "MixtureHeads", None)
    model.learn(*rows([3, 10], 2), 11)
    assert model.learner.mixtures.moments.counts[[3, 10]].tolist() == [102, 2]


def test_a_class_that_waits_for_the_network_keeps_its_coarse_score(ten):
    model = copy.deepcopy(ten)
    model.learn(*rows([10, 11], 30), 12)
    learner, tested = model.learner, DATA.test_features[::20]
    assert len(learner.rehearsed) == 10
    coarse = learner.coarse_weights(learner.tempered(learner.coarse_scores(tested), learner.coarse_head))
    differences = (learner.score(tested) - coarse).abs().amax(0)
    assert differences[:10].all() and not differences[10:].any()


def test_a_burst_counts_as_one_image():
    features, labels = (values.repeat_interleave(8, 0) for values in rows(range(10), 12))
    model = fitted(features + 0.2 * torch.randn(features.shape, generator=torch.Generator().manual_seed(0)), labels)
    found, confidence = accuracy_and_confidence(model, range(10))
    assert model.learner.mixtures.moments.counts.tolist() == [12] * 10
    assert confidence == pytest.approx(found, abs=0.05)


@pytest.mark.parametrize("cameras", [1, 4])
def test_classes_that_vary_little_are_no_bursts(cameras):
    """Each fixed camera sees a part with a small mark, and without."""
    random, (features, labels) = torch.Generator().manual_seed(0), rows(range(8))
    scenes, mark = 2 * torch.randn(cameras, WIDTH, generator=random), 0.3 * torch.randn(WIDTH, generator=random)
    marked = torch.arange(240) // cameras % 2
    seen = scenes.repeat(240 // cameras, 1) + marked[:, None] * mark + 0.05 * torch.randn(240, WIDTH, generator=random)
    icon, lda = (
        fitted(torch.cat([features, seen[:80]]), torch.cat([labels, 8 + marked[:80]]), method)
        for method in ("icon", "lda")
    )
    assert icon.learner.mixtures.moments.counts[8:].tolist() == [40, 40]
    found, bar = ((model.top(seen[80:])[1][:, 0] == 8 + marked[80:]).float().mean() for model in (icon, lda))
    assert found > bar - 0.05


@pytest.mark.parametrize("change", ["joined", "dropped", "merged"])
def test_rejection_keeps_its_rate_when_classes_change(ten, change):
    places = {"joined": torch.arange(10) % 2, "dropped": (torch.arange(10) - 7).clamp_min(-1)}.get(change)
    features, labels = rows(range(10))
    if places is None:
        model, *others = (fitted(features[labels // 2 == part], labels[labels // 2 == part] % 2) for part in range(5))
        for other in others:
            model.append(other)
        places = torch.arange(10)
    else:
        (model := copy.deepcopy(ten)).regroup(places)
    model.catch_up()
    fresh = fitted(features[places[labels] >= 0], places[labels][places[labels] >= 0])
    known, foreign = torch.isin(DATA.test_labels, (places >= 0).nonzero()[:, 0]), DATA.test_labels >= 10
    rejected, by_fresh = ((one.novelty(DATA.test_features) > 0.95).float() for one in (model, fresh))
    assert 0.01 < rejected[known].mean() < 0.1
    assert rejected[foreign].mean().item() == pytest.approx(by_fresh[foreign].mean().item(), abs=0.2)


def test_novelty_is_a_share_of_the_known_images_and_is_high_for_others(ten):
    novelty, foreign = ten.novelty(DATA.test_features), DATA.test_labels >= 10
    for share in (0.05, 0.5):
        assert (novelty[~foreign] > 1 - share).float().mean().item() == pytest.approx(share, rel=0.4)
    assert roc_auc_score(foreign, novelty) > 0.8
    assert fitted(*rows(range(10), 1)).novelty(DATA.test_features) is None


def test_each_step_reports_the_auroc_of_the_classes_to_come():
    model = classifier("icon", WIDTH)
    for step, seen in zip(run_tasks(model, DATA), DATA.scenario.classes_seen, strict=True):
        expected = roc_auc_score(DATA.test_labels >= seen, model.novelty(DATA.test_features)) if seen < 20 else None
        assert step.novelty_auroc == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("method", "changes"), [("icon", {"memory": 40}), ("lda", {"shrinkage": 0.5}), ("ncm", {})])
def test_merging_dropping_and_joining_end_like_learning(method, changes):
    def learned(classes, relabel=lambda labels: labels):
        features, labels = rows(classes)
        return fitted(features, relabel(labels), method, **changes)

    def agreement(one, other):
        return (one.top(DATA.test_features)[1] == other.top(DATA.test_features)[1]).float().mean()

    least = 0.93 if method == "icon" else 0.97 if method == "lda" else 0.999
    model, other = learned(range(10)), learned(range(10, 20), lambda labels: labels - 10)
    untouched = copy.deepcopy(other.state())
    model.append(other), model.catch_up()
    assert agreement(model, learned(range(20))) > least
    torch.testing.assert_close(other.state(), untouched)

    dropped = copy.deepcopy(model)
    dropped.regroup((torch.arange(20) - 2).clamp_min(-1)), dropped.catch_up()
    assert agreement(dropped, learned(range(2, 20), lambda labels: labels - 2)) > least - 0.03
    dropped.learn(rows([0])[0], torch.full((100,), 18), 19)
    assert (dropped.top(DATA.test_features[:100])[1] == 18).float().mean() > 0.7

    model.regroup(torch.arange(20) % 19), model.catch_up()
    assert agreement(model, learned(range(20), lambda labels: labels % 19)) > least


def test_what_cannot_be_merged_or_dropped_is_refused_by_name(ten):
    fecam = fitted(*rows(range(2)), "fecam")
    with pytest.raises(IconError, match="fecam cannot drop"):
        fecam.regroup(torch.tensor([0, -1]))
    with pytest.raises(IconError, match="fecam cannot be merged"):
        fecam.append(fecam)
    with pytest.raises(IconError, match=r"rank \(4, 2\)"):
        ten.append(fitted(*rows(range(2)), rank=2))
    with pytest.raises(IconError, match="one class must stay"):
        ten.regroup(torch.full((10,), -1))
