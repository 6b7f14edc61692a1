"""A fixed map, fitted on the first task, that brings any backbone's features to one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Of a unit vector's squared length. It keeps the scale sane when the first task is a few similar rows.
SMALLEST_TOTAL_VARIANCE = 0.01


class InputMap(nn.Module):
    """L2-normalises, centres, scales to unit mean variance, and may rotate to the principal axes."""

    centre: Tensor
    axes: Tensor  # a matrix, or without a rotation one number

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dimensions))
        self.register_buffer("axes", torch.tensor(dimensions**0.5))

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
    def scale(self) -> float:
        return float(self.axes[:, 0].norm() if self.axes.ndim else self.axes)

    def to_space_of(self, other: nn.Module) -> tuple[Tensor, Tensor]:
        """A and b such that `other(x)` is `self(x) @ A + b`."""
        assert isinstance(other, InputMap)
        own, theirs = (
            one.axes if one.axes.ndim else torch.diag(one.axes.expand(len(one.centre))) for one in (self, other)
        )
        return own.T @ theirs / self.scale**2, (self.centre - other.centre) @ theirs


class JoinedMap(nn.Module):
    """An `InputMap` for the backbone's own feature, and one for the inner blocks that are joined to it.

    The first is thus mapped as it would be alone. The second is never rotated, which would take a large matrix.
    """

    def __init__(self, own_dimensions: int, inner_dimensions: int) -> None:
        super().__init__()
        self.widths = [own_dimensions, inner_dimensions]
        self.own = InputMap(own_dimensions)
        self.inner = InputMap(inner_dimensions)

    @property
    def is_rotated(self) -> bool:
        return self.own.is_rotated

    @property
    def centre(self) -> Tensor:
        return torch.cat([self.own.centre, self.inner.centre])

    def fit(self, features: Tensor, rotate: bool = True) -> None:
        own, inner = features.split(self.widths, 1)
        self.own.fit(own, rotate)
        self.inner.fit(inner, rotate=False)

    def forward(self, features: Tensor) -> Tensor:
        own, inner = features.split(self.widths, 1)
        return torch.cat([self.own(own), self.inner(inner)], 1)

    def inverse(self, points: Tensor) -> Tensor:
        own, inner = points.split(self.widths, 1)
        return torch.cat([self.own.inverse(own), self.inner.inverse(inner)], 1)

    def to_space_of(self, other: nn.Module) -> tuple[Tensor, Tensor]:
        assert isinstance(other, JoinedMap)
        matrices, offsets = zip(self.own.to_space_of(other.own), self.inner.to_space_of(other.inner), strict=True)
        return torch.block_diag(*matrices), torch.cat(offsets)
