"""The weights with which several heads' scores add up to calibrated logits."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.statistics.moments import with_ridge

BANK_ROWS = 4000
RIVALS = 32  # the classes kept for each row: the true one and its strongest rivals
MANY_CLASSES = 10 * RIVALS
NEWTON_STEPS = 30

Scores = dict[str, Tensor]
"""By name, each (rows, classes)."""


class Prior(NamedTuple):
    """The normal prior of one score's weight. A deviation of zero fixes it."""

    mean: float
    deviation: float
    least: float = -math.inf  # or a first few unlucky rows could turn a score upside down


INNER = "inner_"  # before a score's name: what inner blocks add to it
COARSE_PRIORS = {
    "two_covariances": Prior(0.12, 0.3, least=0.01),
    "zero_shot": Prior(0.5, 0.35, least=0),
    "inner_two_covariances": Prior(0, 0.1, least=0),
    "few_rows": Prior(1, 0),
}
FINE_PRIORS = {
    "two_covariances": Prior(0, 0.01),
    # Fixed, since held-out rows are of classes that the network has just been trained on, and would flatter it.
    "nce": Prior(0.45, 0),
    "class_likelihood": Prior(0.04, 0.01),
    "nearest_centres": Prior(0.25, 0.05),
    "class_mean": Prior(-1.5, 1),
    "zero_shot": Prior(0.5, 0.35),
}


def coarse_priors(freedom: int, dimensions: int) -> dict[str, Prior]:
    """A likelihood counts every dimension as evidence of its own, which only a covariance of many rows makes it."""
    share = min(1, (12 + 6 * freedom) / dimensions)
    own = Prior(*(share * value for value in COARSE_PRIORS["two_covariances"]))
    inner = COARSE_PRIORS[INNER + "two_covariances"]
    inner = inner._replace(mean=(1 - share) * own.mean, deviation=min(inner.deviation, own.deviation))
    return {"two_covariances": own, INNER + "two_covariances": inner}


def with_inner(priors: Mapping[str, Prior], share: float) -> dict[str, Prior]:
    """Each score of the statistics expects that share of its own weight for what inner blocks add to it."""
    of_statistics = {name: prior for name, prior in priors.items() if name not in ("nce", "zero_shot")}
    return {**priors, **{INNER + name: Prior(share * one.mean, one.deviation) for name, one in of_statistics.items()}}


class WeighedScore(nn.Module):
    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.prior = prior
        self.weight: Tensor = nn.Buffer(torch.tensor(prior.mean))
        # (rows, rivals): each rival's score less the true class's
        self.bank: Tensor = nn.Buffer(torch.zeros(0, RIVALS, dtype=torch.float16))


class HeadWeights(nn.Module):
    """A conditional logit model, fitted on a bank of the scores that held-out rows got."""

    def __init__(self, priors: Mapping[str, Prior]) -> None:
        super().__init__()
        self.scores = {name: WeighedScore(prior) for name, prior in priors.items()}
        for name, score in self.scores.items():
            self.add_module(name, score)
        # (rows,): how many of a row's places in the bank hold a class
        self.filled: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        # (rows,): each row's class, or -1 where an older file has no record
        self.labels: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))

    @property
    def weights(self) -> dict[str, float]:
        return {name: float(score.weight) for name, score in self.scores.items()}

    def forward(self, scores: Scores) -> Tensor:
        """The logits, (rows, classes)."""
        return torch.stack([score.weight * scores[name] for name, score in self.scores.items()]).sum(0)

    def deposit(self, scores: Scores, labels: Tensor) -> None:
        margins = {name: scores[name] - scores[name].gather(1, labels[:, None]) for name in self.scores}
        logits = self(margins)
        if logits.shape[1] > MANY_CLASSES:
            # A true class that was let in below all its rivals would suggest that low scores win.
            ranks_high = (logits > 0).sum(1) < RIVALS
            margins = {name: margin[ranks_high] for name, margin in margins.items()}
            logits = logits[ranks_high]
            labels = labels[ranks_high]
        logits = logits.scatter(1, labels[:, None], torch.inf)
        rivals = logits.topk(min(RIVALS, logits.shape[1])).indices
        # The newest rows stay, since they were scored against the most classes.
        for name, score in self.scores.items():
            entries = margins[name].gather(1, rivals).clamp(-60_000, 60_000).half()
            score.bank = torch.cat([score.bank, F.pad(entries, (0, RIVALS - rivals.shape[1]))])[-BANK_ROWS:].clone()
        self.filled = torch.cat([self.filled, torch.full_like(labels, rivals.shape[1])])[-BANK_ROWS:].clone()
        self.labels = torch.cat([self.labels, labels])[-BANK_ROWS:].clone()

    def regroup(self, places: Tensor) -> None:
        """A dropped class's rows go with it, since wrong labels among them would keep the weights low."""
        labels = torch.where(self.labels >= 0, places[self.labels], -1)
        kept = (labels >= 0) | (self.labels < 0)
        for score in self.scores.values():
            score.bank = score.bank[kept]
        self.filled = self.filled[kept]
        self.labels = labels[kept]

    def lower(self, losses: Scores) -> None:
        """The rows of each class now score this much lower for it. The bank has the true class first."""
        for name in self.scores.keys() & losses.keys():
            bank = self.scores[name].bank
            of_rows = F.pad(losses[name], (0, 1))[self.labels, None].expand(-1, RIVALS - 1)
            self.scores[name].bank = (bank + F.pad(of_rows, (1, 0))).half()

    def append(self, other: "HeadWeights", known: int) -> None:
        """Half of the bank for each, where both could fill it. The other's classes follow the `known` ones."""
        own = max(BANK_ROWS // 2, BANK_ROWS - len(other.filled))
        theirs = BANK_ROWS - min(own, len(self.filled))
        for name, score in self.scores.items():
            score.bank = torch.cat([score.bank[-own:], other.scores[name].bank[-theirs:]])
        self.filled = torch.cat([self.filled[-own:], other.filled[-theirs:]])
        self.labels = torch.cat([self.labels[-own:], (other.labels + known * (other.labels >= 0))[-theirs:]])

    def refit(self, **priors: Prior) -> None:
        """`priors` take the place of those scores' own."""
        scores = list(self.scores.values())
        bank = torch.stack([score.bank for score in scores], 2).double()
        means, deviations, least = bank.new_tensor([priors.get(name, s.prior) for name, s in self.scores.items()]).T
        gains = self._most_likely_gains(bank * deviations, bank @ means)
        for score, weight in zip(scores, (means + deviations * gains).maximum(least), strict=True):
            score.weight = weight.float()

    def _most_likely_gains(self, margins: Tensor, offsets: Tensor) -> Tensor:
        """Damped Newton steps on the log-loss of `offsets + margins @ gains`, under a unit normal prior."""
        offsets = offsets.masked_fill(torch.arange(RIVALS, device=margins.device) >= self.filled[:, None], -torch.inf)

        votes = (self.labels + 1).bincount()[self.labels + 1].double().rsqrt()  # or large classes would decide alone
        votes = (votes / votes.mean())[:, None]

        def logits(gains: Tensor) -> Tensor:
            return offsets + margins @ gains

        def loss(gains: Tensor) -> Tensor:
            return (votes * logits(gains).logsumexp(1, keepdim=True)).sum() + gains.square().sum() / 2

        gains = margins.new_zeros(margins.shape[2])
        for _ in range(NEWTON_STEPS):
            weighted = logits(gains).softmax(1)[..., None] * margins
            expected = weighted.sum(1)
            hessian = (votes[..., None] * weighted).flatten(0, 1).T @ margins.flatten(0, 1)
            hessian -= (votes * expected).T @ expected
            step = torch.linalg.solve(with_ridge(hessian, 1.0), (votes * expected).sum(0) + gains)
            before = loss(gains)
            while loss(gains - step) > before and step.norm() > 1e-9:
                step = step / 2
            gains = gains - step
            if step.norm() < 1e-4:
                break
        return gains
