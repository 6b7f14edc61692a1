"""The small map that `icon stabilize` puts before a learner."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FeatureMap(nn.Module):
    """An affine map of the L2-normalised feature. It starts as the identity."""

    after_training: Tensor

    def __init__(self, dimensions: int, inference_only: bool = False) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(dimensions, dimensions))
        self.bias = nn.Parameter(torch.zeros(dimensions))
        self.register_buffer("after_training", torch.tensor(inference_only))

    @property
    def inference_only(self) -> bool:
        """Whether the learner is trained on unmapped features."""
        return bool(self.after_training)

    def forward(self, features: Tensor) -> Tensor:
        unit = F.normalize(features, dim=1)
        return unit + torch.addmm(self.bias, unit, self.change)
