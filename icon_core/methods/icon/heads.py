"""The closed-form heads that need a class to have many rows. Each gives two named scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.methods.icon.head_weights import Scores
from icon_core.statistics.mixtures import ClassMixtures

CLASSES_AT_ONCE = 128
CENTRE_SHARPNESS = 40.0
NO_CENTRE = -1e4  # as a log share; finite, so that it survives any arithmetic


class Derived(nn.Module):
    """A head that is rebuilt from the learner's state, so that none of it is stored."""

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class LikelihoodHead(Derived):
    """Each class as a heavy-tailed Gaussian: the pooled covariance plus `class_weight` times its own part."""

    whitener: Tensor
    means: Tensor
    axes: Tensor
    offsets: Tensor
    log_determinants: Tensor
    mean_errors: Tensor

    def __init__(self, mixtures: ClassMixtures, class_weight: float) -> None:
        super().__init__()
        whitener, counts = mixtures.moments.whitener(), mixtures.moments.counts
        means, weights = mixtures.moments.means @ whitener, class_weight * mixtures.trust()
        # Small classes leave most of their clusters and directions empty.
        used = torch.cat([mixtures.sizes.any(0), mixtures.directions.any(2).any(0)])
        blocks, log_determinants = [], []
        for start in range(0, len(means), CLASSES_AT_ONCE):
            block = slice(start, start + CLASSES_AT_ONCE)
            factors = mixtures.factors(block)[:, used] @ whitener * weights[block, None, None].sqrt()
            # Woodbury: (I + FᵀF)⁻¹ = I − AᵀA, where A = L⁻¹F and LLᵀ = I + FFᵀ.
            inner = factors.double() @ factors.double().mT + torch.eye(factors.shape[1], device=means.device)
            lower = torch.linalg.cholesky(inner).float()
            blocks.append(torch.linalg.solve_triangular(lower, factors, upper=False))
            log_determinants.append(2 * lower.diagonal(dim1=1, dim2=2).log().sum(1))
        axes = torch.cat(blocks).contiguous()
        self.keep(
            whitener=whitener,
            means=means,
            axes=axes,
            offsets=(axes @ means[..., None])[..., 0],
            log_determinants=torch.cat(log_determinants),
            # The squared distance to a mean of n rows is too long by this much on average.
            mean_errors=(len(whitener) - mixtures.moments.added_variance() * whitener.square().sum())
            / counts.clamp_min(1),
        )

    def forward(self, features: Tensor) -> Scores:
        """Log-likelihoods (rows, classes), up to a constant: under each class's covariance, and the pooled one."""
        points = features @ self.whitener
        pooled = points.square().sum(1, keepdim=True) - 2 * points @ self.means.T + self.means.square().sum(1)
        explained = [
            _products(points, axes).sub_(offsets).square_().sum(2) for axes, offsets in _blocks(self.axes, self.offsets)
        ]
        own = self._log_density(pooled - torch.cat(explained, 1)) - self.log_determinants / 2
        return {"class_likelihood": own, "pooled_likelihood": self._log_density(pooled)}

    def _log_density(self, squared_distances: Tensor) -> Tensor:
        """Student's t with one degree of freedom."""
        dimensions = self.means.shape[1]
        unbiased = torch.maximum(squared_distances - self.mean_errors, squared_distances.clamp_min(0) / 4)
        return -(dimensions + 1) / 2 * ((1 + unbiased) / dimensions).log()


class CentreHead(Derived):
    """Cosines, seen from the middle of all classes: to each class's nearest centres, and to its mean.

    The second tends to get a negative weight. Being near some part of a class then counts for more than
    being like the class in general.
    """

    middle: Tensor
    whitener: Tensor
    centres: Tensor
    log_shares: Tensor
    means: Tensor

    def __init__(self, mixtures: ClassMixtures) -> None:
        super().__init__()
        middle, whitener, used = mixtures.moments.means.mean(0), mixtures.moments.whitener(), mixtures.sizes.any(0)
        shares = mixtures.sizes[:, used] / mixtures.moments.counts[:, None].clamp_min(1)
        self.keep(
            middle=middle,
            whitener=whitener,
            centres=CENTRE_SHARPNESS * F.normalize((mixtures.centres[:, used] - middle) @ whitener, dim=2),
            log_shares=shares.log().clamp_min(NO_CENTRE),
            means=F.normalize(mixtures.moments.means - middle, dim=1),
        )

    def forward(self, features: Tensor) -> Scores:
        points = F.normalize((features - self.middle) @ self.whitener, dim=1)
        near = [
            _products(points, centres).add_(shares).logsumexp(2)
            for centres, shares in _blocks(self.centres, self.log_shares)
        ]
        like = F.normalize(features - self.middle, dim=1) @ self.means.T
        return {"nearest_centres": torch.cat(near, 1), "class_mean": like}


def _blocks(first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(first.split(CLASSES_AT_ONCE), second.split(CLASSES_AT_ONCE), strict=True))


def _products(points: Tensor, vectors: Tensor) -> Tensor:
    """(rows, dimensions) with (classes, vectors, dimensions), to (rows, classes, vectors)."""
    products: Tensor = (points @ vectors.flatten(0, 1).T).unflatten(1, vectors.shape[:2])
    return products
