"""A small model of each class's features, from which old classes are replayed and by which rows are scored."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.learner import first_members, grown
from icon_core.statistics.moments import ShrunkMoments, with_ridge

ROWS_A_CLUSTER = 8  # on average, at least
SMALLEST_CLUSTER = 3  # so that a centre is never one image's features
LLOYD_ROUNDS = 8
ROWS_TO_TRUST_A_CLASS = 30  # at this many rows, a class's own covariance gets half its full weight
NOISE_ROWS = 4096
ROWS_SAMPLED_AT_ONCE = 8192


class ClassMixtures(nn.Module):
    """Each class as cluster centres and the main directions around them; all else is pooled.

    A class's scatter is split three ways: between its centres, along its directions, and the `remainder`.
    """

    def __init__(self, dimensions: int, clusters: int, rank: int, ridge: float) -> None:
        super().__init__()
        self.moments = ShrunkMoments(dimensions, ridge)
        # (classes, clusters, dimensions)
        self.centres: Tensor = nn.Buffer(torch.zeros(0, clusters, dimensions, dtype=torch.float16))
        self.sizes: Tensor = nn.Buffer(torch.zeros(0, clusters))  # (classes, clusters), rows in each
        # (classes, rank, dimensions), each as long as its standard deviation
        self.directions: Tensor = nn.Buffer(torch.zeros(0, min(rank, dimensions), dimensions, dtype=torch.float16))
        self.remainder: Tensor = nn.Buffer(torch.zeros(dimensions, dimensions))

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.moments.add(features, labels, classes)
        self.centres = grown(self.centres, classes)
        self.sizes = grown(self.sizes, classes)
        self.directions = grown(self.directions, classes)
        self.remainder = self.remainder.clone()
        for label, rows in enumerate(labels.argsort(stable=True).split(labels.bincount().tolist())):
            if len(rows):
                self._fit_class(label, [label], features[rows])

    def remove(self, features: Tensor, labels: Tensor) -> None:
        """The moments lose the rows exactly, and each row's nearest centre loses its weight. A class keeps a row."""
        counts = self.moments.counts
        # Near-duplicates were counted as one row, so more may be given than there are.
        is_there = (labels.bincount(minlength=len(counts)) < counts)[labels]
        self.moments.remove(features[is_there], labels[is_there])
        self.remainder = self.remainder * self.moments.counts.sum() / counts.sum()
        self.sizes = self.sizes.clone()
        for label in labels[is_there].unique().tolist():
            distances = torch.cdist(features[labels == label], self.centres[label].float())
            nearest = distances.masked_fill(self.sizes[label] == 0, torch.inf).argmin(1)
            left = (self.sizes[label] - nearest.bincount(minlength=self.sizes.shape[1])).clamp_min(0)
            self.sizes[label] = left * self.moments.counts[label] / left.sum()

    def leading(self, dimensions: int) -> "ClassMixtures":
        """The statistics of the first dimensions alone."""
        if dimensions == len(self.remainder):
            return self
        part = ClassMixtures(0, 0, 0, self.moments.ridge)
        part.moments = self.moments.leading(dimensions)
        part.sizes = self.sizes
        part.centres = self.centres[..., :dimensions]
        part.directions = self.directions[..., :dimensions]
        part.remainder = self.remainder[:dimensions, :dimensions]
        return part

    def append(self, other: "ClassMixtures") -> None:
        self.moments.append(other.moments)
        self.centres = torch.cat([self.centres, other.centres])
        self.sizes = torch.cat([self.sizes, other.sizes])
        self.directions = torch.cat([self.directions, other.directions])
        self.remainder = self.remainder + other.remainder

    def regroup(self, places: Tensor) -> None:
        self.remainder = self.remainder * self.moments.counts[places >= 0].sum() / self.moments.counts.sum()
        self.moments.regroup(places)
        self.centres = self.centres.clone()
        self.sizes = self.sizes.clone()
        self.directions = self.directions.clone()
        first = first_members(places)
        for place in (places[places >= 0].bincount() > 1).nonzero()[:, 0].tolist():
            self._fit_class(int(first[place]), (places == place).nonzero()[:, 0].tolist(), self.remainder[:0])
        self.centres = self.centres[first]
        self.sizes = self.sizes[first]
        self.directions = self.directions[first]

    def move(self, matrix: Tensor, offset: Tensor) -> None:
        """To the statistics of `x @ matrix + offset`."""
        self.moments.means = self.moments.means @ matrix + offset
        self.moments.scatter = matrix.T @ self.moments.scatter @ matrix
        self.remainder = matrix.T @ self.remainder @ matrix
        self.centres = (self.centres.float() @ matrix + offset).half()
        self.directions = (self.directions.float() @ matrix).half()

    def _fit_class(self, label: int, members: list[int], rows: Tensor) -> None:
        """From new rows and the classes `members`, whose centres count as weighted rows."""
        used = self.sizes[members] > 0
        clusters = self.sizes.shape[1]
        points = torch.cat([self.centres[members][used].float(), rows])
        weights = torch.cat([self.sizes[members][used], rows.new_ones(len(rows))])
        centres, sizes, nearest = k_means(points, weights, clusters)
        earlier = (self.directions[members].float() * self.sizes[members].sum(1).sqrt()[:, None, None]).flatten(0, 1)
        spread = torch.cat([earlier[earlier.any(1)], (points - centres[nearest]) * weights.sqrt()[:, None]])
        # Directions are ranked against the pooled covariance: what all classes share needs no copy in each.
        rank = self.directions.shape[1]
        if len(spread) > rank:
            mixing = leading_row_mixes(spread @ self.moments.whitener(), rank)
            directions = mixing @ spread
            rest = spread - mixing.T @ directions
            self.remainder.addmm_(rest.T, rest)
        else:
            directions = torch.linalg.svd(spread, full_matrices=False).U.T @ spread  # so that none is a row
        self.centres[label] = grown(centres, clusters)
        self.sizes[label] = grown(sizes, clusters)
        self.directions[label] = grown(directions, rank) / weights.sum().sqrt()

    def trust(self) -> Tensor:
        return self.moments.counts / (self.moments.counts + ROWS_TO_TRUST_A_CLASS)

    def spreads(self, classes: slice) -> Tensor:
        """(classes, clusters + rank, dimensions): each class's centres less its mean, and then its directions."""
        offsets = self.centres[classes] - self.moments.means[classes, None]
        return torch.cat([offsets, self.directions[classes].float()], 1)

    def shares(self) -> Tensor:
        """(classes, clusters + rank): the weights of the spreads' outer products in a class's stored covariance."""
        of_centres = self.sizes / self.moments.counts[:, None].clamp_min(1)
        return F.pad(of_centres, (0, self.directions.shape[1]), value=1)

    def batches(self, classes: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Samples and their labels without end, equally from each of `classes`."""
        device = classes.device
        dimensions = self.remainder.shape[0]

        def noise(covariance: Tensor) -> Tensor:
            floor = 1e-4 * float(covariance.diagonal().mean()) + 1e-8
            root: Tensor = torch.linalg.cholesky(with_ridge(covariance, floor))
            return torch.randn(NOISE_ROWS, dimensions, device=device) @ root.T.float()

        own_noise = noise(self.remainder / self.moments.counts.sum())
        pooled_noise = noise(self.moments.covariance)
        trust = self.trust()
        means = self.moments.means
        each = -(-max(ROWS_SAMPLED_AT_ONCE, size) // len(classes))
        own_share = trust[classes, None, None].sqrt()
        pooled_share = (1 - trust[classes, None, None]).sqrt()
        labels = classes.repeat_interleave(each)
        while True:
            picks = torch.randint(NOISE_ROWS, (2, len(classes), each), device=device)
            clusters = torch.multinomial(self.sizes[classes], each, replacement=True)
            rows = self.centres[classes[:, None], clusters].float()
            along = torch.randn(len(classes), each, self.directions.shape[1], device=device)
            rows.baddbmm_(along, self.directions[classes].float()).add_(own_noise[picks[0]]).sub_(means[classes, None])
            rows.mul_(own_share).addcmul_(pooled_share, pooled_noise[picks[1]]).add_(means[classes, None])
            order = torch.randperm(len(labels), device=device)
            for batch in order[: len(order) // size * size].split(size):
                yield rows.flatten(0, 1)[batch], labels[batch]


def k_means(points: Tensor, weights: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Weighted k-means: the centres, their total weights and each point's centre."""
    count = max(1, min(most, len(points), int(weights.sum()) // ROWS_A_CLUSTER))
    # Heavy points are earlier centres, and the best places to start from.
    centres = points[(weights + torch.rand_like(weights)).topk(count).indices]
    for remaining in reversed(range(LLOYD_ROUNDS + 1)):
        nearest = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
        members = F.one_hot(nearest, len(centres)).T * weights
        sizes = members.sum(1)
        centres = members @ points / sizes.clamp_min(1)[:, None]
        large = sizes >= min(SMALLEST_CLUSTER, float(sizes.max()))
        if large.all() and (remaining <= 1 or len(centres) == 1):
            return centres, sizes, nearest
        if remaining:
            centres = centres[large]
    return k_means(points, weights, int(large.sum()))  # rare: the last round left a cluster too small


def leading_row_mixes(matrix: Tensor, rank: int) -> Tensor:
    """The leading left singular vectors, as orthonormal rows, by a randomised SVD."""
    if not rank:
        return matrix.new_zeros(0, len(matrix))
    vectors, _, _ = torch.svd_lowrank(matrix, q=min(2 * rank, *matrix.shape))
    return vectors[:, :rank].T
