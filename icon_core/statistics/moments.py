"""The map that brings any backbone's features to one scale, and exact class means and their pooled covariance."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.learner import grown
from icon_core.objectives import group_sums

# Of a unit vector's squared length. It keeps the scale sane when the first task is a few similar rows.
SMALLEST_TOTAL_VARIANCE = 0.01
PANEL_COLUMNS = 256
WIDE = 1024  # beyond this, a few rows are whitened through their span


class InputMap(nn.Module):
    """L2-normalises, centres, scales to unit mean variance, and may rotate to the principal axes."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(dimensions))
        self.axes: Tensor = nn.Buffer(torch.tensor(dimensions**0.5))  # a matrix, or without a rotation one number

    def fit(self, features: Tensor, rotate: bool = True) -> None:
        unit = F.normalize(features, dim=1)
        self.centre = unit.mean(0)
        unit -= self.centre
        variance = unit.square().sum(1).mean().clamp_min(SMALLEST_TOTAL_VARIANCE)
        self.axes = (unit.shape[1] / variance).sqrt()
        if rotate:
            principal = torch.linalg.eigh((unit.T @ unit).double() / len(unit)).eigenvectors.flip(1)
            self.axes = (principal * self.axes).float().contiguous()

    def forward(self, features: Tensor) -> Tensor:
        centred = F.normalize(features, dim=1) - self.centre
        return centred @ self.axes if self.axes.ndim else centred * self.axes

    def inverse(self, points: Tensor) -> Tensor:
        """Up to the length that the features had."""
        return self.centre + (points @ self.axes.T if self.axes.ndim else points * self.axes) / self.scale**2

    @property
    def is_rotated(self) -> bool:
        return self.axes.ndim > 0

    @property
    def scale(self) -> Tensor:
        return self.axes[:, 0].square().sum().sqrt() if self.axes.ndim else self.axes

    def to_space_of(self, other: nn.Module) -> tuple[Tensor, Tensor]:
        """A and b such that `other(x)` is `self(x) @ A + b`."""
        assert isinstance(other, InputMap)
        own, theirs = (one.axes if one.axes.ndim else one.axes.expand(len(one.centre)).diag() for one in (self, other))
        return own.T @ theirs / self.scale**2, (self.centre - other.centre) @ theirs


class JoinedMap(nn.Module):
    """An `InputMap` for the backbone's own feature, and one for the inner blocks that are joined to it.

    The first is thus mapped as it would be alone. The second is never rotated, which would take a large matrix. It is
    folded: cut into pieces of a width, which are added up. That loses little, since it spans few directions, and unlike
    principal axes it does not depend on the first task.
    """

    def __init__(self, own_dimensions: int, inner_dimensions: int, folded_width: int) -> None:
        super().__init__()
        self.widths = [own_dimensions, inner_dimensions]
        self.folded_width = folded_width
        self.own = InputMap(own_dimensions)
        self.inner = InputMap(folded_width)

    def _parts(self, features: Tensor) -> tuple[Tensor, Tensor]:
        own, inner = features.split(self.widths, 1)
        pieces = F.pad(inner, (0, -self.widths[1] % self.folded_width)).unflatten(1, (-1, self.folded_width))
        return own, pieces.sum(1)

    def _joined(self, own: Tensor, folded: Tensor) -> Tensor:
        return F.pad(torch.cat([own, folded], -1), (0, self.widths[1] - self.folded_width))

    @property
    def is_rotated(self) -> bool:
        return self.own.is_rotated

    @property
    def centre(self) -> Tensor:
        return self._joined(self.own.centre, self.inner.centre)

    def fit(self, features: Tensor, rotate: bool = True) -> None:
        own, inner = self._parts(features)
        self.own.fit(own, rotate)
        self.inner.fit(inner, rotate=False)
        self.inner.axes = self.inner.axes * (self.widths[1] / self.folded_width) ** 0.5  # it weighs as it would whole

    def forward(self, features: Tensor) -> Tensor:
        own, inner = self._parts(features)
        return torch.cat([self.own(own), self.inner(inner)], 1)

    def inverse(self, points: Tensor) -> Tensor:
        own, inner = points.split([self.widths[0], self.folded_width], 1)
        return self._joined(self.own.inverse(own), self.inner.inverse(inner))

    def to_space_of(self, other: nn.Module) -> tuple[Tensor, Tensor]:
        assert isinstance(other, JoinedMap)
        matrices, offsets = zip(self.own.to_space_of(other.own), self.inner.to_space_of(other.inner), strict=True)
        return torch.block_diag(*matrices), torch.cat(offsets)


class ClassSums(nn.Module):
    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.sums: Tensor = nn.Buffer(torch.zeros(0, dimensions))

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.sums = grown(self.sums, classes) + group_sums(features, labels, classes)

    def remove(self, features: Tensor, labels: Tensor) -> None:
        self.add(-features, labels, len(self.sums))

    def append(self, other: "ClassSums") -> None:
        self.sums = torch.cat([self.sums, other.sums])

    def regroup(self, places: Tensor) -> None:
        self.sums = group_sums(self.sums[places >= 0], places[places >= 0], int(places.max()) + 1)


class ClassMoments(nn.Module):
    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.counts: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.means: Tensor = nn.Buffer(torch.zeros(0, dimensions))
        # the sum over all rows of (x − its class mean)(x − its class mean)ᵀ
        self.scatter: Tensor = nn.Buffer(torch.zeros(dimensions, dimensions))

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Merges by Chan's formula, so any division into tasks gives the batch result."""
        counts = labels.bincount(minlength=classes)
        means = group_sums(features, labels, classes) / counts.clamp_min(1)[:, None]
        within = features - means[labels]
        self._merge(counts, means, torch.addmm(self.scatter, within.T, within))

    def include(self, other: "ClassMoments") -> None:
        """More rows of the same classes."""
        self._merge(other.counts, other.means, self.scatter + other.scatter)

    def _merge(self, counts: Tensor, means: Tensor, both_scatters: Tensor) -> None:
        old_counts = grown(self.counts, len(counts))
        old_means = grown(self.means, len(counts))
        share = counts / (old_counts + counts).clamp_min(1)
        between = (means - old_means) * (old_counts * share).sqrt()[:, None]
        self.scatter = both_scatters.addmm_(between.T, between)
        self.counts = old_counts + counts
        self.means = old_means.lerp(means, share[:, None])

    def append(self, other: "ClassMoments") -> None:
        self.counts = torch.cat([self.counts, other.counts])
        self.means = torch.cat([self.means, other.means])
        self.scatter = self.scatter + other.scatter

    def regroup(self, places: Tensor) -> None:
        """As `Learner.regroup`. A dropped class cannot be taken out of the pooled covariance, which stays."""
        kept = places >= 0
        classes = int(places.max()) + 1
        counts = self.counts[kept]
        means = self.means[kept]
        covariance = self.covariance
        self.counts = counts.new_zeros(classes).index_add(0, places[kept], counts)
        self.means = group_sums(means * counts[:, None], places[kept], classes) / self.counts.clamp_min(1)[:, None]
        between = (means - self.means[places[kept]]) * counts.sqrt()[:, None]
        self.scatter = covariance * (counts.sum() - counts.count_nonzero()) + between.T @ between

    def remove(self, features: Tensor, labels: Tensor) -> None:
        """Undoes `add` of these rows."""
        gone = ClassMoments(features.shape[1]).to(features.device)
        gone.add(features, labels, len(self.counts))
        left = self.counts - gone.counts
        means = self.means + (self.means - gone.means) * (gone.counts / left.clamp_min(1))[:, None]
        between = (means - gone.means) * (left * gone.counts / self.counts.clamp_min(1)).sqrt()[:, None]
        self.scatter = self.scatter - gone.scatter - between.T @ between
        self.counts = left
        self.means = means

    @property
    def degrees_of_freedom(self) -> int:
        return max(1, int(self.counts.sum() - self.counts.count_nonzero()))

    @property
    def variance(self) -> float:
        """Within a class, for each dimension."""
        return float(self.scatter.diagonal().mean()) / self.degrees_of_freedom

    @property
    def covariance(self) -> Tensor:
        return self.scatter / self.degrees_of_freedom


class ShrunkMoments(ClassMoments):
    """With a pooled covariance that can be inverted, however few the rows."""

    def __init__(self, dimensions: int, ridge: float) -> None:
        super().__init__(dimensions)
        self.ridge = ridge
        self._whitened: tuple[Tensor, Tensor, bool] | None = None  # a scatter, its whitener, and if it is triangular

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self._whitened = None  # two large matrices, freed before more are made
        super().add(features, labels, classes)

    def leading(self, dimensions: int) -> "ShrunkMoments":
        """The moments of the first dimensions alone."""
        if dimensions == len(self.scatter):
            return self
        part = ShrunkMoments(0, self.ridge)
        part.counts = self.counts
        part.means = self.means[:, :dimensions]
        part.scatter = self.scatter[:dimensions, :dimensions]
        return part

    def added_variance(self) -> float:
        """The ridge of the pooled covariance, which grows as rows get few."""
        dimensions = len(self.scatter)
        variance = self.variance
        scarcity = min(dimensions / self.degrees_of_freedom, 4.0)
        return (variance if variance > 1e-4 else 1.0) * (self.ridge + scarcity)

    def whitener(self) -> Tensor:
        """W such that x W has the identity for its shrunk pooled covariance."""
        if self._whitened is None or self._whitened[0] is not self.scatter:
            of_few_rows = self._whitener_of_few_rows()
            whitener = self._triangular_whitener() if of_few_rows is None else of_few_rows
            self._whitened = self.scatter, whitener, of_few_rows is None
        return self._whitened[1]

    def _triangular_whitener(self) -> Tensor:
        shrunk = with_ridge(self.covariance, self.added_variance())
        is_well_conditioned = self.added_variance() > 1e-5 * shrunk.trace()
        return _triangular_inverse(torch.linalg.cholesky(shrunk.float() if is_well_conditioned else shrunk).float()).T

    def _whitener_of_few_rows(self) -> Tensor | None:
        """Outside the rows' span the covariance is only the ridge, so nothing large need be inverted."""
        dimensions = len(self.scatter)
        rank = self.degrees_of_freedom
        ridge = self.added_variance()
        if dimensions <= max(WIDE, 8 * rank):
            return None
        probes = torch.randn(dimensions, rank + 8, generator=torch.Generator().manual_seed(0))
        span = torch.linalg.qr(self.scatter @ probes.to(self.scatter)).Q
        variances, axes = torch.linalg.eigh((span.T @ self.scatter @ span).double() / rank)
        if variances.sum() < (1 - 1e-4) * dimensions * self.variance:  # it still holds classes that were dropped
            return None
        axes = span @ axes.float()
        changes = (variances.clamp_min(0) + ridge) ** -0.5 - ridge**-0.5
        whitener: Tensor = (axes * changes.float()) @ axes.T
        whitener.diagonal().add_(ridge**-0.5)
        return whitener

    def whitened(self, points: Tensor) -> Tensor:
        """`points @ whitener()`, without the work on a triangular matrix's zeros."""
        whitener = self.whitener()
        width = PANEL_COLUMNS // 2
        if self._whitened and not self._whitened[2]:
            return points @ whitener
        rows = points.reshape(-1, len(whitener))
        ends = range(width, len(whitener) + width, width)
        return torch.cat([rows[:, :end] @ whitener[:end, end - width : end] for end in ends], 1).view(points.shape)


def _triangular_inverse(lower: Tensor) -> Tensor:
    """By panels, which skips the zeros that one solve would work through."""
    inverse = torch.eye(len(lower), device=lower.device)
    for start in range(0, len(lower), PANEL_COLUMNS):
        panel = inverse[start:, start : start + PANEL_COLUMNS]
        panel.copy_(torch.linalg.solve_triangular(lower[start:, start:], panel, upper=False))
    return inverse


def with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    """A float64 copy of `matrix` with `ridge` added to its diagonal."""
    result = matrix.to(torch.float64, copy=True)
    result.diagonal().add_(ridge)
    return result


def triangle_of(symmetric: Tensor) -> Tensor:
    """The lower one, row by row. It is the one that a Cholesky factor is made from."""
    return symmetric[torch.ones_like(symmetric, dtype=torch.bool).tril()]


def from_triangle(triangle: Tensor) -> Tensor:
    size = math.isqrt(2 * len(triangle))
    lower = triangle.new_zeros(size, size)
    lower[torch.ones_like(lower, dtype=torch.bool).tril()] = triangle
    return lower + lower.tril(-1).T
