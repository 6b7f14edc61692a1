"""A fixed map, fitted on the first task, that brings any backbone's features to one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Of a unit vector's squared length. It keeps the scale sane when the first task is a few similar rows.
SMALLEST_TOTAL_VARIANCE = 0.01


class InputMap(nn.Module):
    """L2-normalises, centres, rotates to the principal axes and scales to unit mean variance."""

    centre: Tensor
    axes: Tensor

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dimensions))
        self.register_buffer("axes", torch.eye(dimensions) * dimensions**0.5)

    def fit(self, features: Tensor) -> None:
        unit = F.normalize(features, dim=1)
        self.centre = unit.mean(0)
        unit -= self.centre
        variances, axes = torch.linalg.eigh((unit.T @ unit).double() / len(unit))
        scale = (len(axes) / variances.sum().clamp_min(SMALLEST_TOTAL_VARIANCE)).sqrt()
        self.axes = (axes.flip(1) * scale).float().contiguous()

    def forward(self, features: Tensor) -> Tensor:
        return (F.normalize(features, dim=1) - self.centre) @ self.axes
