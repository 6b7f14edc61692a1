"""Unlabelled rows: which to label next, and which of them may be new classes."""

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from icon_core.review.neighbours import MOST_COMPARED, nearest

NEIGHBOURS_ASKED = 5
KEENNESS = 4  # a row counts by this power of its rank in novelty
PICKS_AT_ONCE = 512
UNFAMILIAR = 0.7
GROUP_NOVELTY = 0.78
SMALLEST_GROUP = 4
GROUP_COSINES = (0.35, 0.5)  # a group is labelled at once, so it had better be split than mixed
BEYOND_REACH = 0.1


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
