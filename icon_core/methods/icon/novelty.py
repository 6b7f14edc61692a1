"""How unlike the known classes a row is, as a rank among held-out rows of those classes."""

from collections.abc import Callable

import torch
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
Sampler = Callable[[float], Tensor]
"""From an amount of noise to features."""


def familiarity(likelihoods: Tensor) -> Tensor:
    """How far the best class stands out from the others, and a little of how likely it is by itself."""
    return (1 + NEARNESS) * likelihoods.amax(1) - likelihoods.mean(1)


def familiarities_of(rows: Tensor, head: Head) -> Tensor:
    return torch.cat([familiarity(head(batch)) for batch in rows.split(ROWS_SCORED_AT_ONCE)])


class Novelty(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.familiarities: Tensor = nn.Buffer(torch.zeros(0))
        # how many rows the learner knew when each was scored
        self.learned: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))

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


def sampler(mixtures: ClassMixtures, input_map: InputMap | JoinedMap, classes: Tensor) -> Sampler:
    """The noise is the same in all directions, since real images also lie where no training row has."""
    rows, labels = next(mixtures.batches(classes, MOST_ROWS))
    middle = mixtures.moments.means.mean(0)
    means = mixtures.moments.means[labels]
    vividness = 1 + VIVIDNESS_STD * torch.randn_like(rows[:, :1])
    spread = (SPREAD_STD * torch.randn_like(vividness)).exp()
    varied = middle + vividness * (means - middle) + spread * (rows - means)
    noise = spread * mixtures.moments.variance**0.5 * torch.randn_like(rows)
    features = input_map.inverse(varied)
    noise = input_map.inverse(noise) - input_map.centre
    return lambda amount: features + amount * noise


def made_up_rows(known: Sampler, wanted: Sampler, head: Head, held_out: Tensor) -> Tensor:
    """Features of the `wanted` classes that `head` finds as familiar as it would find their held-out rows.

    They renew the scale once classes are joined, dropped or merged, since the held-out rows are not kept. Plain samples
    will not do: they are more alike, and more familiar, than real images.

    `held_out` has the familiarities that it gave to held-out rows of the `known` classes, and the result as many.
    """
    if not len(held_out):
        return wanted(0)[:0]
    held_out = held_out.sort().values
    low = 0.0
    high = MOST_NOISE
    for _ in range(BISECTIONS):
        amount = (low + high) / 2
        is_too_familiar = familiarities_of(known(amount)[:ROWS_BISECTED], head).median() > held_out.median()
        low, high = (amount, high) if is_too_familiar else (low, amount)
    of_known = familiarities_of(known(amount), head).sort().values
    samples = wanted(amount)
    found, order = familiarities_of(samples, head).sort()

    # A sample's rank among the known classes' samples says which held-out row it is to be like.
    evenly = found[torch.linspace(0, len(found) - 1, len(held_out), device=found.device).long()]
    ranks = torch.searchsorted(of_known, evenly).clamp_max(len(of_known) - 1)
    nearest = torch.searchsorted(found, held_out[ranks * len(held_out) // len(of_known)])
    nearest += torch.randint_like(nearest, -NEIGHBOURS, NEIGHBOURS + 1)
    return samples[order[nearest.clamp(0, len(found) - 1)]]
