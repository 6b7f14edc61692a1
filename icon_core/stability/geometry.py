"""How a set of features lies on the unit sphere."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS_MEASURED = 2000
# A map has collapsed when it keeps less than this share of the rank or of the spread that it was given.
COLLAPSE_SHARE = 0.1


def describe(clean: Tensor, views: Tensor) -> dict[str, float]:
    """Row i of `views` shows the image of row i of `clean`."""
    stride = math.ceil(len(clean) / ROWS_MEASURED)
    clean, views = F.normalize(clean[::stride].double(), dim=1), F.normalize(views[::stride].double(), dim=1)
    images = clean.unique(dim=0)
    if len(images) < 2 or not clean.isfinite().all():
        return {"alignment": 0.0, "uniformity": 0.0, "effective_rank": 1.0}
    singular_values = torch.linalg.svdvals(images - images.mean(0))
    return {
        # Both as Wang and Isola (2020) define them; lower is better.
        "alignment": float((clean - views).square().sum(1).mean()),
        "uniformity": float((-2 * torch.pdist(images).square()).exp().mean().log()),
        # Roy and Vetterli (2007).
        "effective_rank": float(torch.special.entr(singular_values / singular_values.sum()).sum().exp()),
    }


def has_collapsed(before: dict[str, float], after: dict[str, float]) -> bool:
    return any(abs(after[name]) < COLLAPSE_SHARE * abs(before[name]) for name in ("uniformity", "effective_rank"))
