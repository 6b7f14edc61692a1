"""How near some features are to the exact ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_pipeline.schema.features import Fidelity


def fidelity_between(features: Tensor, exact: Tensor, inner_dimensions: int = 0) -> Fidelity:
    """A joined row counts as its worse part. Inner tokens of any two images are alike, and would hide a loss."""
    border = [features.shape[1] - inner_dimensions] if inner_dimensions else []
    parts = zip(*(rows.cpu().float().tensor_split(border, dim=1) for rows in (features, exact)), strict=True)
    cosines = torch.stack([F.cosine_similarity(*pair).nan_to_num(0.0) for pair in parts]).amin(0)
    return Fidelity(images=len(cosines), mean_cosine=cosines.mean().item(), min_cosine=cosines.min().item())
