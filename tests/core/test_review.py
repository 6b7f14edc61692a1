import numpy as np
import pytest
import torch
import torch.nn.functional as F

from icon_core.learner import seeded
from icon_core.review import neighbours
from icon_core.review import neighbours as pool
from icon_core.review.examination import examine
from icon_core.statistics.moments import ClassMoments
from samples import blobs


def data(classes=10, train=60, noise=1.0, **more):
    arrays = blobs(classes, train, dimensions=48, noise=noise, **more)
    return torch.tensor(arrays["train/features"]).float(), torch.tensor(arrays["train/labels"])


def examined(features, labels, unlabelled=None, picks=0):
    rows = features if unlabelled is None else torch.cat([features, unlabelled])
    return examine(rows, labels, 0, len(labels.unique()), None, None, picks)


@pytest.mark.parametrize("step", ["random", "always the next class"])
def test_wrong_labels_come_first_with_their_true_class(step):
    (features, truth), wrong = data(noise=1.5), torch.arange(0, 600, 15)
    labels = truth.clone()
    labels[wrong] = (truth[wrong] + (1 + wrong % 9 if step == "random" else 1)) % 10
    found = examined(features, labels)
    assert 38 <= len(found.suspects) <= 46 and torch.isin(found.suspects[:40], wrong).sum() >= 38
    assert (found.issues.suggested[wrong] == truth[wrong]).sum() >= 38
    assert len(examined(features, truth).suspects) <= 3


def test_a_burst_of_one_wrong_label_does_not_vouch_for_itself():
    features, labels = data(train=8)
    burst = features[:1] + 0.05 * torch.randn(12, 48, generator=torch.Generator().manual_seed(0))
    found = examined(torch.cat([features[1:], burst]), torch.cat([labels[1:], torch.full((12,), 3)]))
    assert sorted(found.suspects.tolist()) == list(range(79, 91)) and len(found.copies.unique()) == 80


@pytest.mark.parametrize("labels", [[0], [0, 0], [0, 1], [0, 1, 1, 2], []])
@pytest.mark.parametrize("unlabelled", [1, 2, 5])
def test_a_handful_of_rows(labels, unlabelled):
    features, labels = data(train=1)[0], torch.tensor(labels, dtype=torch.long)
    found = examined(features[: len(labels)], labels, features[-unlabelled:], picks=3)
    assert len(set(found.picks.tolist())) == min(3, unlabelled) and not found.issues.log_odds.isnan().any()


def test_trees_find_the_copies_that_all_pairs_would(monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_COMPARED", 100), monkeypatch.setattr(neighbours, "LEAF_ROWS", 100)
    features, _ = data(train=100)
    with seeded(0):
        unit = F.normalize(torch.cat([features, features[:50] + 0.2 * torch.randn(50, 48)]))
        found = neighbours.nearest(unit)
    copies = neighbours.copy_groups(found, None)
    assert copies[1000:].tolist() == copies[:50].tolist() and len(copies.unique()) == 1000
    assert all(len(set(row)) == 32 for row in found.rows.tolist())
    torch.testing.assert_close(found.distances, (unit[:, None] - unit[found.rows]).square().sum(2))


@pytest.mark.parametrize("most_compared", [4096, 150])
def test_picks_and_groups_find_the_rare_classes(monkeypatch, most_compared):
    monkeypatch.setattr(pool, "MOST_COMPARED", most_compared), monkeypatch.setattr(pool, "PICKS_AT_ONCE", 8)
    features, labels = data(16, 80)
    ranks = torch.arange(len(labels)) % 80
    trained, piled = (labels < 8) & (ranks < 20), torch.where(labels < 8, ranks >= 20, ranks < 7)
    twice, truth = features[piled].repeat(2, 1), labels[piled].repeat(2)
    found = examined(features[trained], labels[trained], twice, picks=20)
    picks = found.picks - 160
    assert set(truth[picks].tolist()) >= set(range(8, 16)) and len((picks % int(piled.sum())).unique()) == 20
    assert sorted(truth[group - 160].unique().tolist() for group in found.groups) == [[c] for c in range(8, 16)]
    assert (found.guesses[160:] == truth)[truth < 8].all()


def test_without_labels_the_picks_cover_the_pile():
    features, labels = data(20, 20)
    assert len(labels[examined(features[:0], labels[:0], features, picks=20).picks].unique()) == 20


def test_moments_of_parts_add_up():
    (features, labels), whole, parts = data(), ClassMoments(48), [ClassMoments(48), ClassMoments(48)]
    whole.add(features, labels, 10)
    for part, rows in zip(parts, (np.r_[:90], np.r_[90:600]), strict=True):
        part.add(features[rows], labels[rows], 10)
    parts[0].include(parts[1])
    torch.testing.assert_close(parts[0].state_dict(), whole.state_dict(), atol=1e-3, rtol=1e-4)
