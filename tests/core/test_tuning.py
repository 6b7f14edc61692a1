import pytest
import torch
from torch import nn

from icon_core.errors import Diverged
from icon_core.optimisation import (
    Fitting,
    LowRankLinear,
    distillation_loss,
    folded,
    linear_rates,
    smaller_position_tables,
    with_replaced,
)


def test_an_update_starts_at_nothing_and_folds_into_one_layer():
    frozen, inputs = nn.Linear(5, 3), torch.randn(4, 5)
    layer = LowRankLinear(frozen, rank=2)
    assert torch.equal(layer(inputs), frozen(inputs))
    nn.init.normal_(layer.up)
    assert not torch.allclose(layer(inputs), frozen(inputs))
    torch.testing.assert_close(folded(frozen, layer.down, layer.up)(inputs), layer(inputs))


def test_replacing_a_module_leaves_the_original_and_shares_the_rest():
    network = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    other = with_replaced(network, {network[1][0]: nn.ReLU()})
    assert (type(other[1][0]), type(network[1][0])) == (nn.ReLU, nn.Linear)
    assert other[0].weight is network[0].weight


def test_the_loss_is_two_less_twice_the_cosine():
    assert distillation_loss(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0]])) == pytest.approx(2 - 2 * 0.6)


def test_smaller_tables_keep_the_class_token_and_one_keeps_the_edges():
    table = torch.arange(-1.0, 25)[:, None]
    interpolated, picked = smaller_position_tables(table, own_side=5, side=3)
    assert picked.flatten().tolist() == [-1, 0, 2, 4, 10, 12, 14, 20, 22, 24]
    assert interpolated[[0, 5], 0].tolist() == pytest.approx([-1, 12])


def fitting_of(steps):
    return Fitting([nn.Parameter(torch.zeros(3))], linear_rates(0.1, steps), "test")


def take(fitting, steps):
    for _ in range(steps):
        fitting.step((fitting.parameters[0] - torch.tensor([1.0, -2, 0.5])).square().sum())
    return fitting.parameters[0]


def test_fitting_finds_the_minimum_and_resumes_bit_for_bit():
    whole, begun, resumed = take(fitting_of(200), 200), fitting_of(200), fitting_of(200)
    assert whole.tolist() == pytest.approx([1, -2, 0.5], abs=0.01)
    take(begun, 7)
    resumed.load_state(begun.state())
    assert torch.equal(take(resumed, 193), whole)


def test_a_loss_that_is_not_a_number_stops_the_fit():
    with pytest.raises(Diverged, match="step 1 of 5"):
        fitting_of(5).step(torch.tensor(float("nan")))
