"""The score that means the same for a class of any size: a two-covariance model (PLDA; Ioffe, 2006).

Class centres are normal about their middle, and rows about their centre. Along an axis where the centres' variance
is b and the rows' is 1, a class of n rows has doubt s = b / (1 + n·b). Its next row is expected at n·s times its
mean, with variance 1 + s.
"""

import torch
from torch import Tensor

from icon_core.methods.icon.head_weights import Scores
from icon_core.methods.icon.heads import Derived
from icon_core.statistics.moments import ShrunkMoments

ROWS_FOR_HALF_A_VOTE = 30  # on the covariance of the centres
EVEN_SHARE = 0.6  # of that covariance, which is spread over all axes: new classes lie where no known one does
STIFFNESS = 30.0  # of a row's length, in dimensions
SMALLEST_VARIANCE = 1e-6


class TwoCovariances(Derived):
    middle: Tensor
    whitener: Tensor  # the moments' own, which other heads share
    axes: Tensor  # (dimensions, K), spanning the whitened means
    precisions: Tensor  # (K + 1, classes); the last is of all other axes
    pulls: Tensor  # (K, classes): each centre times its precisions
    constants: Tensor

    def __init__(self, moments: ShrunkMoments) -> None:
        super().__init__()
        counts, middle = moments.counts[:, None].float(), moments.means.mean(0)
        self.keep(middle=middle, whitener=moments.whitener())
        self.scale = _scale_to_unit_variance(moments)
        means, votes = self.whitened(moments.means), counts / (counts + ROWS_FOR_HALF_A_VOTE)
        _, spreads, axes = torch.linalg.svd(means * (votes / votes.sum()).sqrt(), full_matrices=False)
        along = torch.cat([spreads.square(), spreads.new_zeros(1)])
        between = (1 - EVEN_SHARE) * along + EVEN_SHARE * along.sum() / len(middle)
        doubts = between / (1 + counts * between)
        centres, precisions = means @ axes.T * counts * doubts[:, :-1], 1 / (1 + doubts)
        log_determinants = doubts[:, :-1].log1p().sum(1) + (len(middle) - len(axes)) * doubts[:, -1].log1p()
        self.keep(
            axes=axes.T.contiguous(),
            precisions=precisions.T.contiguous(),
            pulls=(centres * precisions[:, :-1]).T.contiguous(),
            constants=-((centres.square() * precisions[:, :-1]).sum(1) + log_determinants) / 2,
        )

    def whitened(self, features: Tensor) -> Tensor:
        return (features - self.middle) @ self.whitener * self.scale

    def forward(self, features: Tensor) -> Scores:
        """Log-likelihoods (rows, classes), up to a constant.

        A plain or blurred image lies nearer the middle than a vivid one of its class. So each row is first stretched
        by the most likely factor a, whose log-prior is STIFFNESS · (log a − a² / 2).
        """
        points = self.whitened(features)
        along = points @ self.axes
        elsewhere = (points.square().sum(1, keepdim=True) - along.square().sum(1, keepdim=True)).clamp_min(0)
        lengths = torch.cat([along.square(), elsewhere], 1) @ self.precisions + STIFFNESS
        agreements, freedom = along @ self.pulls, len(self.middle) + STIFFNESS
        # The positive root of lengths·a² − agreements·a = freedom, in the form that cancels nothing.
        outward = (agreements.square() + 4 * freedom * lengths).sqrt() + agreements.abs()
        stretches = torch.where(agreements > 0, outward / (2 * lengths), 2 * freedom / outward)
        return {"two_covariances": stretches * agreements / 2 + freedom * stretches.log() + self.constants}


def _scale_to_unit_variance(moments: ShrunkMoments) -> float:
    """Undoes the ridge's growth of the variance. One imagined row, as far off as half the classes' own variance,
    gives that variance a value before any class has two rows."""
    freedom, imagined = int(moments.counts.sum() - moments.counts.count_nonzero()), moments.means.var(0, correction=0)
    variance = (freedom * moments.variance + float(imagined.mean()) / 2) / (freedom + 1)
    return float(((moments.variance + moments.added_variance()) / max(variance, SMALLEST_VARIANCE)) ** 0.5)
