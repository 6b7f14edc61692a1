"""What a row's nearest others show: near-copies, which unlabelled rows to label next, and groups of new ones."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor

from icon_core.statistics.moments import with_ridge

NEIGHBOURS = 32
RIDGE = 0.5
NEIGHBOURS_COMPARED = (0, 3, 9)
MOST_COMPARED = 4096
LEAF_ROWS = 1024
TREES = 8
NEAR = 0.2  # of the usual squared distance
FARTHEST_COPY = 0.1  # a squared distance
SAME = 1e-5  # likewise
SKETCH_TOLERANCE = 0.4
Sketcher = Callable[[Tensor], Tensor]
"""From all rows, the likeliest copies first, to a tiny standardised picture for each row in its place, or NaN."""

NEIGHBOURS_ASKED = 5
KEENNESS = 4  # a row counts by this power of its rank in novelty
PICKS_AT_ONCE = 512
UNFAMILIAR = 0.7
GROUP_NOVELTY = 0.78
SMALLEST_GROUP = 4
GROUP_COSINES = (0.35, 0.5)  # a group is labelled at once, so it had better be split than mixed
BEYOND_REACH = 0.1


class Neighbours(NamedTuple):
    """Both are (rows, neighbours), the nearest first."""

    rows: Tensor
    distances: Tensor  # squared, between unit rows


def nearest(unit: Tensor) -> Neighbours:
    """Exact for few rows. Of more, each is compared with those that share a leaf with it in some random tree."""
    count = min(NEIGHBOURS, len(unit) - 1)
    is_exact = len(unit) <= MOST_COMPARED
    rows = torch.zeros(len(unit), count, dtype=torch.long)
    cosines = unit.new_full((len(unit), count), -torch.inf)
    everything = torch.arange(len(unit))
    for leaf in [everything] if is_exact else (leaf for _ in range(TREES) for leaf in _leaves(unit, everything)):
        points = unit[leaf]
        found, places = (points @ points.T).fill_diagonal_(-torch.inf).topk(count)
        both = torch.cat([cosines[leaf], found], 1)
        candidates = torch.cat([rows[leaf], leaf[places]], 1)
        is_repeated = (leaf[places][..., None] == rows[leaf][:, None]).any(2) & cosines[leaf, :1].isfinite()
        both[:, count:][is_repeated] = -torch.inf
        cosines[leaf], best = both.topk(count)
        rows[leaf] = candidates.gather(1, best)
    return Neighbours(rows, (2 - 2 * cosines).clamp_min(0))


def _leaves(unit: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Halves the rows again and again, along a direction in which a sample of them spreads."""
    if len(rows) <= LEAF_ROWS:
        yield rows
        return
    sample = unit[rows[torch.randint(len(rows), (64,))]]
    sample -= sample.mean(0)
    direction = sample.T @ (sample @ F.normalize(sample[0] - sample[1], dim=0))
    heights = torch.cat([unit[block] @ direction for block in rows.split(LEAF_ROWS)])
    for half in rows[heights.argsort()].tensor_split(2):
        yield from _leaves(unit, half)


class Whitener:
    """Gives rows' directions from `middle`, once what differs between neighbours is scaled down.

    It takes no label, and brings the rows of one class together much as a pooled covariance does.
    """

    def __init__(self, unit: Tensor, neighbours: Neighbours, middle: Tensor) -> None:
        some = slice(None, None, -(-len(unit) // MOST_COMPARED))
        places = [place for place in NEIGHBOURS_COMPARED if place < neighbours.rows.shape[1]]
        steps = (unit[some, None] - unit[neighbours.rows[some][:, places]]).flatten(0, 1)
        scatter = steps.T @ steps
        ridge = (RIDGE + unit.shape[1] / max(1, len(steps))) * float(scatter.diagonal().mean()) + 1e-9
        self.unit = unit
        self.middle = middle
        self.matrix = torch.linalg.cholesky(with_ridge(scatter, ridge)).inverse().T.float()

    def __call__(self, rows: Tensor) -> Tensor:
        blocks = (self.unit[block] - self.middle for block in rows.split(MOST_COMPARED))
        return torch.cat([F.normalize(block @ self.matrix) for block in blocks])


def class_spread(unit: Tensor, labels: Tensor) -> float | None:
    """The median squared distance between two rows of one class, if there are such. A label of -1 is none."""
    shuffled = torch.randperm(len(labels))
    ordered = shuffled[labels[shuffled].argsort(stable=True)]
    first = ordered[:-1]
    second = ordered[1:]
    pairs = ((labels[first] == labels[second]) & (labels[first] >= 0)).nonzero()[:, 0]
    pairs = pairs[torch.randperm(len(pairs))[:MOST_COMPARED]]
    return float((unit[first[pairs]] - unit[second[pairs]]).square().sum(1).median()) if len(pairs) else None


def copy_groups(neighbours: Neighbours, spread: float | None, sketcher: Sketcher | None = None) -> Tensor:
    """A number for each row, which its near-copies share.

    Two rows are near-copies where they are far nearer than either's other neighbours, and than a class's rows are.
    Saving a photo again can move its feature further than that, so neighbours with the same sketch are copies too.
    """
    rows, distances = neighbours
    if not rows.shape[1]:
        return torch.arange(len(rows))
    around = distances[:, -1] if spread is None else distances[:, -1].clamp_max(spread)
    is_copy = distances <= (NEAR * torch.minimum(around[:, None], around[rows])).clamp(SAME, FARTHEST_COPY)
    if sketcher:
        sketches = sketcher((distances[:, 0] / around.clamp_min(SAME)).argsort())
        for block in sketches[:, 0].isfinite().nonzero()[:, 0].split(LEAF_ROWS):
            is_copy[block] |= (sketches[block, None] - sketches[rows[block]]).abs().amax(2) <= SKETCH_TOLERANCE
    ends = is_copy.nonzero()[:, 0].numpy(), rows[is_copy].numpy()
    links = coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(rows), len(rows)))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()


class UnlabelledPool:
    """`points` are whitened, and none is a near-copy of another. `novelty` is None where no class is known."""

    def __init__(self, points: Tensor, novelty: Tensor | None) -> None:
        self.points = points
        self.novelty = novelty
        found = nearest(points)
        self.reach = float(1 - found.distances[:, -1].median() / 2) if len(points) > 1 else 0.0  # as a cosine
        self.weights = torch.ones(len(points))
        if novelty is not None:
            # An odd image of a known class has familiar neighbours, and one of a new class has not.
            self.around = torch.cat([novelty[:, None], novelty[found.rows[:, :NEIGHBOURS_ASKED]]], 1).mean(1)
            self.weights = (((novelty + self.around).argsort().argsort() + 1) / len(points)) ** KEENNESS

    def picks(self, count: int) -> Tensor:
        """Each in turn is the row that stands for the most weight which the earlier ones do not."""
        picked = torch.zeros(0, dtype=torch.long)
        while (wanted := min(count, len(self.points)) - len(picked)) > 0:
            rows, weights = _sample(self.weights.index_fill(0, picked, 0))
            covered = torch.zeros(len(rows))
            for earlier in picked.split(PICKS_AT_ONCE) if len(picked) else ():
                covered = covered.maximum(self._likeness(earlier, rows).amax(0))
            chosen = _greedy_cover(self._likeness(rows, rows), weights, covered, min(wanted, PICKS_AT_ONCE))
            picked = torch.cat([picked, rows[chosen]])
        return picked

    def groups(self) -> list[Tensor]:
        """Of unfamiliar rows that are alike: the largest first, and in each the most typical row first."""
        is_candidate = torch.ones(len(self.points), dtype=torch.bool)
        if self.novelty is not None:
            is_candidate = (self.novelty + self.around) / 2 >= UNFAMILIAR
        rows, _ = _sample(self.weights * is_candidate)
        if len(rows) < SMALLEST_GROUP:
            return []
        cosines = self.points[rows] @ self.points[rows].T
        tree = linkage(squareform((1 - cosines).clamp_min(0).numpy(), checks=False), "average")
        least = min(max(GROUP_COSINES[0], self.reach + BEYOND_REACH), GROUP_COSINES[1])
        numbers = torch.from_numpy(fcluster(tree, 1 - least, "distance"))
        groups = []
        for number in (numbers.bincount() >= SMALLEST_GROUP).nonzero()[:, 0].tolist():
            members = (numbers == number).nonzero()[:, 0]
            if self.novelty is None or self.around[rows[members]].mean() >= GROUP_NOVELTY:
                groups.append(rows[members[cosines[members][:, members].sum(1).argsort(descending=True)]])
        return sorted(groups, key=len, reverse=True)

    def _likeness(self, rows: Tensor, others: Tensor) -> Tensor:
        """0 beyond a row's usual neighbours, and 1 from half of the way in."""
        cosines = self.points[rows] @ self.points[others].T
        return cosines.sub_(self.reach).mul_(2 / max(1 - self.reach, 1e-6)).clamp_(0, 1)


def _sample(weights: Tensor) -> tuple[Tensor, Tensor]:
    """As many rows as can be compared, and weights that make up for the rest (Duffield, Lund and Thorup, 2007)."""
    if len(rows := weights.nonzero()[:, 0]) <= MOST_COMPARED:
        return rows, weights[rows]
    priorities, rows = (weights / (1 - torch.rand_like(weights))).topk(MOST_COMPARED + 1)
    return rows[:-1], weights[rows[:-1]].maximum(priorities[-1])


def _greedy_cover(likeness: Tensor, weights: Tensor, covered: Tensor, count: int) -> list[int]:
    gains = (likeness - covered).clamp_min(0) @ weights + 1e-4 * weights
    chosen = list[int]()
    for _ in range(min(count, len(weights))):
        chosen.append(best := int(gains.argmax()))
        nearer = (likeness[best] > covered).nonzero()[:, 0]
        theirs = likeness[nearer].T
        now = likeness[best, nearer]
        gains += ((theirs - now).clamp_min(0) - (theirs - covered[nearer]).clamp_min(0)) @ weights[nearer]
        covered[nearer] = now
        gains[best] = -torch.inf
    return chosen
