"""Volume-preserving flows (GIN) and the Gaussian posterior on their latent."""

import math
from typing import NamedTuple

import torch
from FrEIA.modules import GINCouplingBlock
from torch import Tensor, nn

LOG_STD_REACH = 1.5  # how far log σ may move from its start, either way


class Gaussian(NamedTuple):
    """Diagonal, with both fields (rows, dimensions)."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), torch.randn_like(self.mean))

    def rows(self, rows: Tensor | slice) -> "Gaussian":
        return Gaussian(self.mean[rows], self.log_std[rows])


class GIN(nn.Module):
    """An invertible map with |det J| = 1 that starts as the identity (Sorrenson et al., 2020)."""

    def __init__(self, dimensions: int, blocks: int, width: int, clamp: float = 1.0) -> None:
        super().__init__()

        def subnet(inputs: int, outputs: int) -> nn.Module:
            last = nn.Linear(width, outputs)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), last)

        self.blocks = nn.ModuleList(
            GINCouplingBlock([(dimensions,)], subnet_constructor=subnet, clamp=clamp, clamp_activation="TANH")
            for _ in range(blocks)
        )
        self.shuffles: Tensor = nn.Buffer(torch.rand(blocks, dimensions).argsort(1))

    def forward(self, points: Tensor) -> Tensor:
        for index in range(len(self.blocks)):
            points = self._couple(index, points, reverse=False)
        return points

    def inverse(self, points: Tensor) -> Tensor:
        for index in reversed(range(len(self.blocks))):
            points = self._couple(index, points, reverse=True)
        return points

    def _couple(self, index: int, points: Tensor, reverse: bool) -> Tensor:
        """Each block splits the coordinates its own way, and puts them back in their places."""
        shuffle = self.shuffles[index]
        (coupled,), _ = self.blocks[index]((points.gather(1, shuffle.expand_as(points)),), rev=reverse)
        restored: Tensor = coupled.gather(1, shuffle.argsort().expand_as(points))
        return restored


class ShearedGIN(GIN):
    """It begins with one linear coupling, which adds any mix of the other coordinates to the first `latent_dim`."""

    def __init__(self, dimensions: int, blocks: int, width: int, latent_dim: int) -> None:
        super().__init__(dimensions, blocks, width)
        self.shear = nn.Parameter(torch.zeros(latent_dim, dimensions - latent_dim))

    def forward(self, points: Tensor) -> Tensor:
        return super().forward(self._sheared(points, 1))

    def inverse(self, points: Tensor) -> Tensor:
        return self._sheared(super().inverse(points), -1)

    def _sheared(self, points: Tensor, sign: int) -> Tensor:
        latents, rest = points.tensor_split([len(self.shear)], dim=1)
        return torch.cat([latents + sign * (rest @ self.shear.T), rest], 1)


class PosteriorFlow(nn.Module):
    """q(z | x) of Eq. 9 and 11: the flow's first `latent_dim` outputs are its mean, and the rest are noise."""

    def __init__(
        self, dimensions: int, latent_dim: int, blocks: int, width: int, std: float = 0.22, sheared: bool = False
    ) -> None:
        super().__init__()
        self.first_log_std = math.log(std)
        self.latent_dim = min(latent_dim, dimensions)
        if sheared and self.latent_dim < dimensions:
            self.gin: GIN = ShearedGIN(dimensions, blocks, width, self.latent_dim)
        else:
            self.gin = GIN(dimensions, blocks, width)
        self.deviation = nn.Parameter(torch.zeros(2, self.latent_dim))  # a slope and an offset for each latent

    def mean(self, points: Tensor) -> Tensor:
        outputs: Tensor = self.gin(points)
        return outputs[:, : self.latent_dim]

    def forward(self, points: Tensor) -> Gaussian:
        mean = self.mean(points)
        change = torch.addcmul(self.deviation[1], self.deviation[0], mean).sigmoid() - 0.5
        return Gaussian(mean, self.first_log_std + 2 * LOG_STD_REACH * change)
