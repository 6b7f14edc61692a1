"""Teaching a network its own features from fewer patches: where it starts, and what it minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor


def teaching_loss(features: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance between unit vectors. Both are (images, dimensions)."""
    return (F.normalize(features.float(), dim=1) - F.normalize(targets.float(), dim=1)).square().sum(1).mean()


def smaller_position_tables(table: Tensor, own_side: int, side: int) -> list[Tensor]:
    """Two starts for a grid of `side` patches a side: interpolated, and picked with both edges kept.

    `table` is (tokens, width) and ends in the grid's positions. Some networks know a position only by its exact
    vector, and find the image's border by it; they do far better with the second.
    """
    prefix, grid = table[: -(own_side**2)], table[-(own_side**2) :].unflatten(0, (own_side, own_side))
    interpolated = F.interpolate(grid.permute(2, 0, 1)[None], size=side, mode="bicubic")[0].permute(1, 2, 0)
    kept = torch.linspace(0, own_side - 1, side).round().long()
    return [torch.cat([prefix, smaller.flatten(0, 1)]) for smaller in (interpolated, grid[kept][:, kept])]
