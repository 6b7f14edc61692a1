"""Heads for rows that have inner blocks joined to the backbone's own feature."""

from collections.abc import Callable

from torch import Tensor, nn

from icon_core.learner import FeatureSpace
from icon_core.methods.icon.head_weights import INNER, Scores


class ByPart(nn.Module):
    """A head's scores of the own feature, and what the inner blocks add to each.

    With no weight on the latter, a learner scores as if there were no inner blocks.
    """

    def __init__(self, space: FeatureSpace, head_of_width: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.own_dimensions, self.own = space.own_dimensions, head_of_width(space.own_dimensions)
        self.joined = head_of_width(space.dimensions) if space.inner_dimensions else None

    def of_own_part(self, features: Tensor) -> Scores:
        scores: Scores = self.own(features[:, : self.own_dimensions])
        return scores

    def forward(self, features: Tensor) -> Scores:
        own = self.of_own_part(features)
        if self.joined is None:
            return own
        return own | {INNER + name: scores - own[name] for name, scores in self.joined(features).items()}
