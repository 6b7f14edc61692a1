"""How unlike the known classes a row is, as a rank among held-out rows of those classes."""

import torch
from torch import Tensor, nn

MOST_ROWS, FEWEST_ROWS = 4000, 200
NEARNESS = 0.1


def familiarity(likelihoods: Tensor) -> Tensor:
    """How far the best class stands out from the others, and a little of how likely it is by itself."""
    return (1 + NEARNESS) * likelihoods.amax(1) - likelihoods.mean(1)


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

    def append(self, other: "Novelty") -> None:
        self.learned, order = torch.cat([self.learned, other.learned]).sort(stable=True)
        self.familiarities = torch.cat([self.familiarities, other.familiarities])[order]

    def forward(self, likelihoods: Tensor) -> Tensor:
        return (self.familiarities > familiarity(likelihoods)[:, None]).float().mean(1)
