"""The default method's settings, what it remembers, and how it scores."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from icon_core.learner import ROWS_SCORED_AT_ONCE, State, first_members, grown
from icon_core.methods.icon.head_weights import COARSE_PRIORS, FINE_PRIORS, INNER, HeadWeights, Scores, with_inner
from icon_core.methods.icon.heads import ByPart, MixtureHeads, TwoCovariances
from icon_core.methods.icon.novelty import Novelty, StandIns
from icon_core.methods.icon.paper import FlowLearner, IconNetwork, LatentDim, NetworkSettings
from icon_core.methods.memory import Memory
from icon_core.objectives import CLIP_TEMPERATURE, group_sums, nce_logits
from icon_core.space import FeatureSpace
from icon_core.statistics.mixtures import ClassMixtures
from icon_core.statistics.moments import JoinedMap, ShrunkMoments, from_triangle, triangle_of
from icon_core.statistics.shares import Additive

SHARE_THAT_MAY_WAIT = 1 / 12  # of the rows, for the network's next training
SYMMETRIC = ("mixtures.moments.scatter", "mixtures.remainder")
ROWS_FOR_HALF_TRUST = 8
ROWS_FOR_HALF_NCE = 100
SOFT_MAXIMUM_TEMPERATURE = 0.3
STAND_IN_WEIGHT = 0.15
FEW_ROWS_SHARPNESS = 4.0
TEXT_BIAS_REMOVED = 0.8
LEAD_OF_ONE_ROW = 0.6
ROWS_FOR_HALF_A_DISTANCE = 8
FAR = 3.0  # as a ratio of squared distances
REVISION_1_SCORES = ("nce", "class_likelihood", "pooled_likelihood", "nearest_centres", "class_mean", "zero_shot")


class IconSettings(NetworkSettings):
    epochs: float = Field(default=1.75, gt=0)
    min_steps: int = Field(default=10, ge=1)
    latent_dim: LatentDim = "all"
    flow_blocks: int = Field(default=1, ge=0, le=64)
    flow_width: int = Field(default=64, ge=1, le=16_384)
    posterior_std: float = Field(default=0.05, gt=0)
    head_width: int = Field(default=768, ge=1, le=65_536)
    similarity: Literal["cosine", "dot"] = "dot"
    likelihood_epochs: float = Field(default=0.1, ge=0)
    kl_epochs: float = Field(default=0.1, ge=0)
    memory: int = Field(default=0, ge=0)
    new_share: float = Field(default=0.25, gt=0, lt=1)
    clusters: int = Field(default=32, ge=1, le=1024)
    rank: int = Field(default=32, ge=0, le=8192)
    ridge: float = Field(default=0.3, gt=0)
    own_covariance: float = Field(default=0.4, ge=0)
    inner_width: LatentDim = "all"
    input_map: bool = True
    statistical_replay: bool = True
    adjust_logits: bool = True
    nce_head: bool = True
    likelihood_head: bool = True
    centre_head: bool = True
    zero_shot_head: bool = True
    fit_head_weights: bool = True

    @model_validator(mode="after")
    def _has_a_head(self) -> "IconSettings":
        if not (self.nce_head or self.likelihood_head or self.centre_head):
            raise ValueError("nce_head, likelihood_head and centre_head cannot all be off")
        return self


class IconState(FlowLearner, Additive):
    """An input map, each class's statistics and text, ICON's network, and the weights of the heads' scores."""

    settings: IconSettings

    def __init__(self, settings: IconSettings, space: FeatureSpace) -> None:
        inner = space.inner_dimensions
        folded = inner if settings.inner_width == "all" else min(inner, settings.inner_width)
        mapped = replace(space, dimensions=space.own_dimensions + folded, inner_dimensions=folded)
        super().__init__(settings, space, IconNetwork(settings, mapped, fixed_texts=False))
        self.mapped_space = mapped  # of what the input map gives
        if not settings.nce_head:
            del self.network
        if space.inner_dimensions:
            self.input_map = JoinedMap(space.own_dimensions, inner, folded)
        self.mixtures = self.no_statistics()
        self.memory = Memory(settings.memory, mapped.dimensions)
        self.uses_texts = settings.zero_shot_head and space.text_aligned
        self.texts: Tensor = nn.Buffer(torch.zeros(0, space.text_dimensions))
        # each class's rows when the network was last trained
        self.rehearsed: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        # empty, unless the model was stored by revision 1 and has learned nothing since
        self.revision_1_weights: Tensor = nn.Buffer(torch.zeros(0))
        # likewise, of format 3. A length, since a graph cannot branch on a value
        self.trusts_waiting_rows: Tensor = nn.Buffer(torch.zeros(0))
        in_use = {"nce": settings.nce_head, "class_likelihood": settings.likelihood_head}
        in_use |= dict.fromkeys(("two_covariances", "few_rows"), True)
        in_use |= dict.fromkeys(("nearest_centres", "class_mean"), settings.centre_head)
        in_use["zero_shot"] = self.uses_texts
        in_use |= {INNER + name: used and space.inner_dimensions > 0 for name, used in in_use.items()}
        self.coarse_weights = HeadWeights({name: prior for name, prior in COARSE_PRIORS.items() if in_use[name]})
        fine_priors = with_inner(FINE_PRIORS, share=0)
        self.fine_weights = HeadWeights({name: prior for name, prior in fine_priors.items() if in_use[name]})
        self.novelty_scale = Novelty()
        self._stand_ins: list[StandIns] = []  # between a change of its classes and `catch_up`

    @property
    def rows_learned(self) -> int:
        return int(self.mixtures.moments.counts.sum())

    @property
    def trained_rows(self) -> Tensor:
        """(classes,): the rows that the network has been trained on."""
        return grown(self.rehearsed, len(self.mixtures.sizes))

    @property
    def waiting_rows(self) -> Tensor:
        """(classes,): the rows that only the statistics have seen."""
        return self.mixtures.moments.counts - self.trained_rows

    # Heads are built when they are first asked for, so a small update pays only for the coarse one.
    @cached_property
    def coarse_head(self) -> ByPart:
        return self.coarse_head_of(self.mixtures.moments)

    def coarse_head_of(self, moments: ShrunkMoments) -> ByPart:
        return ByPart(self.mapped_space, lambda width: TwoCovariances(moments.leading(width)))

    @cached_property
    def fine_heads(self) -> ByPart:
        weight = self.settings.own_covariance
        return ByPart(self.mapped_space, lambda width: MixtureHeads(self.mixtures.leading(width), weight))

    def drop_heads(self) -> None:
        vars(self).pop("coarse_head", None)
        vars(self).pop("fine_heads", None)

    def state(self) -> State:
        """Of joined rows, the two covariances would be the largest part, so half of each is stored."""
        state = super().state()
        return state | {name: triangle_of(state[name]) for name in SYMMETRIC if self.space.inner_dimensions}

    def load_state(self, state: State) -> None:
        whole = {name: from_triangle(state[name]) for name in SYMMETRIC if self.space.inner_dimensions}
        super().load_state(state | whole)
        self.drop_heads()

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        return super().latents(features, partial) if self.settings.nce_head else None

    def likelihoods(self, features: Tensor) -> Tensor:
        return self.coarse_head.of_own_part(self.input_map(features))["two_covariances"]

    def are_far(self, features: Tensor) -> Tensor:
        """From every class's mean, by many times what its own rows are."""
        moments = self.mixtures.moments.leading(self.space.own_dimensions)
        points = self.input_map(features)[:, : self.space.own_dimensions]
        squares: Tensor = (
            points.square().sum(1, keepdim=True) - 2 * points @ moments.means.T + moments.means.square().sum(1)
        )
        return squares.amin(1).gt(FAR * moments.scatter.diagonal().sum() / (moments.counts - 1).clamp_min(0).sum())

    def regroup(self, places: Tensor) -> None:
        """The network knows a joined class by its first member, and is trusted only for that one's rows."""
        first = first_members(places)
        if len(first) < len(places):  # a new order alone leaves every familiarity as it is
            self._lift_novelty()
        with self._rescoring_joined(places):
            if self.settings.nce_head and len(self.rehearsed):
                vectors = grown(self.network.head.class_vectors.detach(), len(places))
                self.network.head.class_vectors = nn.Parameter(vectors[first])
            self.rehearsed = self.trained_rows[first]
            self.mixtures.regroup(places)
            if self.uses_texts:
                self.texts = self.texts[first]
            self.drop_heads()
        for part in (self.memory, self.coarse_weights, self.fine_weights):
            part.regroup(places)
        self._stand_ins = [one.regrouped(places) for one in self._stand_ins]

    @contextmanager
    def _rescoring_joined(self, places: Tensor) -> Iterator[None]:
        """A joined class fits its members worse by some heads. Their held-out rows lose what samples of them do."""
        is_joined = (places >= 0) & ((places + 1).bincount()[places + 1] > 1)
        if not is_joined.any():
            yield
            return
        points, labels = next(self.mixtures.batches(is_joined.nonzero()[:, 0], ROWS_SCORED_AT_ONCE))
        counts = labels.bincount(minlength=len(places)).clamp_min(1)

        @torch.no_grad()
        def leads(own: Tensor) -> Scores:
            scores = self.head_scores(self.input_map.inverse(points))
            of_rows = {name: one.gather(1, own[:, None]) - one.mean(1, keepdim=True) for name, one in scores.items()}
            return {name: group_sums(one, labels, len(places))[:, 0] / counts for name, one in of_rows.items()}

        before = leads(labels)
        yield
        losses = {name: before[name] - after for name, after in leads(places[labels]).items() if name != "nce"}
        self.coarse_weights.lower(losses)
        self.fine_weights.lower(losses)

    def reword(self, texts: Tensor) -> None:
        """Held-out rows that were scored against their class's old text would keep the texts' weight low."""
        is_reworded = (texts - self.texts).norm(dim=1) > 1e-3
        self.texts = texts
        self._distrust(is_reworded)

    @property
    def statistics(self) -> ClassMixtures:
        return self.mixtures

    def no_statistics(self) -> ClassMixtures:
        settings = self.settings
        return ClassMixtures(self.mapped_space.dimensions, settings.clusters, settings.rank, settings.ridge)

    def means(self, counts: Tensor) -> Tensor:
        return self.mixtures.moments.means

    def adopt(self, statistics: ClassMixtures, other: Self) -> None:
        statistics.move(*other.input_map.to_space_of(self.input_map))

    def restate(self, statistics: ClassMixtures) -> None:
        """The network begins again on a class that has lost many rows, since their labels may have been wrong."""
        everything = torch.arange(len(statistics.sizes))
        self._lift_novelty()
        kept = statistics.moments.counts / self.mixtures.moments.counts
        is_spoilt = kept < 1 - SHARE_THAT_MAY_WAIT
        self.rehearsed = self.trained_rows.minimum(statistics.moments.counts) * ~is_spoilt
        if self.settings.nce_head and self.settings.similarity == "dot":  # a cosine's vector cannot start from zero
            vectors = self.network.head.class_vectors.detach()
            self.network.head.class_vectors = nn.Parameter(vectors * ~is_spoilt[: len(vectors), None])
        self.memory.regroup(torch.where(kept < 1, -1, everything.to(kept.device)))
        self.mixtures = statistics
        self.drop_heads()
        self._distrust(is_spoilt)

    def _distrust(self, is_chosen: Tensor) -> None:
        """Drops the held-out rows of these classes."""
        places = torch.arange(len(is_chosen), device=is_chosen.device).masked_fill(is_chosen, -1)
        self.coarse_weights.regroup(places)
        self.fine_weights.regroup(places)

    def append(self, other: Self) -> None:
        """The other's classes come as rows that wait for the network."""
        known = len(self.mixtures.sizes)
        theirs = copy.deepcopy(other.mixtures)
        self._lift_novelty()
        for one in other._held_out():
            self._stand_ins.append(one._replace(labels=one.labels + known, learned=other.rows_learned))
        matrix, offset = other.input_map.to_space_of(self.input_map)
        theirs.move(matrix, offset)
        self.mixtures.append(theirs)
        self.memory.add(other.memory.rows.float() @ matrix + offset, other.memory.labels + known)
        self.texts = torch.cat([self.texts, other.texts])
        self.coarse_weights.append(other.coarse_weights, known)
        self.fine_weights.append(other.fine_weights, known)
        self.drop_heads()

    def _held_out(self) -> list[StandIns]:
        if self._stand_ins or not len(self.novelty_scale.familiarities):
            return self._stand_ins
        return [self.novelty_scale.stand_ins(self.mixtures, self.input_map, self.likelihoods)]

    def _lift_novelty(self) -> None:
        """Once for all the changes that come before `catch_up`, or their errors would add up."""
        if not self._stand_ins:
            self._stand_ins = self._held_out()
            self.novelty_scale = Novelty().to(self.rehearsed.device)

    def _restore_novelty(self) -> None:
        if self._stand_ins:
            self.novelty_scale.restore(self._stand_ins, self.likelihoods, self.rows_learned)
        self._stand_ins = []

    def logits(self, raw: Tensor, trusted_rows: Tensor) -> Tensor:
        """From features (rows, dimensions) to logits (rows, classes).

        With the heads' scores s, fitted weights a and b, and the class's n `trusted_rows`, which the network has seen:

            coarse = a₁·s_two_covariances + a₂·s_zero_shot + s_few_rows
            fine   = Σ b·s over all heads, where a stand-in takes the place of s_nce as far as n is small
            trust  = (n − 1)³ / ((n − 1)³ + 8³)
            logit  = coarse + trust · ((fine − soft_max(fine)) − (coarse − soft_max(coarse)))

        Rows that wait earn no trust: the fine heads would lose their class to those that the network knows.
        """
        scores = with_stand_in(self.head_scores(raw), self.trained_rows)
        coarse = self.coarse_weights(self.tempered(scores, self.coarse_head))
        fine = self.fine_weights(scores)
        evidence = (trusted_rows - 1).clamp_min(0).float() ** 3
        trust = evidence / (evidence + ROWS_FOR_HALF_TRUST**3)
        return refined(coarse, fine, trust, SOFT_MAXIMUM_TEMPERATURE)

    def coarse_scores(self, raw: Tensor, head: ByPart | None = None) -> Scores:
        """Those that mean the same for a class of any size. `head` takes the place of the state's own."""
        head = head or self.coarse_head
        scores: Scores = head(self.input_map(raw))
        errors = head.own.get_buffer("mean_errors")
        cosines = scores.pop("cosine") + scores.pop(INNER + "cosine", 0)
        nearness = -(1 - cosines).clamp_min(0.01).log()  # so an image that is very like a class outweighs the texts
        gaps = nearness - nearness.amax(1, keepdim=True)  # or a small class would gain on a large one that is nearer
        scores["few_rows"] = errors * (FEW_ROWS_SHARPNESS * gaps + LEAD_OF_ONE_ROW * errors)
        if self.uses_texts:
            own = self.space.own_dimensions
            # Some texts are near all images of a domain, and would win from classes that have little else to show.
            middle = F.pad(head.own.get_buffer("middle"), (0, self.mapped_space.inner_dimensions))
            biases = self.input_map.inverse(middle[None])[:, :own] @ self.texts.T / CLIP_TEMPERATURE
            removed = TEXT_BIAS_REMOVED * self._scarcities(head)
            by_text = nce_logits(raw[:, :own], self.texts, CLIP_TEMPERATURE)
            scores["zero_shot"] = by_text - removed * (biases - biases.mean())
        return scores

    def tempered(self, scores: Scores, head: ByPart) -> Scores:
        """Weights that suit large classes would let a small one lose too surely, so its gap to the best shrinks."""
        shares = 1 / (1 + ROWS_FOR_HALF_A_DISTANCE * self._scarcities(head).square())

        def shrunk(likelihoods: Tensor) -> Tensor:
            return likelihoods + (shares / shares.max() - 1) * (likelihoods - likelihoods.amax(1, keepdim=True))

        own = scores["two_covariances"]
        found = {"two_covariances": shrunk(own)}
        if (inner := scores.get(INNER + "two_covariances")) is not None:
            found[INNER + "two_covariances"] = shrunk(own + inner) - shrunk(own)
        return scores | found

    def _scarcities(self, head: ByPart) -> Tensor:
        """For each class 1 / √rows, as far as small classes need help. A model of format 6 gives none."""
        return head.own.get_buffer("mean_errors") * self.coarse_weights.scores["few_rows"].weight

    def head_scores(self, raw: Tensor) -> Scores:
        settings = self.settings
        features = self.input_map(raw)
        scores = self.coarse_scores(raw)
        if settings.centre_head or settings.likelihood_head:
            scores |= self.fine_heads(features)
        if settings.nce_head:
            known = self.network(features)
            scores["nce"] = F.pad(known, (0, len(self.mixtures.sizes) - known.shape[1]))
        return scores

    def score(self, features: Tensor) -> Tensor:
        """A model of an earlier revision keeps its own way until it learns again."""
        if len(self.revision_1_weights):  # one weighted sum for all classes. A head that is off has the weight 0
            scores = self.head_scores(features)
            weights = zip(REVISION_1_SCORES, self.revision_1_weights, strict=True)
            return torch.stack([weight * scores[name] for name, weight in weights if name in scores]).sum(0)
        trusted_rows = self.mixtures.moments.counts if len(self.trusts_waiting_rows) else self.trained_rows
        return self.logits(features, trusted_rows)

    def score_as_today(self) -> None:
        self.revision_1_weights = self.revision_1_weights[:0]
        self.trusts_waiting_rows = self.trusts_waiting_rows[:0]

    def text_scale(self) -> tuple[float, float]:
        """The mean and the deviation of the cosine between an image and its class's text, for a class yet unseen."""
        moments = self.mixtures.moments
        own = self.space.own_dimensions
        axes = self.input_map.inverse(torch.eye(len(moments.scatter), device=self.texts.device)) - self.input_map.centre
        directions = self.texts @ axes[:, :own].T
        within = (directions @ moments.covariance * directions).sum(1).mean()
        means = (self.input_map.inverse(moments.means)[:, :own] * self.texts).sum(1)
        between = means.var(correction=0).maximum(within / 2)  # of which a few classes show little
        return float(means.mean()), float((within + between).sqrt().clamp_min(1e-3))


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
