"""Class means and their pooled covariance, accumulated exactly."""

import torch
from torch import Tensor, nn

from icon_core.learner import grown
from icon_core.objectives import group_sums


class ClassMoments(nn.Module):
    counts: Tensor
    means: Tensor
    scatter: Tensor  # the sum over all rows of (x − its class mean)(x − its class mean)ᵀ

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(0, dtype=torch.long))
        self.register_buffer("means", torch.zeros(0, dimensions))
        self.register_buffer("scatter", torch.zeros(dimensions, dimensions))

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Merges by Chan's formula, so any division into tasks gives the batch result."""
        old_counts, old_means = grown(self.counts, classes), grown(self.means, classes)
        counts = labels.bincount(minlength=classes)
        means = group_sums(features, labels, classes) / counts.clamp_min(1)[:, None]
        share = counts / (old_counts + counts).clamp_min(1)
        within, between = features - means[labels], (means - old_means) * (old_counts * share).sqrt()[:, None]
        self.scatter = self.scatter + within.T @ within + between.T @ between
        self.counts, self.means = old_counts + counts, old_means.lerp(means, share[:, None])

    @property
    def degrees_of_freedom(self) -> int:
        return max(1, int(self.counts.sum() - self.counts.count_nonzero()))

    @property
    def covariance(self) -> Tensor:
        return self.scatter / self.degrees_of_freedom


def with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    """A float64 copy of `matrix` with `ridge` added to its diagonal."""
    result = matrix.to(torch.float64, copy=True)
    result.diagonal().add_(ridge)
    return result
