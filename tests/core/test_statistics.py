import pytest
import torch
import torch.nn.functional as F
from scipy.stats import multivariate_t
from torch.distributions import MultivariateNormal

from icon_core.methods.icon.default import find_near_duplicates
from icon_core.methods.icon.head_weights import BANK_ROWS, HeadWeights, Prior
from icon_core.methods.icon.heads import EVEN_SHARE, STIFFNESS, MixtureHeads, TwoCovariances
from icon_core.methods.icon.state import refined
from icon_core.statistics.mixtures import SMALLEST_CLUSTER, ClassMixtures, leading_row_mixes
from icon_core.statistics.moments import InputMap, ShrunkMoments, with_ridge


def shrunk(moments):
    return with_ridge(moments.covariance, moments.added_variance())


@pytest.fixture
def rows():
    torch.manual_seed(0)
    labels = torch.arange(1800) % 3
    return torch.randn(1800, 8) * (0.3 + 2 * torch.rand(3, 8))[labels] + 3 * torch.randn(3, 8)[labels], labels


def mixtures_of(features, labels, parts=1, rank=8):
    mixtures = ClassMixtures(8, clusters=6, rank=rank, ridge=0.1)
    for some_features, some_labels in zip(features.chunk(parts), labels.chunk(parts), strict=True):
        mixtures.add(some_features, some_labels, 3)
    return mixtures


def stored_covariances(mixtures):
    spreads = mixtures.spreads(slice(None))
    return spreads.mT @ (mixtures.shares()[..., None] * spreads)


@pytest.fixture
def two_blocks(monkeypatch):
    monkeypatch.setattr("icon_core.methods.icon.heads.SPREADS_AT_ONCE", 16)


@pytest.mark.parametrize("rank", [0, 2, 8])
def test_classes_met_again_lose_no_scatter(rows, rank):
    features, labels = rows
    mixtures = mixtures_of(features, labels, parts=4, rank=rank)
    means = torch.stack([features[labels == c].mean(0) for c in range(3)])
    scatter = (features - means[labels]).T @ (features - means[labels])
    torch.testing.assert_close(mixtures.moments.means, means)
    torch.testing.assert_close(mixtures.moments.scatter, scatter, rtol=1e-4, atol=0.01)
    assert (600 * stored_covariances(mixtures).sum(0) + mixtures.remainder - scatter).norm() < 0.005 * scatter.norm()


def test_samples_follow_their_class(rows):
    features, labels = rows
    samples, sampled = next(mixtures_of(features, labels).batches(torch.tensor([0, 2]), 20_000))
    assert sampled.bincount().tolist() == [10_000, 0, 10_000]
    real, replayed = features[labels == 2], samples[sampled == 2]
    assert (replayed.mean(0) - real.mean(0)).abs().max() < 0.1
    assert (replayed.T.cov() - real.T.cov()).norm() < 0.1 * real.T.cov().norm()


def test_an_outlier_never_becomes_a_centre(rows):
    features, labels = rows
    features[:3] += 100
    sizes = mixtures_of(features, labels).sizes
    assert sizes[sizes > 0].min() >= SMALLEST_CLUSTER
    assert sizes.sum(1).tolist() == [600] * 3


def test_woodbury_scores_against_scipy(rows, two_blocks):
    features, labels = rows
    mixtures = mixtures_of(features, labels)
    head = MixtureHeads(mixtures, own_covariance=0.5)
    head.mean_errors.zero_()
    own, expected = stored_covariances(mixtures).double(), []
    for c in range(3):
        shape = shrunk(mixtures.moments) + 0.5 * mixtures.trust()[c] * own[c]
        expected.append(torch.tensor(multivariate_t(mixtures.moments.means[c], shape, df=1).logpdf(features[:20])))
    offsets = head(features[:20])["class_likelihood"] - torch.stack(expected, 1)
    assert offsets.std() < 1e-3


def test_centre_scores_against_a_loop(rows, two_blocks):
    features, labels = rows
    mixtures = mixtures_of(features[:60], labels[:60])  # too few rows to fill every cluster
    middle, whitener, point = mixtures.moments.means.mean(0), mixtures.moments.whitener(), features[99]
    scores = MixtureHeads(mixtures, own_covariance=0.5)(point[None])
    near, like = scores["nearest_centres"], scores["class_mean"]
    for c in range(3):
        cosines = [
            F.cosine_similarity((x - middle) @ whitener, (point - middle) @ whitener, 0) for x in mixtures.centres[c]
        ]
        density = sum(size / 20 * (40 * cosine).exp() for size, cosine in zip(mixtures.sizes[c], cosines, strict=True))
        torch.testing.assert_close(near[0, c], density.log(), atol=1e-3, rtol=0)
    torch.testing.assert_close(like[0], F.cosine_similarity(point - middle, mixtures.moments.means - middle))


def test_a_centre_or_a_row_at_the_middle_has_no_direction():
    features = torch.tensor([-1, 0, 1])[:, None] * torch.arange(8.0)
    near = MixtureHeads(mixtures_of(features, torch.arange(3)), own_covariance=0.5)(features)["nearest_centres"]
    torch.testing.assert_close(near, torch.tensor([[40.0, 0, -40], [0, 0, 0], [-40, 0, 40]]), atol=0.1, rtol=0)


def test_head_weights_find_the_true_ones_in_a_bounded_bank():
    torch.manual_seed(0)
    scores = torch.randn(6000, 10, 2)
    labels = torch.multinomial((2 * scores[..., 0]).softmax(1), 1)[:, 0]
    weights = HeadWeights({"signal": Prior(0.5, 0.5), "noise": Prior(0.5, 0.5)})
    weights.deposit({"noise": scores[..., 1], "signal": scores[..., 0]}, labels)
    weights.refit()
    assert len(weights.scores["signal"].bank) == BANK_ROWS
    assert weights.weights == pytest.approx({"signal": 2, "noise": 0}, abs=0.1)


def test_a_fixed_weight_stays_and_the_others_make_up_for_it():
    torch.manual_seed(0)
    signal = torch.randn(4000, 10)
    weights = HeadWeights({"fixed": Prior(0.5, 0), "free": Prior(0, 1)})
    weights.deposit({"fixed": signal, "free": signal}, torch.multinomial((2 * signal).softmax(1), 1)[:, 0])
    weights.refit()
    assert weights.weights == {"fixed": 0.5, "free": pytest.approx(1.5, abs=0.1)}


def test_a_finer_score_chooses_among_the_trusted_classes_alone():
    torch.manual_seed(0)
    coarse, fine = torch.randn(2, 7, 5)
    fine[:, 3:] = 30
    found = refined(coarse, fine, torch.tensor([1.0, 1, 1, 0, 0]), temperature=1).softmax(1)
    torch.testing.assert_close(found[:, 3:], coarse.softmax(1)[:, 3:])
    torch.testing.assert_close(F.normalize(found[:, :3], p=1), fine[:, :3].softmax(1))


def test_two_covariances_against_dense_gaussians():
    torch.manual_seed(0)
    labels = torch.tensor([0] + [1] * 4 + [2] * 60)
    features, moments = torch.randn(65, 8) + 2 * torch.randn(3, 8)[labels], ShrunkMoments(8, 0.1)
    moments.add(features, labels, 3)
    head, identity = TwoCovariances(moments), torch.eye(8)
    means, votes = head.whitened(moments.means), moments.counts / (moments.counts + 30)
    between = (means.T * votes) @ means / votes.sum()
    between = (1 - EVEN_SHARE) * between + EVEN_SHARE * between.trace() / 8 * identity
    points, stretches, expected = head.whitened(features[:9]), torch.linspace(0.2, 3, 3000), []
    for mean, count in zip(means, moments.counts, strict=True):
        doubt = (between.inverse() + count * identity).inverse()
        density = MultivariateNormal(doubt @ (count * mean), identity + (doubt + doubt.T) / 2)
        prior = 8 * stretches.log() + STIFFNESS * (stretches.log() - stretches.square() / 2)
        expected.append((density.log_prob(stretches[:, None] * points[:, None]) + prior).amax(1))
    assert (head(features[:9])["two_covariances"] - torch.stack(expected, 1)).std() < 1e-3


@pytest.mark.parametrize(("width", "drops_a_class"), [(600, False), (1100, False), (1100, True)])
def test_the_whitener_whitens_across_panels_and_through_the_span_of_few_rows(width, drops_a_class):
    torch.manual_seed(0)
    moments = ShrunkMoments(width, 0.1)
    moments.add(torch.randn(50, width), torch.arange(50) % 2, 2)
    if drops_a_class:
        moments.regroup(torch.tensor([0, -1]))
    whitener = moments.whitener()
    assert torch.equal(whitener, whitener.triu()) == (width == 600 or drops_a_class)
    whitened = whitener.T @ shrunk(moments).float() @ whitener
    torch.testing.assert_close(whitened, torch.eye(width), atol=1e-4, rtol=0)
    points = torch.randn(2, 3, width)
    torch.testing.assert_close(moments.whitened(points), points @ whitener)


def test_near_duplicates_are_found_and_nothing_else():
    def leaders(features, labels):
        return find_near_duplicates(torch.nn.functional.normalize(features), labels).tolist()

    torch.manual_seed(0)
    photos, sizes = torch.randn(9, 64), torch.tensor([1, 3, 1, 5, 1, 1, 2, 1, 4])
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 2]).repeat_interleave(sizes)
    features = photos.repeat_interleave(sizes, 0)
    expected = (sizes.cumsum(0) - sizes).repeat_interleave(sizes).tolist()
    assert leaders(features, labels) == expected
    # The last class is one burst, or what a fixed camera sees.
    assert leaders(features + 0.1 * torch.randn(19, 64), labels) == [*expected[:15], 15, 16, 17, 18]
    assert leaders(torch.randn(900, 64), torch.arange(900) % 3) == list(range(900))
    crowded = torch.randn(900, 4) @ torch.randn(4, 64)
    assert len(set(leaders(crowded, torch.arange(900) % 3))) > 700


def test_joined_and_moved_mixtures_are_those_of_the_rows(rows):
    features, labels = rows
    matrix, offset = torch.linalg.qr(torch.randn(8, 8)).Q * 2, torch.randn(8)
    mixtures, expected = mixtures_of(features, labels), ClassMixtures(8, 6, 8, 0.1)
    mixtures.move(matrix, offset)
    mixtures.regroup(torch.tensor([1, 0, 1]))
    expected.add(features @ matrix + offset, 1 - labels % 2, 2)
    torch.testing.assert_close(mixtures.moments.state_dict(), expected.moments.state_dict(), rtol=1e-3, atol=0.1)
    own, theirs = stored_covariances(mixtures), stored_covariances(expected)
    assert (own - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("rotations", [(True, False), (False, True)])
def test_one_input_map_leads_to_another(rotations):
    torch.manual_seed(0)
    features, maps = torch.randn(2, 20, 6) + torch.randn(2, 1, 6), [InputMap(6), InputMap(6)]
    for mapping, some_features, rotate in zip(maps, features, rotations, strict=True):
        mapping.fit(some_features, rotate)
    matrix, offset = maps[0].to_space_of(maps[1])
    torch.testing.assert_close(maps[0](features[0]) @ matrix + offset, maps[1](features[0]), atol=1e-4, rtol=0)


def test_leading_row_mixes_against_the_exact_svd():
    torch.manual_seed(0)
    for shape in ((60, 20), (20, 60)):
        matrix = torch.randn(shape) * 0.5 ** torch.arange(shape[1])
        agreement = leading_row_mixes(matrix, 3) @ torch.linalg.svd(matrix).U[:, :3]
        torch.testing.assert_close(agreement.abs(), torch.eye(3), atol=1e-3, rtol=0)


def test_input_map_keeps_every_dimension_of_a_tiny_first_task():
    torch.manual_seed(0)
    first, later, mapping = torch.randn(3, 12), torch.randn(9, 12), InputMap(12)
    mapping.fit(first)
    assert mapping(first).square().mean().item() == pytest.approx(1)
    ratios = torch.pdist(mapping(later)) / torch.pdist(F.normalize(later))
    assert ratios.std() < 1e-4
