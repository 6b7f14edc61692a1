"""The paper's maths: volume-preserving flows (GIN), the Gaussian posterior on their latent, and the losses."""

import functools
import math
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LOG_STD_REACH = 1.5  # how far log σ may move from its start, either way
# Features that end in a LayerNorm have directions of no variance, whose likelihood would be unbounded.
SMALLEST_STD = 0.05
CLASSES_A_STEP = 1024
CLIP_TEMPERATURE = 0.01


class Gaussian(NamedTuple):
    """Diagonal, with both fields (rows, dimensions)."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), torch.randn_like(self.mean))

    def rows(self, rows: Tensor | slice) -> "Gaussian":
        return Gaussian(self.mean[rows], self.log_std[rows])


@functools.cache
def _freia() -> Any:
    """FrEIA imports `scipy.stats` for a block that we do not use, which takes a second. It now waits for that use."""
    rotations = SimpleNamespace(rvs=lambda size: scipy.stats.special_ortho_group.rvs(size))
    stand_in: Any = SimpleNamespace(special_ortho_group=rotations)
    sys.modules.setdefault("scipy.stats", stand_in)
    try:
        import FrEIA.modules
    finally:
        if sys.modules["scipy.stats"] is stand_in:
            del sys.modules["scipy.stats"]
    return FrEIA.modules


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
            _freia().GINCouplingBlock([(dimensions,)], subnet_constructor=subnet, clamp=clamp, clamp_activation="TANH")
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


class LatentPrior(nn.Module):
    """A diagonal Gaussian on the latent for each group (class or task), and a shared one on the noise."""

    def __init__(self, outputs: Tensor, groups: Tensor, group_count: int, latent_dim: int) -> None:
        """Starts from the moments of a flow's `outputs` (rows, dimensions)."""
        super().__init__()
        latents = outputs[:, :latent_dim]
        noise = outputs[:, latent_dim:]
        means = group_sums(latents, groups, group_count) / groups.bincount(minlength=group_count).clamp_min(1)[:, None]

        def log_std(deviations: Tensor) -> Tensor:
            return deviations.square().mean(0).sqrt().clamp_min(SMALLEST_STD).log()

        self.means = nn.Parameter(means)
        self.log_stds = nn.Parameter(log_std(latents - means[groups]).repeat(group_count, 1))
        self.noise_mean = nn.Parameter(noise.mean(0))
        self.noise_log_std = nn.Parameter(log_std(noise - noise.mean(0)))

    @property
    def sparse(self) -> list[nn.Parameter]:
        return [self.means, self.log_stds] if are_sampled(len(self.means)) else []

    def negative_log_likelihood(self, outputs: Tensor, groups: Tensor) -> Tensor:
        """Eq. 12 and 13, in nats for each row. A GIN's log-determinant is zero."""
        rows = len(outputs)
        sparse = bool(self.sparse)
        mean = torch.cat([F.embedding(groups, self.means, sparse=sparse), self.noise_mean.expand(rows, -1)], 1)
        log_std = torch.cat([F.embedding(groups, self.log_stds, sparse=sparse), self.noise_log_std.expand(rows, -1)], 1)
        log_std = log_std.clamp_min(math.log(SMALLEST_STD))
        return (0.5 * ((outputs - mean) / log_std.exp()).square() + log_std + 0.5 * math.log(2 * math.pi)).sum(1)


def gaussian_kl(ata: Gaussian, pta: Gaussian) -> Tensor:
    """KL(ATA ‖ PTA) of Eq. 14 in closed form, in nats for each row."""
    log_ratio = ata.log_std - pta.log_std
    gap = (ata.mean - pta.mean) * (-pta.log_std).exp()
    return (0.5 * ((2 * log_ratio).exp() + gap.square() - 1) - log_ratio).sum(1)


def nce_logits(embeddings: Tensor, class_vectors: Tensor, temperature: float) -> Tensor:
    """Cosine over τ, (rows, classes). Their cross-entropy is the NCE loss of section 6.2."""
    return F.normalize(embeddings, dim=1) @ (F.normalize(class_vectors, dim=1) / temperature).T


def are_sampled(classes: int) -> bool:
    """Whether a step reads and moves the parameters of only some of them."""
    return classes > CLASSES_A_STEP


def sampled_rivals(labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For a sampled softmax: the batch's classes and a draw of the others, and each label's place among those.

    The third is added to the logits, so that a drawn class counts for all that it stands for.
    """
    present, places = labels.unique(return_inverse=True)
    others = torch.randperm(classes, device=labels.device)
    others = others[~torch.isin(others, present)]
    drawn = others[: CLASSES_A_STEP // 2]
    log_counts = torch.zeros(len(present) + len(drawn), device=labels.device)
    log_counts[len(present) :] = math.log(max(1, len(others)) / max(1, len(drawn)))
    return torch.cat([present, drawn]), places, log_counts


def group_sums(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """The sum of each group's rows. Unlike `index_add`, it gives the same bits every time on CUDA."""
    sizes = groups.bincount(minlength=group_count)
    if not values.shape[1]:
        return values.new_zeros(group_count, 0)
    return F.embedding_bag(groups.argsort(stable=True), values, sizes.cumsum(0) - sizes, mode="sum")
