"""What a model's mistakes cost, by its classes' names, and which label is then the cheapest."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from icon_pipeline.model.records import ANY_OTHER, Costs


def cost_of(costs: Costs, label: str, given: str) -> float:
    row = costs.get(label, {})
    return row.get(given, 0 if given == label else row.get(ANY_OTHER, 1))


def joined(*several: Costs, changes: Mapping[str, str | None] = {}) -> Costs:
    """Under their new names, where None forgets a class. Of two costs for one mistake, the higher stays."""
    found: Costs = {}
    for costs in several:
        for label, given, cost in ((label, *cell) for label, row in costs.items() for cell in row.items()):
            new_label, new_given = (changes.get(name, name) for name in (label, given))
            if new_label and new_given is not None and (new_label != new_given or label == given):
                row = found.setdefault(new_label, {})
                row[new_given] = max(cost, row.get(new_given, cost))
    return found


def savings(costs: Costs, names: Sequence[str], probabilities: Tensor) -> Tensor:
    """Each label's expected cost, negated, up to a constant for the row. It needs no matrix of all classes."""
    misses = [costs.get(name, {}).get(ANY_OTHER, 1) for name in names]
    found = probabilities * probabilities.new_tensor(misses)
    if rows := [at for at, name in enumerate(names) if costs.get(name, {}).keys() - {ANY_OTHER}]:
        beyond = [[cost_of(costs, names[at], one) - misses[at] * (one != names[at]) for one in names] for at in rows]
        found = found - probabilities[:, torch.tensor(rows)] @ probabilities.new_tensor(beyond)
    return found
