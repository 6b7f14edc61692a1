"""The closed-form heads of the default method."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.methods.icon.head_weights import INNER, Scores
from icon_core.space import FeatureSpace
from icon_core.statistics.mixtures import ClassMixtures
from icon_core.statistics.moments import ShrunkMoments

SPREADS_AT_ONCE = 4096
CENTRE_SHARPNESS = 40.0
NO_CENTRE = -1e4  # as a log share; finite, so that it survives any arithmetic
SHORTEST = 1e-3  # of a whitened vector whose direction is more than rounding
ROWS_FOR_HALF_A_VOTE = 30  # on the covariance of the centres
EVEN_SHARE = 0.6  # of that covariance, which is spread over all axes: new classes lie where no known one does
STIFFNESS = 30.0  # of a row's length, in dimensions
SMALLEST_VARIANCE = 1e-6


class Derived(nn.Module):
    """A head that is rebuilt from the learner's state, so that none of it is stored."""

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class MixtureHeads(Derived):
    """Two heads of two scores each. They share their main cost, a row's products with every centre and direction.

    The likelihood head takes each class as a heavy-tailed Gaussian, with the pooled covariance plus `own_covariance`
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

    def __init__(self, mixtures: ClassMixtures, own_covariance: float) -> None:
        super().__init__()
        moments = mixtures.moments
        weights = own_covariance * mixtures.trust()
        middle = moments.means.mean(0)
        whitener = moments.whitener()
        counts = moments.counts.clamp_min(1)
        means = (moments.means - middle) @ whitener
        # Small classes leave most of their clusters and directions empty.
        filled = mixtures.sizes.any(0)
        used = torch.cat([filled, mixtures.directions.any(2).any(0)])
        shares = mixtures.shares()[:, used]
        centres = int(filled.sum())
        spreads, mixers = (means.new_empty(*shares.shape, size) for size in (len(middle), shares.shape[1]))
        lengths = means.new_empty(len(means), centres)
        log_determinants = torch.empty_like(weights)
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
        squares = points.square().sum(1)
        with_means = self.means @ points.T
        lengths = squares.sqrt().clamp_min(SHORTEST)
        explained = []
        near = []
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


class TwoCovariances(Derived):
    """The score that means the same for a class of any size (PLDA; Ioffe, 2006).

    Class centres are normal about their middle, and rows about their centre. Along an axis where the centres' variance
    is b and the rows' is 1, the centre of a class of n rows has the variance s = b / (1 + n·b). Its next row is
    expected at n·s times its mean, with variance 1 + s.
    """

    middle: Tensor
    whitener: Tensor  # the moments' own, which other heads share
    axes: Tensor  # (dimensions, K), spanning the whitened means
    precisions: Tensor  # (K + 1, classes); the last is of all other axes
    pulls: Tensor  # (K, classes): each centre times its precisions
    constants: Tensor
    directions: Tensor  # (K, classes): of the whitened means
    mean_errors: Tensor  # (classes,): in units of a row's deviation

    def __init__(self, moments: ShrunkMoments) -> None:
        super().__init__()
        counts = moments.counts[:, None].float()
        middle = moments.means.mean(0)
        self.keep(middle=middle, whitener=moments.whitener())
        self.scale = _scale_to_unit_variance(moments)
        means = self.whitened(moments.means)
        votes = counts / (counts + ROWS_FOR_HALF_A_VOTE)
        _, spreads, axes = torch.linalg.svd(means * (votes / votes.sum()).sqrt(), full_matrices=False)
        along = torch.cat([spreads.square(), spreads.new_zeros(1)])
        between = (1 - EVEN_SHARE) * along + EVEN_SHARE * along.sum() / len(middle)
        variances = between / (1 + counts * between)
        centres = means @ axes.T * counts * variances[:, :-1]
        precisions = 1 / (1 + variances)
        log_determinants = variances[:, :-1].log1p().sum(1) + (len(middle) - len(axes)) * variances[:, -1].log1p()
        self.keep(
            axes=axes.T.contiguous(),
            precisions=precisions.T.contiguous(),
            pulls=(centres * precisions[:, :-1]).T.contiguous(),
            constants=-((centres.square() * precisions[:, :-1]).sum(1) + log_determinants) / 2,
            directions=(F.normalize(means, eps=SHORTEST) @ axes.T).T.contiguous(),
            mean_errors=counts[:, 0].clamp_min(1).rsqrt(),
        )

    def whitened(self, features: Tensor) -> Tensor:
        return (features - self.middle) @ self.whitener * self.scale

    def forward(self, features: Tensor) -> Scores:
        """Log-likelihoods (rows, classes), up to a constant, and the cosines to the means.

        A plain or blurred image lies nearer the middle than a vivid one of its class. So each row is first stretched
        by the most likely factor a, whose log-prior is STIFFNESS · (log a − a² / 2).
        """
        points = self.whitened(features)
        along = points @ self.axes
        elsewhere = (points.square().sum(1, keepdim=True) - along.square().sum(1, keepdim=True)).clamp_min(0)
        lengths = torch.cat([along.square(), elsewhere], 1) @ self.precisions + STIFFNESS
        agreements = along @ self.pulls
        freedom = len(self.middle) + STIFFNESS
        # The positive root of lengths·a² − agreements·a = freedom, in the form that cancels nothing.
        outward = (agreements.square() + 4 * freedom * lengths).sqrt() + agreements.abs()
        stretches = torch.where(agreements > 0, outward / (2 * lengths), 2 * freedom / outward)
        return {
            "two_covariances": stretches * agreements / 2 + freedom * stretches.log() + self.constants,
            "cosine": along @ self.directions / points.norm(dim=1, keepdim=True).clamp_min(SHORTEST),
        }


def _scale_to_unit_variance(moments: ShrunkMoments) -> float:
    """Undoes the ridge's growth of the variance. One imagined row, as far off as half the classes' own variance,
    gives that variance a value before any class has two rows."""
    freedom = int(moments.counts.sum() - moments.counts.count_nonzero())
    imagined = moments.means.var(0, correction=0)
    variance = (freedom * moments.variance + float(imagined.mean()) / 2) / (freedom + 1)
    return float(((moments.variance + moments.added_variance()) / max(variance, SMALLEST_VARIANCE)) ** 0.5)


class ByPart(nn.Module):
    """A head's scores of the own feature, and what the inner blocks add to each.

    With no weight on the latter, a learner scores as if there were no inner blocks.
    """

    def __init__(self, space: FeatureSpace, head_of_width: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.own_dimensions = space.own_dimensions
        self.own = head_of_width(space.own_dimensions)
        self.joined = head_of_width(space.dimensions) if space.inner_dimensions else None

    def of_own_part(self, features: Tensor) -> Scores:
        scores: Scores = self.own(features[:, : self.own_dimensions])
        return scores

    def forward(self, features: Tensor) -> Scores:
        own = self.of_own_part(features)
        if self.joined is None:
            return own
        return own | {INNER + name: scores - own[name] for name, scores in self.joined(features).items()}
