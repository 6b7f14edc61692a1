import pytest
import torch
import torch.nn.functional as F
from scipy.stats import multivariate_t

from icon_core.methods.icon.head_weights import BANK_ROWS, HeadWeights, Prior
from icon_core.methods.icon.heads import CentreHead, LikelihoodHead
from icon_core.statistics.input_map import InputMap
from icon_core.statistics.mixtures import SMALLEST_CLUSTER, ClassMixtures, leading_row_mixes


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


@pytest.mark.parametrize("rank", [0, 2, 8])
def test_classes_met_again_lose_no_scatter(rows, rank):
    features, labels = rows
    mixtures = mixtures_of(features, labels, parts=4, rank=rank)
    means = torch.stack([features[labels == c].mean(0) for c in range(3)])
    scatter = (features - means[labels]).T @ (features - means[labels])
    torch.testing.assert_close(mixtures.moments.means, means)
    torch.testing.assert_close(mixtures.moments.scatter, scatter, rtol=1e-4, atol=0.01)
    factors = mixtures.factors(slice(None))
    assert (600 * (factors.mT @ factors).sum(0) + mixtures.remainder - scatter).norm() < 0.005 * scatter.norm()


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


def test_woodbury_scores_against_scipy(rows):
    features, labels = rows
    mixtures = mixtures_of(features, labels)
    head = LikelihoodHead(mixtures, class_weight=0.5)
    head.mean_errors.zero_()
    factors, expected = mixtures.factors(slice(None)).double(), []
    for c in range(3):
        shape = mixtures.shrunk_covariance() + 0.5 * mixtures.trust()[c] * factors[c].T @ factors[c]
        expected.append(torch.tensor(multivariate_t(mixtures.moments.means[c], shape, df=1).logpdf(features[:20])))
    offsets = head.scores(features[:20], None)["class_likelihood"] - torch.stack(expected, 1)
    assert offsets.std() < 1e-3


def test_centre_scores_against_a_loop(rows):
    features, labels = rows
    mixtures = mixtures_of(features[:60], labels[:60])  # too few rows to fill every cluster
    middle, whitener, point = mixtures.moments.means.mean(0), mixtures.whitener(), features[99]
    scores = CentreHead(mixtures).scores(point[None], None)
    near, like = scores["nearest_centres"], scores["class_mean"]
    for c in range(3):
        cosines = [
            F.cosine_similarity((x - middle) @ whitener, (point - middle) @ whitener, 0) for x in mixtures.centres[c]
        ]
        density = sum(size / 20 * (40 * cosine).exp() for size, cosine in zip(mixtures.sizes[c], cosines, strict=True))
        torch.testing.assert_close(near[0, c], density.log(), atol=1e-3, rtol=0)
    torch.testing.assert_close(like[0], F.cosine_similarity(point - middle, mixtures.moments.means - middle))


def test_head_weights_find_the_true_ones_in_a_bounded_bank():
    torch.manual_seed(0)
    scores = torch.randn(6000, 10, 2)
    labels = torch.multinomial((2 * scores[..., 0]).softmax(1), 1)[:, 0]
    weights = HeadWeights({"signal": Prior(0.5, 0.5, kept_when_mostly_old=0.75), "noise": Prior(0.5, 0.5)})
    weights.deposit({"noise": scores[..., 1], "signal": scores[..., 0]}, labels)
    weights.refit()
    assert len(weights.scores["signal"].bank) == BANK_ROWS
    assert weights.weights == pytest.approx({"signal": 2, "noise": 0}, abs=0.1)
    weights.refit(mostly_old=True)
    assert weights.weights == pytest.approx({"signal": 1.5, "noise": 0}, abs=0.1)


def test_a_weight_that_needs_many_rows_is_held_at_zero_without_them():
    weights = HeadWeights({"hungry": Prior(0.4, 0.3, needs_many_rows=True), "frugal": Prior(0.5, 0.3)})
    weights.refit(trust=0.1)
    assert weights.weights == pytest.approx({"hungry": 0.04, "frugal": 0.5})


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
