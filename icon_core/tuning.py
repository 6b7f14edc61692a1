"""Tuning a frozen network: low-rank updates of linear layers (Hu et al., 2022), and distillation."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class LowRankLinear(nn.Module):
    """A frozen layer with an update beside it, which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        bound = frozen.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, frozen.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.frozen(inputs)
        return outputs + F.linear(F.linear(inputs, self.down), self.up)


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A frozen layer around these tensors."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


def folded(layer: nn.Linear, down: Tensor, up: Tensor) -> nn.Linear:
    """One layer that does what `LowRankLinear` does, at the cost of the frozen one."""
    return linear_of(torch.addmm(layer.weight, up.to(layer.weight), down.to(layer.weight)), layer.bias)


def linears_in(network: nn.Module) -> list[nn.Linear]:
    """Only plain ones. A subclass may compute something else, or have its weight read by its parent."""
    return [layer for layer in network.modules() if type(layer) is nn.Linear]


def with_replaced(network: AnyModule, replacements: Mapping[nn.Module, nn.Module]) -> AnyModule:
    """A copy of `network` with other modules in the places of some. It shares all remaining tensors."""
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, shared | {id(old): new for old, new in replacements.items()})


def distillation_loss(features: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance between unit vectors. Both are (images, dimensions)."""
    return (F.normalize(features.float(), dim=1) - F.normalize(targets.float(), dim=1)).square().sum(1).mean()


def smaller_position_tables(table: Tensor, own_side: int, side: int) -> list[Tensor]:
    """Two starts for a grid of `side` patches a side: interpolated, and picked with both edges kept.

    `table` is (tokens, width) and ends in the grid's positions. Some networks know a position only by its exact
    vector, and find the image's border by it; they do far better with the second.
    """
    prefix = table[: -(own_side**2)]
    grid = table[-(own_side**2) :].unflatten(0, (own_side, own_side))
    interpolated = F.interpolate(grid.permute(2, 0, 1)[None], size=side, mode="bicubic")[0].permute(1, 2, 0)
    kept = torch.linspace(0, own_side - 1, side).round().long()
    return [torch.cat([prefix, smaller.flatten(0, 1)]) for smaller in (interpolated, grid[kept][:, kept])]
