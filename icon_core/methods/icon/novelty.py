"""How unlike the known classes a row is, as a rank among held-out rows of those classes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.learner import ROWS_SCORED_AT_ONCE
from icon_core.statistics.mixtures import ClassMixtures
from icon_core.statistics.moments import InputMap, JoinedMap

MOST_ROWS = 4000
FEWEST_ROWS = 200
NEARNESS = 0.1
Head = Callable[[Tensor], Tensor]
"""From features to each class's log-likelihood."""

VIVIDNESS_STD = 0.15  # how images differ in their share of the class's mean
SPREAD_STD = 0.2  # and in all the rest
MOST_NOISE = 3.0
BISECTIONS = 7
ROWS_BISECTED = 512
NEIGHBOURS = 5  # on either side, among the samples that are as familiar as a held-out row


def familiarity(likelihoods: Tensor) -> Tensor:
    """How far the best class stands out from the others, and a little of how likely it is by itself."""
    return (1 + NEARNESS) * likelihoods.amax(1) - likelihoods.mean(1)


def familiarities_of(rows: Tensor, head: Head) -> Tensor:
    return torch.cat([familiarity(head(batch)) for batch in rows.split(ROWS_SCORED_AT_ONCE)])


class StandIns(NamedTuple):
    """Made-up features that are as familiar as a learner's held-out rows were, which are not kept."""

    features: Tensor
    labels: Tensor
    held_out: int  # how many those were
    learned: int

    def regrouped(self, places: Tensor) -> "StandIns":
        labels = places[self.labels]
        return self._replace(features=self.features[labels >= 0], labels=labels[labels >= 0])


class Novelty(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.familiarities: Tensor = nn.Buffer(torch.zeros(0))
        # how many rows the learner knew when each was scored
        self.learned: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))

    def deposit(self, likelihoods: Tensor, learned: int) -> None:
        self._keep(torch.cat([self.familiarities, familiarity(likelihoods)]), self.learned, learned)

    def _keep(self, familiarities: Tensor, ages: Tensor, learned: int) -> None:
        """Familiarity shifts as the learner grows, so what it said at well under its size is dropped."""
        ages = F.pad(ages, (0, len(familiarities) - len(ages)), value=learned)
        count = min(max(FEWEST_ROWS, int((ages > 0.7 * learned).sum())), MOST_ROWS)
        self.familiarities = familiarities[-count:].clone()
        self.learned = ages[-count:].clone()

    def stand_ins(self, mixtures: ClassMixtures, input_map: InputMap | JoinedMap, head: Head) -> StandIns:
        """Plain samples will not do: they are more alike, and more familiar, than real images.

        The added noise is the same in all directions, since real images also lie where no training row has.
        """
        moments = mixtures.moments
        rows, labels = next(mixtures.batches(moments.counts.nonzero()[:, 0], MOST_ROWS))
        middle = moments.means.mean(0)
        means = moments.means[labels]
        vividness = 1 + VIVIDNESS_STD * torch.randn_like(rows[:, :1])
        spread = (SPREAD_STD * torch.randn_like(vividness)).exp()
        plain = input_map.inverse(middle + vividness * (means - middle) + spread * (rows - means))
        noise = input_map.inverse(spread * moments.variance**0.5 * torch.randn_like(rows)) - input_map.centre
        low = 0.0
        high = MOST_NOISE
        for _ in range(BISECTIONS):
            samples = plain + (amount := (low + high) / 2) * noise
            is_too_familiar = familiarities_of(samples[:ROWS_BISECTED], head).median() > self.familiarities.median()
            low, high = (amount, high) if is_too_familiar else (low, amount)
        found, order = familiarities_of(samples, head).sort()
        turns = torch.randperm(MOST_ROWS, device=found.device) % len(self.familiarities)
        nearest = torch.searchsorted(found, self.familiarities[turns])
        nearest += torch.randint_like(nearest, -NEIGHBOURS, NEIGHBOURS + 1)
        chosen = order[nearest.clamp(0, len(found) - 1)]
        return StandIns(samples[chosen], labels[chosen], len(self.familiarities), int(moments.counts.sum()))

    def restore(self, stand_ins: Sequence[StandIns], head: Head, learned: int) -> None:
        """They go before any rows that have been held out since. Merged learners' count by the rows of each."""
        before = sum(one.learned for one in stand_ins)
        count = min(sum(one.held_out for one in stand_ins), MOST_ROWS)
        rows = torch.cat([one.features[: math.ceil(count * one.learned / before)] for one in stand_ins])
        found = familiarities_of(rows[torch.randperm(len(rows), device=rows.device)], head)
        ages = F.pad(self.learned, (len(found), 0), value=before if len(self.learned) else learned)
        self._keep(torch.cat([found, self.familiarities]), ages, learned)

    def forward(self, likelihoods: Tensor) -> Tensor:
        return (self.familiarities > familiarity(likelihoods)[:, None]).float().mean(1)
