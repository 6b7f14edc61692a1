"""Scores from the class statistics alone."""

import torch
from torch import Tensor, nn

from icon_core.mixtures import ClassMixtures

CLASSES_AT_ONCE = 128


class LikelihoodHead(nn.Module):
    """Each class as a heavy-tailed Gaussian: the pooled covariance plus `class_weight` times its own part.

    All of it is derived from the mixtures, so none of it is stored.
    """

    whitener: Tensor
    means: Tensor
    axes: Tensor
    offsets: Tensor
    log_determinants: Tensor
    mean_errors: Tensor

    def __init__(self, mixtures: ClassMixtures, class_weight: float, rank: int) -> None:
        super().__init__()
        whitener, counts = mixtures.whitener(), mixtures.moments.counts
        means, weights = mixtures.moments.means @ whitener, class_weight * mixtures.trust()
        axes, log_determinants = [], []
        for start in range(0, len(means), CLASSES_AT_ONCE):
            block = slice(start, start + CLASSES_AT_ONCE)
            factors = mixtures.factors(block) @ whitener * weights[block, None, None].sqrt()
            variances, mixes = torch.linalg.eigh((factors @ factors.mT).double())
            kept = slice(max(0, variances.shape[1] - max(rank, 1)), None)
            variances, mixes = variances[:, kept].float().clamp_min(0), mixes[..., kept].float()
            # Woodbury: (I + FᵀF)⁻¹ = I − AᵀA.
            axes.append(mixes.mT @ factors / (1 + variances[..., None]).sqrt())
            log_determinants.append(variances.log1p().sum(1))
        derived = {
            "whitener": whitener,
            "means": means,
            "axes": torch.cat(axes),
            "offsets": (torch.cat(axes) @ means[..., None])[..., 0],
            "log_determinants": torch.cat(log_determinants),
            # The distance to a mean of n rows is too long by this much on average.
            "mean_errors": (mixtures.moments.covariance @ whitener * whitener).sum() / counts.clamp_min(1),
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Log-likelihoods (rows, classes), up to a constant: under each class's covariance, and the pooled one."""
        points = features @ self.whitener
        pooled = points.square().sum(1, keepdim=True) - 2 * points @ self.means.T + self.means.square().sum(1)
        explained = [
            ((points @ axes.flatten(0, 1).T).unflatten(1, offsets.shape) - offsets).square().sum(2)
            for axes, offsets in zip(self.axes.split(CLASSES_AT_ONCE), self.offsets.split(CLASSES_AT_ONCE), strict=True)
        ]
        return self._log_density(pooled - torch.cat(explained, 1)) - self.log_determinants / 2, self._log_density(
            pooled
        )

    def _log_density(self, squared_distances: Tensor) -> Tensor:
        """Student's t with one degree of freedom."""
        dimensions = self.means.shape[1]
        unbiased = torch.maximum(squared_distances - self.mean_errors, squared_distances.clamp_min(0) / 4)
        return -(dimensions + 1) / 2 * ((1 + unbiased) / dimensions).log()
