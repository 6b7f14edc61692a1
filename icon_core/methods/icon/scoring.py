"""How the default method scores. A model of an earlier revision keeps its own way until it learns again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.methods.icon.head_weights import Scores
from icon_core.methods.icon.heads import ByPart
from icon_core.methods.icon.state import IconState
from icon_core.objectives import nce_logits

ROWS_FOR_HALF_TRUST = 8
ROWS_FOR_HALF_NCE = 100
SOFT_MAXIMUM_TEMPERATURE = 0.3
ZERO_SHOT_TEMPERATURE = 0.01
STAND_IN_WEIGHT = 0.15
REVISION_1_SCORES = ("nce", "class_likelihood", "pooled_likelihood", "nearest_centres", "class_mean", "zero_shot")


def logits(state: IconState, raw: Tensor, trusted_rows: Tensor) -> Tensor:
    """From features (rows, dimensions) to logits (rows, classes).

    With the heads' scores s, fitted weights a and b, and the class's n `trusted_rows`, which the network has seen:

        coarse = a₁·s_two_covariances + a₂·s_zero_shot
        fine   = Σ b·s over all heads, where a stand-in takes the place of s_nce as far as n is small
        trust  = (n − 1)³ / ((n − 1)³ + 8³)
        logit  = coarse + trust · ((fine − soft_max(fine)) − (coarse − soft_max(coarse)))

    Rows that wait earn no trust: the fine heads would lose their class to those that the network knows.
    """
    scores = with_stand_in(head_scores(state, raw), state.trained_rows)
    coarse = state.coarse_weights(scores)
    fine = state.fine_weights(scores)
    evidence = (trusted_rows - 1).clamp_min(0).float() ** 3
    trust = evidence / (evidence + ROWS_FOR_HALF_TRUST**3)
    return refined(coarse, fine, trust, SOFT_MAXIMUM_TEMPERATURE)


def coarse_scores(state: IconState, raw: Tensor, head: ByPart | None = None) -> Scores:
    """Those that mean the same for a class of any size. `head` takes the place of the state's own."""
    scores: Scores = (head or state.coarse_head)(state.input_map(raw))
    if state.uses_texts:
        scores["zero_shot"] = nce_logits(raw[:, : state.space.own_dimensions], state.texts, ZERO_SHOT_TEMPERATURE)
    return scores


def head_scores(state: IconState, raw: Tensor) -> Scores:
    settings = state.settings
    features = state.input_map(raw)
    scores = coarse_scores(state, raw)
    if settings.centre_head or settings.likelihood_head:
        scores |= state.fine_heads(features)
    if settings.nce_head:
        known = state.network(features)
        scores["nce"] = F.pad(known, (0, len(state.mixtures.sizes) - known.shape[1]))
    return scores


def with_stand_in(scores: Scores, trained_rows: Tensor) -> Scores:
    """The network's logit is trusted by n / (n + 100). For the rest, 0.15 of the two-covariance score stands in."""
    if "nce" not in scores:
        return scores
    trust = trained_rows / (trained_rows + ROWS_FOR_HALF_NCE)
    stand_in = STAND_IN_WEIGHT * scores["two_covariances"]
    # Where all classes are trusted alike, this is the logits times that trust.
    return scores | {"nce": refined(stand_in, scores["nce"], trust, temperature=1) - (1 - trust.mean()) * stand_in}


def refined(coarse: Tensor, fine: Tensor, trust: Tensor, temperature: float) -> Tensor:
    """Each class's logit, moved from `coarse` toward `fine` by its `trust`, from 0 to 1.

    `fine` is first shifted, so that the trusted classes stand as high in it as in `coarse`. It thus chooses among
    them, and never between them and a class that it knows nothing of.
    """

    def soft_max(values: Tensor) -> Tensor:
        return temperature * (values / temperature + trust.clamp_min(1e-30).log()).logsumexp(1, keepdim=True)

    return coarse + trust * (fine - soft_max(fine) - coarse + soft_max(coarse))


def earlier_logits(state: IconState, raw: Tensor) -> Tensor | None:
    """None for a model that scores in today's way."""
    if len(state.revision_1_weights):  # one weighted sum for all classes. A head that was switched off has the weight 0
        scores = head_scores(state, raw)
        weights = zip(REVISION_1_SCORES, state.revision_1_weights, strict=True)
        return torch.stack([weight * scores[name] for name, weight in weights if name in scores]).sum(0)
    if len(state.trusts_waiting_rows):
        return logits(state, raw, state.mixtures.moments.counts)
    return None


def score_as_today(state: IconState) -> None:
    state.revision_1_weights = state.revision_1_weights[:0]
    state.trusts_waiting_rows = state.trusts_waiting_rows[:0]
