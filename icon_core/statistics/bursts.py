"""Near-duplicate rows, such as a camera's burst gives. They are one observation, not many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.objectives import group_sums

NEAR = 0.2  # of the usual squared distance between two rows of the class
GAP = 3.0  # in squared distance, from a burst to the next row. Features of few dimensions are near without one
ROWS_COMPARED_AT_ONCE = 2048  # a burst's rows lie together


def find_bursts(features: Tensor, labels: Tensor, pooled_variance: float) -> Tensor:
    """For each row, the first row of its class that it nearly duplicates, or else itself.

    `pooled_variance` is the total variance within earlier classes, by which a class that is one burst is known.
    """
    leaders, sizes = torch.arange(len(labels), device=labels.device), labels.bincount()
    deviations = features - (group_sums(features, labels, len(sizes)) / sizes.clamp_min(1)[:, None])[labels]
    squares = deviations.square().sum(1)
    least = max(pooled_variance, float(squares.mean())) / 2
    for rows_of_class in labels.argsort(stable=True).split(sizes.tolist()):
        for rows in rows_of_class.split(ROWS_COMPARED_AT_ONCE) if len(rows_of_class) > 1 else ():
            usual = 2 * max(least, float(squares[rows].mean()))
            distances = torch.cdist(deviations[rows], deviations[rows]).square().fill_diagonal_(0)
            crowded = (distances <= NEAR * usual).sum(1) > 1
            ordered = F.pad(distances[crowded].sort().values, (0, 1), value=torch.inf)
            ends_a_burst = (ordered[:, :-1] <= NEAR * usual) & (ordered[:, 1:] > GAP * ordered[:, :-1])
            radii = (ordered[:, :-1] * ends_a_burst).amax(1, keepdim=True)
            leaders[rows[crowded]] = rows[(distances[crowded] <= radii).byte().argmax(1)]
    return leaders
