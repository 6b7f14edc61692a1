import pytest
import torch

from icon_core.synthetic import SyntheticSettings, explained_variance, generate, mean_correlation, simulate


def test_only_the_specific_latents_move_between_tasks():
    torch.manual_seed(0)
    latents, observations = generate(4, 5000)
    assert observations.shape == (4, 5000, 16)
    assert latents[..., :8].mean(1).abs().max() < 0.06
    assert latents[..., 8:].mean(1).std() > 1.5


def test_recovery_scores():
    torch.manual_seed(0)
    truth = torch.randn(4000, 4)
    assert mean_correlation(-3 * truth[:, [2, 0, 3, 1]], truth) == pytest.approx(1)
    assert mean_correlation(truth + torch.randn(4000, 4), truth) == pytest.approx(0.5**0.5, abs=0.02)
    assert explained_variance(truth @ torch.randn(4, 4) + 1, truth) == pytest.approx(1)
    assert explained_variance(truth[:, :2], truth) == pytest.approx(0.5, abs=0.02)


def test_kl_keeps_the_final_flow_near_the_partial_ones():
    settings = SyntheticSettings(tasks=2, points=2000, flow_blocks=2, epochs=8, kl_epochs=8)
    without, with_kl = (simulate(settings, 0, arm).metrics for arm in (False, True))
    assert with_kl["cross_rmse"] < without["cross_rmse"] / 2
