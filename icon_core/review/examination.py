"""All of a review, from features. A labelled row is scored by statistics that have not seen it or its near-copies."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.learner import ROWS_SCORED_AT_ONCE, plain_torch, scoring_batches, seeded
from icon_core.methods.icon.head_weights import COARSE_PRIORS, Prior, Scores
from icon_core.methods.icon.heads import TwoCovariances
from icon_core.methods.icon.novelty import familiarity
from icon_core.methods.icon.state import IconSettings, IconState
from icon_core.methods.memory import dealt_folds
from icon_core.objectives import CLIP_TEMPERATURE, group_sums, nce_logits
from icon_core.review.neighbours import Sketcher, UnlabelledPool, Whitener, class_spread, copy_groups, nearest
from icon_core.review.wrong_labels import LabelIssues, Rivalries
from icon_core.statistics.moments import InputMap, ShrunkMoments

FEWEST_FOR_A_SCALE = 10
PRIORS = {
    # From a flat start, the fit can explain wrong labels away as classes that overlap.
    "two_covariances": Prior(0.5, 0.3, least=0.01),
    "class_mean": Prior(0.0, 5.0),
    "nearest_row": Prior(0.0, 5.0, least=0),
}
TEXT_PRIOR = Prior(0.0, 0.35, least=0)
MODEL_PRIOR = Prior(1.0, 0.2, least=0.1)
FOLDS = 10
ROWS_ADDED_AT_ONCE = 8192


class Known(NamedTuple):
    """A model whose classes count as known."""

    classifier: Classifier
    classes: Tensor  # the place of each of its own among all classes
    has_seen: Tensor  # (all rows,)


class Examination(NamedTuple):
    """Training rows come first, then test rows, then unlabelled ones. Each tensor's rows count in that order."""

    suspects: Tensor  # the most suspect first
    issues: LabelIssues  # of the training rows
    typicality: Tensor  # of each training row, for its label
    copies: Tensor  # a number that near-copies share
    picks: Tensor
    groups: list[Tensor]
    guesses: Tensor  # for each row that is unlabelled, the likeliest known class. Otherwise, or with none, -1


def examine(
    features: Tensor,
    labels: Tensor,
    tested: int,
    classes: int,
    texts: Tensor | None,
    known: Known | None,
    picks: int,
    sketcher: Sketcher | None = None,
) -> Examination:
    """`labels` are of the training rows, which `tested` rows follow. `texts` has a row for each of their classes."""
    with plain_torch(torch.device("cpu")), seeded(0):
        unit = torch.empty(features.shape)
        for block, rows in zip(unit.split(ROWS_SCORED_AT_ONCE), features.split(ROWS_SCORED_AT_ONCE), strict=True):
            F.normalize(rows.float(), out=block)
        neighbours = nearest(unit)
        copies = copy_groups(neighbours, class_spread(unit, labels), sketcher)
        whitener = Whitener(unit, neighbours, _middle_of(unit, known))
        labelled = _Labelled(unit[: len(labels)], labels, copies[: len(labels)], texts, whitener)
        issues = labelled.issues
        if known:
            issues = issues.or_else(_issues_by(known, features, labels, copies, classes))
        pool = torch.arange(len(labels) + tested, len(unit))
        novelty, guesses = _opinions_on(pool, features, unit, labelled, known)
        firsts = torch.full_like(copies, len(copies)).scatter_reduce(0, copies[pool], pool, "amin")
        worth_asking = pool[(firsts[copies[pool]] == pool) & ~torch.isin(copies[pool], copies[: len(labels)])]
        picked = pool[:0]
        groups = list[Tensor]()
        if len(worth_asking):
            found = UnlabelledPool(whitener(worth_asking), None if novelty is None else novelty[worth_asking])
            picked = worth_asking[found.picks(picks)]
            groups = [worth_asking[group] for group in found.groups()]
        with_copies = (pool[torch.isin(copies[pool], copies[group]) & ~torch.isin(pool, group)] for group in groups)
        groups = [torch.cat(both) for both in zip(groups, with_copies, strict=True)]
    return Examination(issues.worth_a_look(), issues, labelled.typicality, copies, picked, groups, guesses)


class _Labelled:
    """The training rows, each scored by the others."""

    def __init__(self, unit: Tensor, labels: Tensor, copies: Tensor, texts: Tensor | None, whitener: Whitener) -> None:
        classes = int(labels.max()) + 1 if len(labels) else 0
        priors = PRIORS | ({} if texts is None else {"zero_shot": TEXT_PRIOR})
        texts = None if texts is None else texts[:classes]
        rivalries = Rivalries(labels, classes, priors)
        self.typicality = torch.zeros(len(labels))
        self.folds = Folds(unit, labels, copies, texts, classes) if classes else None
        scale = [torch.zeros(0)]
        if self.folds:
            likenesses = Likenesses(whitener(torch.arange(len(labels))), self.folds, copies)
            for rows, scores, is_known in self.folds.scored():
                scores |= likenesses(rows)
                rivalries.enter(rows, scores, is_known)
                self.typicality[rows] = scores["class_mean"].gather(1, labels[rows, None])[:, 0]
                scale.append(familiarity(scores["two_covariances"])[is_known[labels[rows]]])
        self.issues = rivalries.label_issues()
        self.scale = torch.cat(scale)

    def opinion(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's novelty and likeliest class. Where no class has two rows, novelty is a rank among these rows."""
        assert self.folds
        scorer = self.folds.scorer()
        familiarities = []
        best = []
        for scores in map(scorer, scoring_batches(unit, self.folds.classes)):
            familiarities.append(familiarity(scores["two_covariances"]))
            best.append(torch.stack([COARSE_PRIORS[name].mean * one for name, one in scores.items()]).sum(0).argmax(1))
        found = torch.cat(familiarities)
        return _share_above(found, self.scale if len(self.scale) >= FEWEST_FOR_A_SCALE else found), torch.cat(best)


def _share_above(values: Tensor, scale: Tensor) -> Tensor:
    """A row's own rank breaks the ties, which are many at the unfamiliar end."""
    shares = 1 - torch.searchsorted(scale.sort().values, values) / len(scale)
    return 0.99 * shares + 0.01 * values.argsort(descending=True).argsort() / len(values)


def _issues_by(known: Known, features: Tensor, labels: Tensor, copies: Tensor, classes: int) -> LabelIssues:
    """The model speaks only of rows that it has not seen, not even as a near-copy."""
    rivalries = Rivalries(labels, classes, {"model": MODEL_PRIOR})
    is_known = torch.zeros(classes, dtype=torch.bool).index_fill(0, known.classes, True)
    unseen = (~torch.isin(copies[: len(labels)], copies[known.has_seen])).nonzero()[:, 0]
    for rows in scoring_batches(unseen, classes) if len(unseen) else ():
        scores = torch.zeros(len(rows), classes)
        scores[:, known.classes] = known.classifier.probabilities(features[rows]).clamp_min(1e-6).log()
        rivalries.enter(rows, {"model": scores}, is_known)
    return rivalries.label_issues()


def _opinions_on(
    pool: Tensor, features: Tensor, unit: Tensor, labelled: _Labelled, known: Known | None
) -> tuple[Tensor | None, Tensor]:
    """For all rows, of which the pool's count: the novelty and the class, by whichever finds a row more familiar."""
    novelty = torch.full((len(unit),), torch.inf)
    guesses = torch.full((len(unit),), -1)
    opinions = []
    if len(pool) and labelled.folds:
        opinions.append(labelled.opinion(unit[pool[0] :]))
    if len(pool) and known:
        confidences, best = (column[:, 0] for column in known.classifier.top(features[pool[0] :]))
        own = known.classifier.novelty(features[pool[0] :])
        opinions.append((_share_above(confidences, confidences) if own is None else own, known.classes[best]))
    for own, best in opinions:
        guesses[pool] = torch.where(own < novelty[pool], best, guesses[pool])
        novelty[pool] = own.minimum(novelty[pool])
    return novelty if opinions else None, guesses


def _middle_of(unit: Tensor, known: Known | None) -> Tensor:
    """Images of one new class are no group when seen from their own middle, so the model's classes count too."""
    learner = known.classifier.learner if known and known.classifier.feature_map is None else None
    if isinstance(learner, IconState) and len(means := learner.mixtures.moments.means):
        return (unit.mean(0) + F.normalize(learner.input_map.inverse(means)).mean(0)) / 2
    return unit.mean(0)


class Folds:
    """Near-copies share a fold, and each class's rows are dealt evenly."""

    def __init__(self, unit: Tensor, labels: Tensor, copies: Tensor, texts: Tensor | None, classes: int) -> None:
        self.unit = unit
        self.labels = labels
        self.texts = texts
        self.classes = classes
        self.input_map = InputMap(unit.shape[1])
        self.input_map.fit(F.pad(unit[:: -(-len(unit) // ROWS_ADDED_AT_ONCE)], (0, 0, 0, 1)), rotate=False)
        self.folds = dealt_folds(labels, copies, FOLDS)

    def scorer(self, moments: ShrunkMoments | None = None) -> Callable[[Tensor], Scores]:
        """From unit rows to the default method's coarse scores, by default by the moments of all rows."""
        head = TwoCovariances(moments or self._moments(self.folds >= 0))

        def scores(unit: Tensor) -> Scores:
            found = {"two_covariances": head(self.input_map(unit))["two_covariances"]}
            if self.texts is not None:
                found["zero_shot"] = nce_logits(unit[:, : self.texts.shape[1]], self.texts, CLIP_TEMPERATURE)
            return found

        return scores

    def scored(self) -> Iterator[tuple[Tensor, Scores, Tensor]]:
        """Batches of rows, their scores by the other folds, and which classes have rows in those."""
        parts = [self._moments(self.folds == fold) for fold in range(FOLDS)]
        for fold in self.folds.unique().tolist():
            others = self._moments(self.folds < 0)
            for part in parts[:fold] + parts[fold + 1 :]:
                others.include(part)
            if not others.counts.any():
                continue
            scorer = self.scorer(others)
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
