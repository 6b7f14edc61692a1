"""The weights with which several heads' scores add up to calibrated logits."""

import torch
from torch import Tensor, nn

from icon_core.moments import with_ridge

BANK_ROWS = 4000
RIVALS = 32  # the classes kept for each row: the true one and its strongest rivals
NEWTON_STEPS = 30


class HeadWeights(nn.Module):
    """A conditional logit model, fitted on a bank of the scores that held-out rows got."""

    start: Tensor
    scale: Tensor
    weights: Tensor
    bank: Tensor  # (rows, rivals, heads): each rival's score less the true class's
    filled: Tensor  # (rows,): how many of a row's places hold a class

    def __init__(self, priors: list[tuple[float, float]]) -> None:
        """Each score's weight has a normal prior, given as its mean and its deviation."""
        super().__init__()
        start, scale = zip(*priors, strict=True)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.register_buffer("start", torch.tensor(start), persistent=False)
        self.register_buffer("weights", torch.tensor(start))
        self.register_buffer("bank", torch.zeros(0, RIVALS, len(start), dtype=torch.float16))
        self.register_buffer("filled", torch.zeros(0, dtype=torch.long))

    def forward(self, scores: Tensor) -> Tensor:
        """(rows, classes, heads) to (rows, classes)."""
        return (scores * self.weights).sum(2)

    def deposit(self, scores: Tensor, labels: Tensor) -> None:
        rows = torch.arange(len(labels), device=labels.device)
        margins = scores - scores[rows, labels][:, None]
        ranking = self(margins).scatter(1, labels[:, None], torch.inf).topk(min(RIVALS, scores.shape[1])).indices
        entries = margins.new_zeros(len(rows), RIVALS, scores.shape[2])
        entries[:, : ranking.shape[1]] = margins[rows[:, None], ranking].clamp(-60_000, 60_000)
        # The newest rows stay, since they were scored against the most classes.
        self.bank = torch.cat([self.bank, entries.half()])[-BANK_ROWS:].clone()
        self.filled = torch.cat([self.filled, torch.full_like(labels, ranking.shape[1])])[-BANK_ROWS:].clone()

    def refit(self, reliance: Tensor | float = 1.0) -> None:
        """Damped Newton steps on the log-loss. A prior holds the weights near their start while rows are few.

        `reliance` shrinks each weight's prior toward zero.
        """
        absent = torch.arange(RIVALS, device=self.bank.device) >= self.filled[:, None]
        scale = self.scale * reliance
        margins, mean = self.bank.double() * scale, (self.start / self.scale).double()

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
        self.weights = gains.float() * scale
