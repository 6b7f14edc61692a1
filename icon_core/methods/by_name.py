"""Classes that are known only by their texts, beside those that a learner has seen."""

import torch
from torch import Tensor

from icon_core.methods.baselines.closed_form import CLIP_TEMPERATURE
from icon_core.objectives import nce_logits

# The learned classes add up their texts' votes, which would cost the named ones about six points.
LEAD_OF_THE_NAMED = 0.6


def with_named_classes(learned: Tensor, features: Tensor, texts: Tensor) -> Tensor:
    """Scores for the `learned` classes and then the named ones, from `texts` of both in that order.

    The texts choose between the two groups, and the learner among its own.
    """
    by_text = nce_logits(features[:, : texts.shape[1]], texts, CLIP_TEMPERATURE)
    of_learned, of_named = by_text[:, : learned.shape[1]], by_text[:, learned.shape[1] :]
    return torch.cat([learned.log_softmax(1) + of_learned.logsumexp(1, keepdim=True), of_named + LEAD_OF_THE_NAMED], 1)
