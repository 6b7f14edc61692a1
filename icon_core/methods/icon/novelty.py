"""How unlike the known classes a row is, as a rank among held-out rows of those classes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from icon_core.learner import ROWS_SCORED_AT_ONCE

MOST_ROWS, FEWEST_ROWS = 4000, 200
NEARNESS = 0.1

Head = Callable[[Tensor], Tensor]
"""From features to each class's log-likelihood."""


def familiarity(likelihoods: Tensor) -> Tensor:
    """How far the best class stands out from the others, and a little of how likely it is by itself."""
    return (1 + NEARNESS) * likelihoods.amax(1) - likelihoods.mean(1)


def familiarities_of(rows: Tensor, head: Head) -> Tensor:
    return torch.cat([familiarity(head(batch)) for batch in rows.split(ROWS_SCORED_AT_ONCE)])


class Novelty(nn.Module):
    familiarities: Tensor
    learned: Tensor  # how many rows the learner knew when each was scored

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("familiarities", torch.zeros(0))
        self.register_buffer("learned", torch.zeros(0, dtype=torch.long))

    def deposit(self, likelihoods: Tensor, learned: int) -> None:
        """Familiarity shifts as the learner grows, so what it said at well under its size is dropped."""
        ages = torch.cat([self.learned, self.learned.new_full((len(likelihoods),), learned)])
        count = min(max(FEWEST_ROWS, int((ages > 0.7 * learned).sum())), MOST_ROWS)
        self.familiarities = torch.cat([self.familiarities, familiarity(likelihoods)])[-count:].clone()
        self.learned = ages[-count:].clone()

    def replace(self, rows: Tensor, head: Head, learned: int) -> None:
        """The scale becomes that of these features."""
        self.familiarities = familiarities_of(rows[torch.randperm(len(rows), device=rows.device)[:MOST_ROWS]], head)
        self.learned = self.learned.new_full(self.familiarities.shape, learned)

    def forward(self, likelihoods: Tensor) -> Tensor:
        return (self.familiarities > familiarity(likelihoods)[:, None]).float().mean(1)
