"""Learners of tags, of which an image has any number.

*Marks* are (rows, tags): 1, 0, or -1 where the tag was not asked. Every buffer that is by tag has the tags last.
"""

import copy
import math
from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.errors import IconError, Overlap, some
from icon_core.learner import Learner, Settings
from icon_core.scenarios import Indices, dealt_by_tags
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import SMALLEST_TOTAL_VARIANCE, from_triangle, triangle_of

FOLDS = 5
RIDGES = (1.0, 0.3, 3.0, 10.0)  # for rows whose variances add up to 1. A tie goes to the first
TEXT_CORRELATION = 0.3  # that is expected between a tag and the cosine to its text
MOST_SHARES = 8
POOLED = 0  # the source of rows that cannot be withdrawn
SLOPE_PRIOR = 8.0, 10.0  # the mean and the deviation, in logits for a score that runs from 0 to 1
NEWTON_STEPS = 40


class TagLearner(Learner):
    """A linear score for each tag, which is calibrated on the scores that its rows got while they were held out."""

    calibrated = True

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.keys: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))  # (rows,): each one's image
        self.owners: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))  # and its source
        self.marks: Tensor = nn.Buffer(torch.zeros(0, 0, dtype=torch.int8))  # an image has one answer for a tag
        self.held_out: Tensor = nn.Buffer(torch.zeros(0, 0, dtype=torch.float16))
        self.texts: Tensor = nn.Buffer(torch.zeros(space.own_dimensions, 0))  # zeros, unless they are aligned
        self.weights: Tensor = nn.Buffer(torch.zeros(space.dimensions + 1, 0))
        self.calibration: Tensor = nn.Buffer(torch.zeros(3, 0))  # the slopes, the offsets and the thresholds

    def arrange(self, columns: Tensor) -> None:
        """Tag t becomes what tag `columns[t]` was, or a new one for -1."""
        for name, values in self.state().items():
            if values.ndim > 1 and name not in ("grams", "rows"):
                setattr(self, name, F.pad(values, (0, 1), value=-(name == "marks"))[..., columns])

    def points(self, features: Tensor) -> Tensor:
        """Each part at unit length, and then a 1."""
        own = self.space.own_dimensions
        parts = features[:, :own].float(), features[:, own : self.space.dimensions].float()
        return F.pad(torch.cat([F.normalize(part) for part in parts if part.shape[1]], 1), (0, 1), value=1)

    def score(self, features: Tensor) -> Tensor:
        """Each tag's own log-odds."""
        return self.points(features) @ self.weights * self.calibration[0] + self.calibration[1]

    def places_in(self, keys: Tensor) -> Tensor:
        """Where each of its rows stands among those distinct images, or else after the last."""
        both, places = torch.cat([keys, self.keys]).unique(return_inverse=True)
        found = torch.full_like(both, len(keys)).scatter(0, places[: len(keys)], torch.arange(len(keys)))
        return found[places[len(keys) :]]

    def answers(self, keys: Tensor, source: int | None = None) -> Tensor:
        """The marks that it holds for those images, from any source or from one."""
        marks = self.marks if source is None else self.marks.masked_fill(self.owners[:, None] != source, -1)
        blank = marks.new_full((len(keys) + 1, marks.shape[1]), -1)
        return blank.scatter_reduce(0, self.places_in(keys)[:, None].expand_as(marks), marks, "amax")[:-1]

    def add(self, features: Tensor, marks: Tensor, keys: Tensor, source: int, groups: Indices | None = None) -> None:
        """Learns the answers that it does not hold yet."""
        marks = marks.masked_fill(self.answers(keys) >= 0, -1)
        if not (rows := (marks >= 0).any(1)).any():
            return
        marks = marks[rows]
        units = None if groups is None else groups[rows.numpy()]
        folds = torch.from_numpy(
            dealt_by_tags(marks.numpy(), [1 / FOLDS] * FOLDS, int(torch.randint(2**31, ())), units)
        )
        self.keys = torch.cat([self.keys, keys[rows]])
        self.owners = torch.cat([self.owners, torch.full((len(marks),), source)])
        self.marks = torch.cat([self.marks, marks])
        held_out = self.fit(self.points(features[rows]), marks, folds, source)
        self.held_out = torch.cat([self.held_out, held_out.half()])
        self.calibrate((marks >= 0).any(0))

    def fit(self, points: Tensor, marks: Tensor, folds: Tensor, source: int) -> Tensor:
        """Sets the weights of the tags that were asked. Returns each row's scores as the other folds give them."""
        raise NotImplementedError

    def calibrate(self, tags: Tensor) -> None:
        for tag in tags.nonzero()[:, 0].tolist():
            asked = self.marks[:, tag] >= 0
            self.calibration[:, tag] = calibration_of(self.held_out[asked, tag].float(), self.marks[asked, tag].float())

    def odds_of_errors(self) -> Tensor:
        """(rows, tags): the log-odds that an answer is wrong, if one in a hundred is."""
        logits = self.held_out * self.calibration[0] + self.calibration[1]
        return (logits * (1 - 2 * self.marks) + math.log(0.01)).masked_fill(self.marks < 0, -torch.inf)


def calibration_of(scores: Tensor, truths: Tensor) -> Tensor:
    """Platt's slope and offset under normal priors, and the threshold of the best expected F1 (Lipton et al., 2014)."""
    share = (truths.sum() + 0.5) / (len(truths) + 1)
    design = F.pad(scores[:, None] - share, (0, 1), value=1)
    prior = torch.stack([torch.tensor(SLOPE_PRIOR[0]), share.logit()])
    precisions = torch.tensor([SLOPE_PRIOR[1], 3.0]) ** -2
    fitted = prior.clone()
    for _ in range(NEWTON_STEPS):
        chances = (design @ fitted).sigmoid()
        hessian = design.T * chances * (1 - chances) @ design + precisions.diag()
        step = torch.linalg.solve(hessian, (chances - truths) @ design + precisions * (fitted - prior))
        fitted -= step / step.abs().max().clamp_min(1)
        fitted[0].clamp_(min=1)  # or a few unlucky rows could turn the ranking upside down
    chances = F.pad((design @ fitted).sigmoid(), (1, 0), value=1).sort(descending=True).values  # with one imagined
    best = (2 * chances.cumsum(0) / (torch.arange(1, len(chances) + 1) + chances.sum())).max()
    return torch.stack([fitted[0], fitted[1] - fitted[0] * share, best / 2])


class TagRidge(TagLearner):
    """Ridge regression toward each tag's text, on just the rows for which that tag was asked.

    It keeps a *share* for each source: the Gram matrix G of its rows, and for each tag the portion a of them that were
    asked, and the sums Xᵀy. Where only some were, a·G stands in for their own Gram matrix, and the sums are moved by
    as much as keeps the weights the solution. So a tag that was not asked is never taken to be absent.
    """

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        width = space.dimensions + 1
        self.uses_texts = space.text_aligned
        self.sources: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.grams: Tensor = nn.Buffer(torch.zeros(0, width * (width + 1) // 2))  # each ends in its number of rows
        self.portions: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.sums: Tensor = nn.Buffer(torch.zeros(0, width, 0))
        self.errors: Tensor = nn.Buffer(torch.zeros(0, len(RIDGES), 0))  # of held-out rows, under each ridge

    def fit(self, points: Tensor, marks: Tensor, folds: Tensor, source: int) -> Tensor:
        gram = triangle_of(points.T @ points)
        whole = from_triangle(self.grams.sum(0) + gram)
        held_out = torch.zeros(len(RIDGES), *marks.shape)
        errors = torch.zeros(len(RIDGES), marks.shape[1])
        for tags, rows in self._asked_alike(marks >= 0):
            own, truths = points[rows], marks[rows][:, tags].float()
            system = from_triangle(self.portions[:, tags[0]] @ self.grams).double() + own.T @ own
            sums = self.sums[..., tags].sum(0) + own.T @ truths
            for out in folds[rows] == folds[rows].unique()[:, None]:
                others = system - own[out].T @ own[out], sums - own[out].T @ truths[out]
                held_out[:, rows[out][:, None], tags] = own[out] @ self._solved(*others, whole, tags)
            errors[:, tags] = (held_out[:, rows[:, None], tags] - truths).square().sum(1)
            self._choose(self._solved(system, sums, whole, tags), errors[:, tags], tags)
        portions = (marks >= 0).float().mean(0)
        fitted = points @ self.weights
        sums = points.T @ ((marks - fitted) * (marks >= 0) + portions * fitted)
        held_out = held_out.take_along_dim((self.errors.sum(0) + errors).argmin(0)[None, None], 0)[0]
        share = torch.tensor(source), gram, portions, sums, errors
        self._pool(*(torch.cat([old, new[None]]) for old, new in zip(self._shares(), share, strict=True)))
        return held_out

    def _shares(self) -> tuple[Tensor, ...]:
        return self.sources, self.grams, self.portions, self.sums, self.errors

    def _asked_alike(self, asked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Tags that have one Gram matrix, with the new rows for which they were asked."""
        tags = asked.any(0).nonzero()[:, 0]
        _, kinds = torch.cat([self.portions, asked])[:, tags].unique(dim=1, return_inverse=True)
        for kind in kinds.unique():
            yield tags[kinds == kind], asked[:, tags[kinds == kind][0]].nonzero()[:, 0]

    def _solved(self, system: Tensor, sums: Tensor, whole: Tensor, tags: Tensor) -> Tensor:
        """The weights under each ridge. `whole` is the Gram matrix of all rows, by which the parts are scaled."""
        rows = whole[-1, -1].clamp_min(1)
        mean = whole[-1, :-1] / rows
        covariance = whole[:-1, :-1] / rows - mean.outer(mean)
        parts = [one for one in covariance.diagonal().tensor_split([self.space.own_dimensions]) if len(one)]
        penalties = torch.cat(
            [(len(parts) * one.sum().clamp_min(SMALLEST_TOTAL_VARIANCE)).expand(len(one)) for one in parts]
        )
        texts = F.pad(self.texts[:, tags], (0, 0, 0, self.space.inner_dimensions))
        share = ((self.marks[:, tags] == 1).sum(0) + 0.5) / ((self.marks[:, tags] >= 0).sum(0) + 1)
        spreads = (texts * (covariance @ texts)).sum(0) + penalties.mean() / len(penalties)
        slopes = TEXT_CORRELATION * texts * (share * (1 - share) / spreads).sqrt()
        prior = torch.cat([slopes, (share - mean @ slopes)[None]])
        found = []
        for ridge in RIDGES:
            diagonal = F.pad(ridge * penalties, (0, 1)) + 1e-6 * rows  # the last outweighs any rounding
            lower = torch.linalg.cholesky(system + diagonal.diag())
            found.append(torch.cholesky_solve((sums + diagonal[:, None] * prior).double(), lower))
        return torch.stack(found).float()

    def _choose(self, weights: Tensor, more_errors: Tensor | float, tags: Tensor) -> None:
        best = (self.errors.sum(0)[:, tags] + more_errors).argmin(0)
        self.weights[:, tags] = weights.take_along_dim(best[None, None], 0)[0]

    def _pool(self, sources: Tensor, grams: Tensor, portions: Tensor, sums: Tensor, errors: Tensor) -> None:
        """Takes these shares, with those of one source joined. Beyond a few, the smallest are pooled."""
        while len(sources.unique()) > MOST_SHARES:
            smallest = min(set(sources.tolist()) - {POOLED}, key=lambda one: float(grams[sources == one, -1].sum()))
            sources, self.owners = (one.masked_fill(one == smallest, POOLED) for one in (sources, self.owners))
        self.sources, places = sources.unique(return_inverse=True)

        def joined(values: Tensor) -> Tensor:
            return values.new_zeros(len(self.sources), *values.shape[1:]).index_add(0, places, values)

        fitted = torch.stack([from_triangle(gram) @ self.weights for gram in grams])
        self.grams = joined(grams)
        self.errors = joined(errors)
        self.portions = joined(portions * grams[:, -1:]) / self.grams[:, -1:]
        self.sums = joined(sums + (self.portions[places] - portions)[:, None] * fitted)

    def refit(self, changed: Tensor) -> None:
        """The weights and the calibration of these tags, from its shares."""
        whole = from_triangle(self.grams.sum(0))
        for tags, _ in self._asked_alike(changed[None]):
            system = from_triangle(self.portions[:, tags[0]] @ self.grams).double()
            self._choose(self._solved(system, self.sums[..., tags].sum(0), whole, tags), 0, tags)
        self.calibrate(changed)

    def correct(self, features: Tensor, marks: Tensor, keys: Tensor) -> None:
        """Each answer that it holds becomes the one that is given."""
        places = self.places_in(keys)
        given = F.pad(marks, (0, 0, 0, 1), value=-1)[places]
        changes = (given - self.marks) * ((given >= 0) & (self.marks >= 0))
        for at, source in enumerate(self.sources):
            rows = changes.any(1).bool() & (self.owners == source)
            self.sums[at] += self.points(features[places[rows]]).T @ changes[rows].float()
        self.marks = self.marks + changes
        self.refit(changes.any(0).bool())

    def withdraw(self, source: int) -> None:
        stays = self.owners != source
        changed = (self.marks[~stays] >= 0).any(0)
        self.keys, self.owners, self.marks = self.keys[stays], self.owners[stays], self.marks[stays]
        self.held_out = self.held_out[stays]
        kept = self.sources != source
        self.sources, self.grams, self.portions, self.sums, self.errors = (one[kept] for one in self._shares())
        self.refit(changed)

    def append(self, other: Self) -> None:
        """Both have the same tags. What a source of the other's says of a tag must be all new, or all known."""
        other = copy.deepcopy(other)
        keys, places = other.keys.unique(return_inverse=True)
        own = self.answers(keys)[places]
        for at, source in enumerate(other.sources.tolist()):
            asked = (other.marks >= 0) & (other.owners == source)[:, None]
            is_known = (asked & (own >= 0)).any(0)
            if (asked & is_known & (own != other.marks)).any():
                raise Overlap("both have learned some images in batches that differ")
            other.marks[asked & is_known] = -1
            for values in (other.portions, other.sums, other.errors):
                values[at, ..., is_known] = 0
        rows = (other.marks >= 0).any(1)
        for name in ("keys", "owners", "marks", "held_out"):
            setattr(self, name, torch.cat([getattr(self, name), getattr(other, name)[rows]]))
        shares = [
            torch.cat([mine, theirs[other.portions.any(1)]])
            for mine, theirs in zip(self._shares(), other._shares(), strict=True)
        ]
        self.sources, self.grams, self.portions, self.sums, self.errors = shares
        self.refit((other.marks >= 0).any(0))
        self._pool(*shares)


class TagsByText(TagLearner):
    """The cosine to each tag's text. The labels serve only to calibrate it."""

    needs_aligned_text = True

    def fit(self, points: Tensor, marks: Tensor, folds: Tensor, source: int) -> Tensor:
        for tag in ((marks >= 0).any(0) & ~self.weights.any(0)).nonzero()[:, 0]:
            cosines = points[:, :-1] @ self.texts[:, tag]
            scale = 0.25 / cosines.std(correction=0).clamp_min(0.01)  # which suits the priors of the calibration
            self.weights[:, tag] = F.pad(self.texts[:, tag], (0, 1), value=-float(cosines.mean())) * scale
        return points @ self.weights


class TagLogistic(TagLearner):
    """One logistic regression for each tag, on all rows so far, with the penalty that held-out rows prefer."""

    upper_bound = True

    def __init__(self, settings: Settings, space: FeatureSpace) -> None:
        super().__init__(settings, space)
        self.rows: Tensor = nn.Buffer(torch.zeros(0, space.dimensions + 1, dtype=torch.float16))
        self.folds: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))

    def fit(self, points: Tensor, marks: Tensor, folds: Tensor, source: int) -> Tensor:
        self.rows = torch.cat([self.rows, points.half()])
        self.folds = torch.cat([self.folds, folds])
        rows = self.rows.float()
        parts = rows[:, :-1].var(0, correction=0).split([self.space.own_dimensions, self.space.inner_dimensions])
        scales = torch.cat([one.sum().clamp_min(SMALLEST_TOTAL_VARIANCE).rsqrt().expand(len(one)) for one in parts])
        held_out = F.pad(self.held_out.float(), (0, 0, 0, len(points)))
        for tag in (marks >= 0).any(0).nonzero()[:, 0]:
            own, truths, folds = (
                one[self.marks[:, tag] >= 0] for one in (rows, self.marks[:, tag].float(), self.folds)
            )
            logits = torch.zeros(len(RIDGES), len(own))
            for at, ridge in enumerate(RIDGES):
                for out in folds == folds.unique()[:, None]:
                    logits[at, out] = own[out] @ _logistic(own[~out], truths[~out], scales, ridge)
            best = int((F.softplus(logits) - truths * logits).sum(1).argmin())
            # On the scale at which the calibration's prior takes them as they are.
            self.weights[:, tag] = _logistic(own, truths, scales, RIDGES[best]) / SLOPE_PRIOR[0]
            held_out[self.marks[:, tag] >= 0, tag] = logits[best] / SLOPE_PRIOR[0]
        self.held_out = held_out[: -len(points)].half()
        return held_out[-len(points) :]


def _logistic(points: Tensor, truths: Tensor, scales: Tensor, ridge: float) -> Tensor:
    from sklearn.linear_model import LogisticRegression

    if len(truths.unique()) < 2:
        return F.pad(0 * scales, (0, 1), value=float(((truths.sum() + 0.5) / (len(truths) + 1)).logit()))
    middle = points[:, :-1].mean(0)
    fitted = LogisticRegression(C=10 / ridge**2, max_iter=1000).fit((points[:, :-1] - middle) * scales, truths)
    slopes = torch.tensor(fitted.coef_[0]).float() * scales
    return F.pad(slopes, (0, 1), value=float(fitted.intercept_[0] - middle @ slopes))


TAG_METHODS: dict[str, type[TagLearner]] = {"icon": TagRidge, "zero-shot": TagsByText, "logistic": TagLogistic}


def tag_method_named(name: str) -> type[Learner]:
    if name not in TAG_METHODS:
        raise IconError(f"{name} is not for tags. These methods are: {some(TAG_METHODS)}.")
    return TAG_METHODS[name]
