"""How earlier revisions of the default method score. A model keeps its own way until it learns again."""

import torch
from torch import Tensor

from icon_core.methods.icon.scoring import head_scores, logits
from icon_core.methods.icon.state import IconState

REVISION_1_SCORES = ("nce", "class_likelihood", "pooled_likelihood", "nearest_centres", "class_mean", "zero_shot")


def earlier_logits(state: IconState, raw: Tensor) -> Tensor | None:
    """None for a model that scores in today's way."""
    if len(state.revision_1_weights):  # one weighted sum for all classes. A head that was switched off has the weight 0
        scores, weights = head_scores(state, raw), zip(REVISION_1_SCORES, state.revision_1_weights, strict=True)
        return torch.stack([weight * scores[name] for name, weight in weights if name in scores]).sum(0)
    if len(state.trusts_waiting_rows):
        return logits(state, raw, state.mixtures.moments.counts)
    return None


def score_as_today(state: IconState) -> None:
    state.revision_1_weights, state.trusts_waiting_rows = state.revision_1_weights[:0], state.trusts_waiting_rows[:0]
