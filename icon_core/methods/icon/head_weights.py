"""The weights with which several heads' scores add up to calibrated logits."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.statistics.moments import with_ridge

BANK_ROWS = 4000
RIVALS = 32  # the classes kept for each row: the true one and its strongest rivals
NEWTON_STEPS = 30

Scores = dict[str, Tensor]
"""By name, each (rows, classes)."""


class Prior(NamedTuple):
    """The normal prior of one score's weight."""

    mean: float
    deviation: float
    needs_many_rows: bool = False  # if so, the weight is held near zero while classes have few
    kept_when_mostly_old: float = 1.0  # the share of the fitted weight that is used once most classes are old


class WeighedScore(nn.Module):
    weight: Tensor
    bank: Tensor  # (rows, rivals): each rival's score less the true class's

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.prior = prior
        self.register_buffer("weight", torch.tensor(prior.mean))
        self.register_buffer("bank", torch.zeros(0, RIVALS, dtype=torch.float16))


class HeadWeights(nn.Module):
    """A conditional logit model, fitted on a bank of the scores that held-out rows got."""

    filled: Tensor  # (rows,): how many of a row's places in the bank hold a class

    def __init__(self, priors: Mapping[str, Prior]) -> None:
        super().__init__()
        self.scores = {name: WeighedScore(prior) for name, prior in priors.items()}
        for name, score in self.scores.items():
            self.add_module(name, score)
        self.register_buffer("filled", torch.zeros(0, dtype=torch.long))

    @property
    def weights(self) -> dict[str, float]:
        return {name: float(score.weight) for name, score in self.scores.items()}

    def forward(self, scores: Scores) -> Tensor:
        """The logits, (rows, classes)."""
        return torch.stack([score.weight * scores[name] for name, score in self.scores.items()]).sum(0)

    def deposit(self, scores: Scores, labels: Tensor) -> None:
        margins = {name: values - values.gather(1, labels[:, None]) for name, values in scores.items()}
        logits = self(margins).scatter(1, labels[:, None], torch.inf)
        rivals = logits.topk(min(RIVALS, logits.shape[1])).indices
        # The newest rows stay, since they were scored against the most classes.
        for name, score in self.scores.items():
            entries = margins[name].gather(1, rivals).clamp(-60_000, 60_000).half()
            score.bank = torch.cat([score.bank, F.pad(entries, (0, RIVALS - rivals.shape[1]))])[-BANK_ROWS:].clone()
        self.filled = torch.cat([self.filled, torch.full_like(labels, rivals.shape[1])])[-BANK_ROWS:].clone()

    def refit(self, trust: float = 1.0, mostly_old: bool = False) -> None:
        """`trust` runs from 0 for classes of few rows to 1, and shrinks the weights that need many."""
        scores = list(self.scores.values())
        bank = torch.stack([score.bank for score in scores], 2).double()
        scale = bank.new_tensor([s.prior.deviation * (trust if s.prior.needs_many_rows else 1) for s in scores])
        mean = bank.new_tensor([score.prior.mean / score.prior.deviation for score in scores])
        for score, weight in zip(scores, scale * self._most_likely_gains(bank * scale, mean), strict=True):
            score.weight = weight.float() * (score.prior.kept_when_mostly_old if mostly_old else 1)

    def _most_likely_gains(self, margins: Tensor, mean: Tensor) -> Tensor:
        """Damped Newton steps on the log-loss of `margins` (rows, rivals, scores), under a unit normal prior."""
        absent = torch.arange(RIVALS, device=margins.device) >= self.filled[:, None]

        def logits(gains: Tensor) -> Tensor:
            return (margins @ gains).masked_fill(absent, -torch.inf)

        def loss(gains: Tensor) -> Tensor:
            return logits(gains).logsumexp(1).sum() + (gains - mean).square().sum() / 2

        gains = mean
        for _ in range(NEWTON_STEPS):
            weighted = logits(gains).softmax(1)[..., None] * margins
            expected = weighted.sum(1)
            hessian = weighted.flatten(0, 1).T @ margins.flatten(0, 1) - expected.T @ expected
            step = torch.linalg.solve(with_ridge(hessian, 1.0), expected.sum(0) + gains - mean)
            before = loss(gains)
            while loss(gains - step) > before and step.norm() > 1e-9:
                step = step / 2
            gains = gains - step
            if step.norm() < 1e-4:
                break
        return gains
