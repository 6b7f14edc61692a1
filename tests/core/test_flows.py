from functools import partial

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from icon_core.objectives import (
    GIN,
    Gaussian,
    LatentPrior,
    PosteriorFlow,
    ShearedGIN,
    gaussian_kl,
    group_sums,
    nce_logits,
)


@pytest.fixture(params=[(4, GIN), (7, GIN), (7, partial(ShearedGIN, latent_dim=2))])
def flow(request):
    torch.manual_seed(0)
    dimensions, kind = request.param
    flow = kind(dimensions, blocks=3, width=8).double()
    for parameter in flow.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return flow, torch.randn(5, dimensions, dtype=torch.float64)


def test_a_new_flow_is_the_identity():
    points = torch.randn(3, 6)
    assert torch.equal(GIN(6, 2, 8)(points), points)


def test_inverse(flow):
    flow, points = flow
    assert (flow(points) - points).abs().max() > 0.5
    torch.testing.assert_close(flow.inverse(flow(points)), points)


def test_volume_is_preserved_by_the_autograd_jacobian(flow):
    flow, points = flow
    for point in points:
        jacobian = torch.autograd.functional.jacobian(lambda x: flow(x[None])[0], point)
        assert torch.linalg.svdvals(jacobian).max() > 1.2
        assert torch.linalg.det(jacobian).item() == pytest.approx(1, abs=1e-9)


def test_posterior_deviation_is_bounded():
    flow = PosteriorFlow(6, 4, 1, 8, std=1)
    flow.deviation.data.fill_(1)
    posterior = flow(torch.tensor([[1e6] * 6, [-1e6] * 6]))
    assert posterior.log_std.tolist() == [[1.5] * 4, [-1.5] * 4]


def test_kl_against_torch_distributions():
    ata, pta = (Gaussian(*torch.randn(2, 5, 3, dtype=torch.float64)) for _ in range(2))
    expected = kl_divergence(Normal(ata.mean, ata.log_std.exp()), Normal(pta.mean, pta.log_std.exp()))
    torch.testing.assert_close(gaussian_kl(ata, pta), expected.sum(1))


def test_likelihood_against_torch_distributions():
    torch.manual_seed(0)
    outputs, groups = torch.randn(50, 5), torch.arange(50) % 2
    prior = LatentPrior(outputs, groups, 2, latent_dim=3)
    torch.testing.assert_close(prior.means[1], outputs[1::2, :3].mean(0))
    latent = Normal(prior.means[groups], prior.log_stds[groups].exp()).log_prob(outputs[:, :3])
    noise = Normal(outputs[:, 3:].mean(0), outputs[:, 3:].std(0, correction=0)).log_prob(outputs[:, 3:])
    torch.testing.assert_close(prior.negative_log_likelihood(outputs, groups), -latent.sum(1) - noise.sum(1))


def test_nce_logits_are_cosines_over_the_temperature():
    logits = nce_logits(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0], [0.0, -5.0]]), 0.1)
    torch.testing.assert_close(logits, torch.tensor([[6.0, -8.0]]))


def test_group_sums_with_empty_groups():
    sums = group_sums(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([2, 0, 2]), 4)
    assert sums.tolist() == [[2], [0], [5], [0]]
