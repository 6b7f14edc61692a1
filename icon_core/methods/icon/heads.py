"""The closed-form heads that need a class to have many rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.methods.icon.head_weights import Scores
from icon_core.statistics.mixtures import ClassMixtures

SPREADS_AT_ONCE = 4096
CENTRE_SHARPNESS = 40.0
NO_CENTRE = -1e4  # as a log share; finite, so that it survives any arithmetic
SHORTEST = 1e-3  # of a whitened vector whose direction is more than rounding


class Derived(nn.Module):
    """A head that is rebuilt from the learner's state, so that none of it is stored."""

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class MixtureHeads(Derived):
    """Two heads of two scores each. They share their main cost, a row's products with every centre and direction.

    The likelihood head takes each class as a heavy-tailed Gaussian, with the pooled covariance plus `class_weight`
    times its own part, and again with the pooled one alone.

    The centre head takes cosines, seen from the middle of all classes: to each class's nearest centres, and to its
    mean. The second tends to get a negative weight. Being near some part of a class then counts for more than being
    like the class in general.
    """

    middle: Tensor
    whitener: Tensor
    means: Tensor  # whitened, from the middle
    mean_squares: Tensor
    mean_directions: Tensor  # not whitened
    mean_errors: Tensor
    spreads: Tensor  # (classes, centres + directions, dimensions), whitened
    mixers: Tensor  # (classes, centres + directions, the same)
    offsets: Tensor
    log_determinants: Tensor
    sharpnesses: Tensor  # (classes, centres, 1), each over its centre's length
    log_shares: Tensor

    def __init__(self, mixtures: ClassMixtures, class_weight: float) -> None:
        super().__init__()
        moments, weights = mixtures.moments, class_weight * mixtures.trust()
        middle, whitener, counts = moments.means.mean(0), moments.whitener(), moments.counts.clamp_min(1)
        means = (moments.means - middle) @ whitener
        # Small classes leave most of their clusters and directions empty.
        filled = mixtures.sizes.any(0)
        used = torch.cat([filled, mixtures.directions.any(2).any(0)])
        shares, centres = mixtures.shares()[:, used], int(filled.sum())
        spreads, mixers = (means.new_empty(*shares.shape, size) for size in (len(middle), shares.shape[1]))
        lengths, log_determinants = means.new_empty(len(means), centres), torch.empty_like(weights)
        for block in _class_blocks(len(means), len(used)):
            spreads[block] = moments.whitened(mixtures.spreads(block)[:, used])
            lengths[block] = (spreads[block, :centres] + means[block, None]).norm(dim=2)
            mixers[block], log_determinants[block] = _woodbury(spreads[block], shares[block] * weights[block, None])
        self.keep(
            middle=middle,
            whitener=whitener,
            means=means,
            mean_squares=means.square().sum(1),
            mean_directions=F.normalize(moments.means - middle, dim=1),
            # The squared distance to a mean of n rows is too long by this much on average.
            mean_errors=(len(whitener) - moments.added_variance() * whitener.norm(dim=1).square().sum()) / counts,
            spreads=spreads,
            mixers=mixers,
            offsets=mixers @ (spreads @ means[..., None]),
            log_determinants=log_determinants,
            sharpnesses=CENTRE_SHARPNESS / lengths.clamp_min(SHORTEST)[..., None],
            log_shares=shares[:, :centres, None].log().clamp_min(NO_CENTRE),
        )

    def halve(self) -> None:
        """Keeps its largest part in float16, as the state keeps what that is made from."""
        self.spreads = self.spreads.half()

    def forward(self, features: Tensor) -> Scores:
        """Each (rows, classes). The likelihoods are logarithms, up to a constant."""
        points = (features - self.middle) @ self.whitener
        squares, with_means = points.square().sum(1), self.means @ points.T
        lengths, explained, near = squares.sqrt().clamp_min(SHORTEST), [], []
        for block in _class_blocks(*self.spreads.shape[:2]):
            spreads = self.spreads[block].float()
            products = (spreads.flatten(0, 1) @ points.T).unflatten(0, spreads.shape[:2])
            explained.append((self.mixers[block] @ products).sub_(self.offsets[block]).square_().sum(1))
            with_centres = products[:, : self.log_shares.shape[1]] + with_means[block, None]
            logits = with_centres.mul_(self.sharpnesses[block]).div_(lengths).add_(self.log_shares[block])
            near.append(logits.logsumexp(1))
        pooled = squares[:, None] - 2 * with_means.T + self.mean_squares
        return {
            "class_likelihood": self._log_density(pooled - torch.cat(explained).T) - self.log_determinants / 2,
            "pooled_likelihood": self._log_density(pooled),
            "nearest_centres": torch.cat(near).T,
            "class_mean": F.normalize(features - self.middle, dim=1) @ self.mean_directions.T,
        }

    def _log_density(self, squared_distances: Tensor) -> Tensor:
        """Student's t with one degree of freedom."""
        dimensions = self.means.shape[1]
        unbiased = torch.maximum(squared_distances - self.mean_errors, squared_distances.clamp_min(0) / 4)
        return -(dimensions + 1) / 2 * ((1 + unbiased) / dimensions).log()


def _woodbury(spreads: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each class's covariance I + FᵀF, where F = √weights · spreads: the mixer M, and the log-determinant.

    Its inverse is I − AᵀA, where A = L⁻¹F = M @ spreads and LLᵀ = I + FFᵀ.
    """
    scales = weights.double().sqrt()
    factors = spreads.double().mul_(scales[..., None])
    lower = torch.linalg.cholesky(factors @ factors.mT + torch.eye(scales.shape[1], device=scales.device))
    mixers = torch.linalg.solve_triangular(lower, scales.diag_embed(), upper=False)
    return mixers, 2 * lower.diagonal(dim1=1, dim2=2).log().sum(1)


def _class_blocks(classes: int, spreads_each: int) -> list[slice]:
    size = -(-SPREADS_AT_ONCE // spreads_each)
    return [slice(start, start + size) for start in range(0, classes, size)]
