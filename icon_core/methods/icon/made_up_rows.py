"""Rows that stand in for the held-out ones, which are not kept, when the scale of novelty must be measured again.

Familiarity depends on which classes there are, so joining, dropping or merging them outdates the scale. Plain samples
of the classes will not do for a new one: they are more alike, and more familiar, than real images.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from icon_core.methods.icon.novelty import MOST_ROWS, Head, familiarities_of
from icon_core.statistics.input_map import InputMap, JoinedMap
from icon_core.statistics.mixtures import ClassMixtures

VIVIDNESS_STD, SPREAD_STD = 0.15, 0.2  # how images differ in their share of the class's mean, and in all the rest
MOST_NOISE, BISECTIONS, ROWS_BISECTED = 3.0, 7, 512
NEIGHBOURS = 5  # on either side, among the samples that are as familiar as a held-out row

Sampler = Callable[[float], Tensor]
"""From an amount of noise to features."""


def sampler(mixtures: ClassMixtures, input_map: InputMap | JoinedMap, classes: Tensor) -> Sampler:
    """The noise is the same in all directions, since real images also lie where no training row has."""
    rows, labels = next(mixtures.batches(classes, MOST_ROWS))
    middle, means = mixtures.moments.means.mean(0), mixtures.moments.means[labels]
    vividness = 1 + VIVIDNESS_STD * torch.randn_like(rows[:, :1])
    spread = (SPREAD_STD * torch.randn_like(vividness)).exp()
    varied = middle + vividness * (means - middle) + spread * (rows - means)
    noise = spread * mixtures.moments.variance**0.5 * torch.randn_like(rows)
    features, noise = input_map.inverse(varied), input_map.inverse(noise) - input_map.centre
    return lambda amount: features + amount * noise


def made_up_rows(known: Sampler, wanted: Sampler, head: Head, held_out: Tensor) -> Tensor:
    """Features of the `wanted` classes that `head` finds as familiar as it would find their held-out rows.

    `held_out` has the familiarities that it gave to held-out rows of the `known` classes, and the result as many.
    """
    if not len(held_out):
        return wanted(0)[:0]
    held_out, low, high = held_out.sort().values, 0.0, MOST_NOISE
    for _ in range(BISECTIONS):
        amount = (low + high) / 2
        is_too_familiar = familiarities_of(known(amount)[:ROWS_BISECTED], head).median() > held_out.median()
        low, high = (amount, high) if is_too_familiar else (low, amount)
    of_known, samples = familiarities_of(known(amount), head).sort().values, wanted(amount)
    found, order = familiarities_of(samples, head).sort()

    # A sample's rank among the known classes' samples says which held-out row it is to be like.
    evenly = found[torch.linspace(0, len(found) - 1, len(held_out), device=found.device).long()]
    ranks = torch.searchsorted(of_known, evenly).clamp_max(len(of_known) - 1)
    nearest = torch.searchsorted(found, held_out[ranks * len(held_out) // len(of_known)])
    nearest += torch.randint_like(nearest, -NEIGHBOURS, NEIGHBOURS + 1)
    return samples[order[nearest.clamp(0, len(found) - 1)]]
