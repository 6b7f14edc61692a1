"""Near-duplicate rows, such as a camera's burst gives. They are one observation, not many."""

import torch
import torch.nn.functional as F
from torch import Tensor

USUAL = 0.4  # this quantile of the squared distances in a class lies between its bursts, once it has three
NEAR = 0.2  # of that distance
SAME = 1e-6  # the squared distance between two unit rows that only rounding parts
GAP = 3.0  # in squared distance, from a burst to the next row. Features of few dimensions are near without one
ROWS_COMPARED_AT_ONCE = 2048  # a burst's rows lie together
ROWS_FOR_THE_QUANTILE = 128


def find_bursts(features: Tensor, labels: Tensor) -> Tensor:
    """For each unit row, the first row of its class that it nearly duplicates, or else itself.

    Near is measured against the class's own spread, since all images of a fixed camera are near by any other measure.
    """
    leaders = torch.arange(len(labels), device=labels.device)
    for rows_of_class in labels.argsort(stable=True).split(labels.bincount().tolist()):
        for rows in rows_of_class.split(ROWS_COMPARED_AT_ONCE) if len(rows_of_class) > 1 else ():
            deviations = features[rows] - features[rows].mean(0)
            distances = torch.cdist(deviations, deviations).square().fill_diagonal_(0)
            usual = distances[:: -(-len(rows) // ROWS_FOR_THE_QUANTILE)].sort().values[:, 1:].quantile(USUAL)
            near = max(NEAR * float(usual), SAME)
            if (distances <= near).sum() == len(rows):  # each row is near itself alone
                continue
            firsts = _first_of_each_burst(distances, near)
            # Where another class is as near, the small differences are what tells the two apart.
            heads = (firsts.bincount() > 1).nonzero()[:, 0]
            if not len(heads):
                continue
            is_near = features[rows[heads]] @ features.T >= 1 - near / 2
            contested = torch.isin(firsts, heads[(is_near & (labels != labels[rows[0]])).any(1)])
            leaders[rows] = torch.where(contested, rows, rows[firsts])
    return leaders


def _first_of_each_burst(distances: Tensor, near: float) -> Tensor:
    firsts, crowded = torch.arange(len(distances), device=distances.device), (distances <= near).sum(1) > 1
    ordered = F.pad(distances[crowded].sort().values, (0, 1), value=torch.inf)
    ends_a_burst = (ordered[:, :-1] <= near) & (ordered[:, 1:] > GAP * ordered[:, :-1])
    radii = (ordered[:, :-1] * ends_a_burst).amax(1, keepdim=True)
    firsts[crowded] = (distances[crowded] <= radii).byte().argmax(1)
    return firsts
