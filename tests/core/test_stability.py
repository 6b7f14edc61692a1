import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from icon_core import feature_maps as objectives
from icon_core.feature_maps import OBJECTIVES, MapSettings, Pairs, describe, fit_map, has_collapsed
from icon_core.learner import seeded
from icon_core.metrics import Level, extreme_edges, shift_breakdown

A, B, QUEUE = np.random.default_rng(0).normal(size=(3, 6, 4))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def info_nce(anchor, positive, others):
    return -np.log(np.exp(anchor @ positive / 0.07) / sum(np.exp(anchor @ other / 0.07) for other in others))


def loss(function, *arrays):
    return function(*map(torch.from_numpy, arrays)).item()


def test_simclr():
    views = unit(np.stack([A, B], 1).reshape(12, 4))
    terms = [info_nce(views[2 * i], views[2 * i + 1], np.delete(views, 2 * i, 0)) for i in range(6)]
    assert loss(objectives.simclr, A, B) == pytest.approx(np.mean(terms))


def test_moco():
    terms = [info_nce(query, key, [key, *unit(QUEUE)]) for query, key in zip(unit(A), unit(B), strict=True)]
    assert loss(objectives.moco, A, B, unit(QUEUE)) == pytest.approx(np.mean(terms))


def test_byol_and_simsiam():
    cosine = np.mean([a @ b for a, b in zip(unit(A), unit(B), strict=True)])
    assert loss(objectives.byol, A, B) == pytest.approx(2 - 2 * cosine)
    assert loss(objectives.simsiam, A, B) == pytest.approx(-cosine)


def test_barlow():
    c = np.corrcoef(A.T, B.T)[:4, 4:]
    expected = sum((1 - c[a, b]) ** 2 if a == b else 0.005 * c[a, b] ** 2 for a in range(4) for b in range(4))
    assert loss(objectives.barlow, A, B) == pytest.approx(expected)


@pytest.mark.parametrize("stop", [True, False])
def test_stop_gradient(stop):
    predictions, targets = (torch.tensor(rows, requires_grad=True) for rows in (A, B))
    objectives.simsiam(predictions, targets, stop).backward()
    assert (targets.grad is None) == stop


@pytest.fixture
def pairs():
    """The shift moves features along two directions that clean ones hardly use."""
    torch.manual_seed(0)
    clean, nuisance = torch.randn(300, 12) * torch.tensor([0.1] * 2 + [1] * 10), F.pad(2 * torch.randn(300, 2), (0, 10))
    return Pairs(clean, clean + nuisance, torch.arange(300))


def test_stable_map_against_scikit_learn(pairs):
    clean, views = F.normalize(pairs.clean), F.normalize(pairs.views)
    inputs = torch.cat([views, clean])
    design = F.pad(inputs, (0, 1), value=1.0)
    moves = Ridge(3.0, fit_intercept=False).fit(design, torch.cat([clean, clean]) - inputs).predict(design)
    mapping = fit_map("stable-map", pairs, MapSettings(ridge=3.0, clean_weight=1))
    np.testing.assert_allclose(mapping(inputs).detach(), inputs.numpy() + moves, atol=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_brings_views_closer(pairs, objective):
    with seeded(0), torch.no_grad():
        mapping = fit_map(objective, pairs, MapSettings(lr=0.005, epochs=60))
        before, after = describe(pairs.clean, pairs.views), describe(mapping(pairs.clean), mapping(pairs.views))
    assert after["alignment"] < 0.8 * before["alignment"]
    assert mapping.inference_only == (objective == "stable-map")


def test_geometry():
    square = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    found = describe(square, square.roll(1, 0))
    uniformity = np.log((4 * np.exp(-4) + 2 * np.exp(-8)) / 6)
    assert found == pytest.approx({"alignment": 2, "uniformity": uniformity, "effective_rank": 2})
    assert has_collapsed(found, describe(square + 100, square + 100))
    assert not has_collapsed(found, found)


def test_breakdown():
    values, hits = np.array([-60.0, -20, 0, 0, 20, 60]), np.array([0, 1, 1, 0, 1, 0], dtype=bool)
    found = shift_breakdown(values, hits, np.array([0.1, 0.5, 0.9, 0.3, 0.5, 0.2]))
    assert found.by_value[2] == Level(value=0, rows=2, accuracy=50, true_class_score=pytest.approx(0.6))
    assert (found.seen.accuracy, found.unseen.accuracy, found.drop) == (75, 0, 75)
    assert extreme_edges(np.array([-1, -0.8, -0.7, 0.79, 1])).tolist() == [True, True, False, False, True]
