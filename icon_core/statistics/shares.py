"""Statistics of some of a learner's rows, kept apart so that those rows can be taken out again without being kept."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.learner import Learner, State, assign_state
from icon_core.statistics.moments import from_triangle, triangle_of

SYMMETRIC = ("scatter", "remainder")
NEGLIGIBLE = 1e-6  # of the largest eigenvalue


class Additive(Learner):
    """A learner whose statistics add and subtract. They have `add`, `remove`, `append` and `regroup`."""

    @property
    def statistics(self) -> Any:
        raise NotImplementedError

    def no_statistics(self) -> Any:
        raise NotImplementedError

    def restate(self, statistics: Any) -> None:
        """They take the place of its own. They are of the same classes, and of fewer rows."""
        raise NotImplementedError

    def summed(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The rows as its statistics take them."""
        return features, labels

    def means(self, counts: Tensor) -> Tensor:
        """Each class's, of rows as `summed` gives them. `counts` are those rows."""
        raise NotImplementedError

    def adopt(self, statistics: Any, other: Self) -> None:
        """Makes some statistics of `other` fit its own."""

    def catch_up(self) -> None:
        """Brings the rest of it in line with statistics that have changed without a task."""


class Summary(NamedTuple):
    """Of some rows. It is never larger than those rows were."""

    classes: Tensor  # of its entries. Several may be of one class
    state: State

    @classmethod
    def of(cls, classes: Tensor, statistics: Any) -> Self:
        return cls(classes.cpu(), {name: _packed(name, one.cpu()) for name, one in statistics.state_dict().items()})

    @classmethod
    def of_rows(cls, learner: Additive, features: Tensor, labels: Tensor) -> Self:
        classes, places = labels.unique(return_inverse=True)
        statistics = learner.no_statistics().to(features.device)
        statistics.add(*learner.summed(features, places), len(classes))
        return cls.of(classes, statistics)

    def without(self, learner: Additive, kept: Tensor, device: torch.device, *gone: Tensor) -> Self:
        """Less the classes that are not among the `kept`, and less any features and labels that are `gone`."""
        classes, statistics = total(learner, [self], device)
        is_kept = torch.isin(classes, kept.to(classes))
        if gone and len(gone[0]):
            statistics.remove(*learner.summed(gone[0], torch.searchsorted(classes, gone[1])))
        statistics.regroup(torch.where(is_kept, is_kept.cumsum(0) - 1, -1))
        return self.of(classes[is_kept], statistics)


def total(learner: Additive, summaries: Sequence[Summary], device: torch.device) -> tuple[Tensor, Any]:
    """The classes that they have, in order, and statistics with one entry for each."""
    whole = learner.no_statistics().to(device)
    empty = copy.deepcopy(whole)
    for summary in summaries:
        part = copy.deepcopy(empty)
        assign_state(
            part, {name: _unpacked(name, summary.state[name], one) for name, one in empty.state_dict().items()}
        )
        whole.append(part)
    classes, places = torch.cat([summary.classes for summary in summaries]).to(device).unique(return_inverse=True)
    whole.regroup(places)
    return classes, whole


def _packed(name: str, tensor: Tensor) -> Tensor:
    """A covariance becomes its factor or its triangle, whichever is smaller. Unused slots go."""
    if name.endswith(SYMMETRIC):
        variances, axes = torch.linalg.eigh(tensor.double())
        used = variances > NEGLIGIBLE * variances.abs().max()
        factor: Tensor = (axes[:, used] * variances[used].sqrt()).T.float().contiguous()
        return factor if 2 * len(factor) < len(tensor) else triangle_of(tensor)
    if tensor.ndim == 3:
        used = F.pad(tensor.any(2).any(0), (1, 0), value=True)
        return tensor[:, : int(used.nonzero().max())].clone()
    return tensor.clone()


def _unpacked(name: str, tensor: Tensor, empty: Tensor) -> Tensor:
    if name.endswith(SYMMETRIC):
        return tensor.T @ tensor if tensor.ndim == 2 else from_triangle(tensor)
    return F.pad(tensor, (0, 0, 0, empty.shape[1] - tensor.shape[1])) if tensor.ndim == 3 else tensor
