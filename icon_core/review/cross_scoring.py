"""Scores for labelled rows, each from statistics that have seen neither it nor its near-copies."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.learner import scoring_batches
from icon_core.methods.baselines.closed_form import CLIP_TEMPERATURE
from icon_core.methods.icon.head_weights import Scores
from icon_core.methods.icon.heads import TwoCovariances
from icon_core.methods.icon.state import IconSettings
from icon_core.methods.memory import ranks_by
from icon_core.objectives import group_sums, nce_logits
from icon_core.review.neighbours import nearest
from icon_core.statistics.input_map import InputMap
from icon_core.statistics.moments import ShrunkMoments

FOLDS = 10
ROWS_ADDED_AT_ONCE = 8192


class Scorer:
    """The default method's coarse scores, from unit rows. `texts` are aligned ones, a row for each class."""

    def __init__(self, moments: ShrunkMoments, input_map: InputMap, texts: Tensor | None) -> None:
        self.head = TwoCovariances(moments)
        self.input_map = input_map
        self.texts = texts

    def __call__(self, unit: Tensor) -> Scores:
        scores: Scores = self.head(self.input_map(unit))
        if self.texts is not None:
            scores["zero_shot"] = nce_logits(unit[:, : self.texts.shape[1]], self.texts, CLIP_TEMPERATURE)
        return scores


class Folds:
    """Near-copies share a fold, and each class's rows are dealt evenly."""

    def __init__(self, unit: Tensor, labels: Tensor, copies: Tensor, texts: Tensor | None, classes: int) -> None:
        self.unit = unit
        self.labels = labels
        self.texts = texts
        self.classes = classes
        self.input_map = InputMap(unit.shape[1])
        self.input_map.fit(F.pad(unit[:: -(-len(unit) // ROWS_ADDED_AT_ONCE)], (0, 0, 0, 1)), rotate=False)
        _, groups = copies.unique(return_inverse=True)
        of_group = labels.new_zeros(int(groups.max()) + 1).scatter_reduce(0, groups, labels, "amax")
        self.folds = ((ranks_by(torch.rand(len(of_group)), of_group) + of_group) % FOLDS)[groups]

    def scorer(self) -> Scorer:
        """Of all rows."""
        return Scorer(self._moments(self.folds >= 0), self.input_map, self.texts)

    def scored(self) -> Iterator[tuple[Tensor, Scores, Tensor]]:
        """Batches of rows, their scores by the other folds, and which classes have rows in those."""
        parts = [self._moments(self.folds == fold) for fold in range(FOLDS)]
        for fold in self.folds.unique().tolist():
            others = self._moments(self.folds < 0)
            for part in parts[:fold] + parts[fold + 1 :]:
                others.include(part)
            if not others.counts.any():
                continue
            scorer = Scorer(others, self.input_map, self.texts)
            for rows in scoring_batches((self.folds == fold).nonzero()[:, 0], self.classes):
                yield rows, scorer(self.unit[rows]), others.counts > 0

    def _moments(self, chosen: Tensor) -> ShrunkMoments:
        moments = ShrunkMoments(self.unit.shape[1], IconSettings().ridge)
        for rows in chosen.nonzero()[:, 0].split(ROWS_ADDED_AT_ONCE):  # once, even with none
            moments.add(self.input_map(self.unit[rows]), self.labels[rows], self.classes)
        return moments


class Likenesses:
    """Two more scores, from whitened `points`: the cosine to each class's mean, and to its nearest row."""

    def __init__(self, points: Tensor, folds: Folds, copies: Tensor) -> None:
        self.points = points
        self.folds = folds
        self.copies = copies
        self.neighbours = nearest(points)
        self.sums = group_sums(points, folds.labels, folds.classes)
        self.means: dict[int, Tensor] = {}  # of the latest fold's others

    def __call__(self, rows: Tensor) -> Scores:
        """The rows are of one fold."""
        labels = self.folds.labels
        classes = self.folds.classes
        if (fold := int(self.folds.folds[rows[0]])) not in self.means:
            own = self.folds.folds == fold
            self.means = {fold: F.normalize(self.sums - group_sums(self.points[own], labels[own], classes))}
        others, distances = (values[rows] for values in self.neighbours)
        nearness = (distances[:, -1:] - distances) / 2 * (self.copies[others] != self.copies[rows, None])
        best = torch.zeros(len(rows), classes).scatter_reduce(1, labels[others], nearness, "amax")
        return {"class_mean": self.points[rows] @ self.means[fold].T, "nearest_row": best}
