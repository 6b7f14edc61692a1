"""How likely each label is to be wrong.

A row's true class follows a softmax of its weighted scores. Its label then follows a noise matrix, whose entry
(c, l) is the chance that a row of class c is labelled l. The weights and the matrix are fitted together, by EM. On
clean labels the noise comes out small, and few rows are flagged.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.methods.icon.head_weights import Prior, Scores

RIVALS = 48  # the classes kept for each row: its label, and the strongest others
ROUNDS = 40
ROUNDS_OF_NOISE_ALONE = 5
MOST_ROWS_FOR_WEIGHTS = 8192
FIRST_RATE = 0.05
PSEUDO_COUNT = 0.3
LISTED_FOR_EACH_EXPECTED = 1.2
LEAST_CHANCE = 0.03
SOFTENING = 0.7  # for the ranking, since hard images are more common than a softmax has them


class LabelIssues(NamedTuple):
    log_odds: Tensor  # (rows,): that the label is wrong. Unlike a chance, it still ranks the surest rows
    suggested: Tensor  # (rows,): the likeliest other class
    expected: float  # how many labels are wrong

    def worth_a_look(self) -> Tensor:
        """The most suspect rows: a few more than are expected to be wrong, and all that probably are."""
        possible, likely = (int((self.log_odds.sigmoid() >= chance).sum()) for chance in (LEAST_CHANCE, 0.5))
        count = max(likely, min(possible, round(LISTED_FOR_EACH_EXPECTED * self.expected)))
        return self.log_odds.argsort(descending=True, stable=True)[:count]

    def or_else(self, other: "LabelIssues") -> "LabelIssues":
        suggested = torch.where(other.log_odds > self.log_odds, other.suggested, self.suggested)
        return LabelIssues(self.log_odds.maximum(other.log_odds), suggested, max(self.expected, other.expected))


class Rivalries:
    """Each row's scores for its label, first, and for its rivals. The other classes are too unlikely to count."""

    def __init__(self, labels: Tensor, classes: int, priors: Mapping[str, Prior]) -> None:
        self.labels = labels
        self.class_count = classes
        self.priors = priors
        self.classes = labels[:, None].repeat(1, min(RIVALS, classes))
        self.margins = torch.zeros(*self.classes.shape, len(priors))
        self.is_open = torch.zeros_like(self.classes, dtype=torch.bool)

    def enter(self, rows: Tensor, scores: Scores, is_known: Tensor) -> None:
        """`is_known` marks the classes that these scores can speak of."""
        own = self.labels[rows, None]
        stacked = torch.stack([scores[name] for name in self.priors], 2)
        logits = (stacked @ torch.tensor([prior.mean for prior in self.priors.values()])).masked_fill(~is_known, -1e30)
        rivals = logits.scatter(1, own, torch.inf).topk(self.classes.shape[1]).indices
        margins = stacked.gather(1, rivals[..., None].expand(-1, -1, stacked.shape[2]))
        self.classes[rows] = rivals
        self.margins[rows] = margins - margins[:, :1]
        self.is_open[rows] = is_known[rivals] & is_known[own]

    def label_issues(self) -> LabelIssues:
        log_odds = torch.full(self.labels.shape, -torch.inf)
        suggested = self.labels.clone()
        expected = 0.0
        if len(rows := self.is_open[:, 1:].any(1).nonzero()[:, 0]):
            classes = self.classes[rows]
            priors = self.priors.values()
            truths, expected = _fitted(self.margins[rows], classes, self.is_open[rows], priors, self.class_count)
            log_odds[rows] = truths[:, 1:].logsumexp(1) - truths[:, 0]
            suggested[rows] = classes.gather(1, 1 + truths[:, 1:].argmax(1, keepdim=True))[:, 0]
        return LabelIssues(log_odds, suggested, expected)


def _fitted(
    margins: Tensor, classes: Tensor, is_open: Tensor, priors: Iterable[Prior], count: int
) -> tuple[Tensor, float]:
    """For each row, the logits of its label and its rivals being true. And how many labels are expected to be wrong."""
    means, deviations, least = torch.tensor(list(priors)).T
    noise = _NoiseMatrix(classes, count)
    closed = torch.where(is_open, 0, -1e30)
    gains = torch.zeros_like(means)
    some = slice(None, None, -(-len(margins) // MOST_ROWS_FOR_WEIGHTS))
    for round_ in range(ROUNDS):
        logits = margins @ (means + deviations * gains).maximum(least) + closed
        truths = (logits + noise.chances.log()).softmax(1)
        noise.refit(truths)
        if round_ >= ROUNDS_OF_NOISE_ALONE:
            gains = _newton_step(gains, margins[some] * deviations, logits[some], truths[some])
    # In a small set no mix-up can recur often, so the verdict takes each as if it had been seen a little more.
    noise.refit(truths, PSEUDO_COUNT)
    return SOFTENING * logits + noise.chances.log(), float(truths[:, 1:].sum())


class _NoiseMatrix:
    """For each row and each class that it may be of, the chance that such a row gets this row's label.

    A wrong label goes to any class alike, or it is a mix-up that recurs. Only other rows can show that it does.
    """

    def __init__(self, classes: Tensor, count: int) -> None:
        self.classes = classes
        self.count = count
        self.pairs = (classes[:, 1:] * count + classes[:, :1]).unique(return_inverse=True)[1]
        self.recurring_shares = torch.full(self.pairs.shape, 0.5)  # of each chance
        self.chances = F.pad(torch.full(self.pairs.shape, FIRST_RATE / (count - 1)), (1, 0), value=1 - FIRST_RATE)

    def refit(self, truths: Tensor, imagined: float = 0) -> None:
        mislabelled = truths[:, 1:]
        total = truths[:, 1:].sum() + 1
        recurring_share = ((mislabelled * self.recurring_shares).sum() + 0.5) / total
        even = (1 - recurring_share) * total / (len(truths) + 1 / FIRST_RATE)
        sizes = _sums(truths, self.classes, self.count) + 1
        of_others = (_sums(mislabelled, self.pairs, self.pairs.numel())[self.pairs] - mislabelled).clamp_min(0)
        recurring = recurring_share * (of_others + imagined) / sizes[self.classes[:, 1:]]
        lost = recurring_share * _sums(mislabelled, self.classes[:, 1:], self.count) / sizes
        chances = even / (self.count - 1) + recurring
        self.chances = torch.cat([(1 - even - lost).clamp_min(FIRST_RATE)[self.classes[:, :1]], chances], 1)
        self.recurring_shares = recurring / chances


def _sums(values: Tensor, places: Tensor, count: int) -> Tensor:
    return places.flatten().bincount(values.flatten(), minlength=count).float()


def _newton_step(gains: Tensor, margins: Tensor, logits: Tensor, truths: Tensor) -> Tensor:
    """On the expected log-loss, under a unit normal prior."""
    shares = logits.softmax(1)[..., None]
    expected = (shares * margins).sum(1)
    gradient = expected.sum(0) - (truths[..., None] * margins).sum((0, 1)) + gains
    hessian = (shares * margins).flatten(0, 1).T @ margins.flatten(0, 1) - expected.T @ expected + torch.eye(len(gains))
    step: Tensor = torch.linalg.solve(hessian, gradient)
    return gains - step / (step.abs().max() / 0.1).clamp_min(1)
