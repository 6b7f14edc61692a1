"""The default method: a score that any class can have, refined by heads that a class earns with its rows."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import Diverged
from icon_core.learner import ROWS_SCORED_AT_ONCE, FeatureSpace, State, Task, assign_state, first_members, grown, seeded
from icon_core.methods.icon.head_weights import HeadWeights, Prior, Scores, refined
from icon_core.methods.icon.heads import CENTRE_SCORES, LIKELIHOOD_SCORES, MixtureHeads
from icon_core.methods.icon.network import IconNetwork
from icon_core.methods.icon.novelty import Novelty
from icon_core.methods.icon.paper import FlowLearner
from icon_core.methods.icon.rehearsal import Rehearsal
from icon_core.methods.icon.rows import ROWS_CROSS_SCORED, folds, held_out, one_row_a_burst, some_rows
from icon_core.methods.icon.settings import IconSettings
from icon_core.methods.icon.two_covariances import TwoCovariances
from icon_core.methods.memory import Memory
from icon_core.objectives import nce_logits
from icon_core.statistics.bursts import find_bursts
from icon_core.statistics.mixtures import ClassMixtures

ROWS_THAT_MAY_WAIT, SHARE_THAT_MAY_WAIT = 32, 1 / 12  # for the network's next training
ROWS_FOR_ONE_FOLD = 300
ROWS_SAMPLED_A_CLASS = 500  # of an appended learner
ROWS_FOR_HALF_TRUST, ROWS_FOR_HALF_NCE = 8, 100
LEVELLING_TEMPERATURE, ZERO_SHOT_TEMPERATURE = 0.3, 0.01
RECENCY = 1.2  # rows of the classes that the network has just learned are easier than later ones, by about this
STAND_IN_WEIGHT = 0.15  # of the two-covariance score, where it stands in for the NCE head's logits

COARSE_PRIORS = {"two_covariances": Prior(0.12, 0.3, least=0.01), "zero_shot": Prior(0.5, 0.35, least=0)}
FINE_PRIORS = {
    "two_covariances": Prior(0, 0.01),
    # Fixed, since held-out rows are of classes that the network has just been trained on, and would flatter it.
    "nce": Prior(0.45, 0),
    "class_likelihood": Prior(0.04, 0.01),
    "nearest_centres": Prior(0.25, 0.05),
    "class_mean": Prior(-1.5, 1),
    "zero_shot": Prior(0.5, 0.35),
}
REVISION_1_SCORES = ("nce", "class_likelihood", "pooled_likelihood", "nearest_centres", "class_mean", "zero_shot")


class Icon(FlowLearner):
    defaults = IconSettings()
    revision = 2
    checks_itself = calibrated = True
    settings: IconSettings
    texts: Tensor
    rehearsed: Tensor  # each class's rows when the network was last trained
    revision_1_weights: Tensor  # of a model that was stored by revision 1. It scores as it did until it learns again

    def __init__(self, settings: IconSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space, IconNetwork(settings, space, fixed_texts=False))
        if not settings.nce_head:
            del self.network
        self.mixtures = ClassMixtures(space.dimensions, settings.clusters, settings.rank, settings.ridge)
        self.memory = Memory(settings.memory, space.dimensions)
        self.uses_texts = settings.zero_shot_head and space.text_aligned
        self.register_buffer("texts", torch.zeros(0, space.text_dimensions))
        self.register_buffer("rehearsed", torch.zeros(0, dtype=torch.long))
        self.register_buffer("revision_1_weights", torch.zeros(0))
        in_use = {
            "two_covariances": True,
            "nce": settings.nce_head,
            "class_likelihood": settings.likelihood_head,
            "nearest_centres": settings.centre_head,
            "class_mean": settings.centre_head,
            "zero_shot": self.uses_texts,
        }
        self.coarse_weights = HeadWeights({name: prior for name, prior in COARSE_PRIORS.items() if in_use[name]})
        self.fine_weights = HeadWeights({name: prior for name, prior in FINE_PRIORS.items() if in_use[name]})
        self.novelty_scale = Novelty()

    def learn(self, task: Task) -> None:
        settings, counts = self.settings, self.mixtures.moments.counts
        if task.index == 0 and settings.input_map:
            has_axes = len(task.labels) >= self.space.dimensions
            # A row of zeros keeps a first task of one or two images from setting a wild scale.
            self.input_map.fit(F.pad(task.features, (0, 0, 0, 1)), rotate=has_axes or settings.latent_dim != "all")
        if self.uses_texts and task.texts is not None:
            self.texts = task.texts.clone()
        self.revision_1_weights = self.revision_1_weights[:0]
        pooled_variance = self.mixtures.moments.variance * self.space.dimensions / self.input_map.scale**2
        task = one_row_a_burst(task, find_bursts(F.normalize(task.features), task.labels, pooled_variance))
        mapped, seed = replace(task, features=self.input_map(task.features)), int(torch.randint(2**31, ()))
        if settings.fit_head_weights:
            self._weigh_coarse_heads(task.features, mapped)

        rehearsed, waiting = int(self.rehearsed.sum()), counts - grown(self.rehearsed, len(counts))
        may_wait = max(min(ROWS_THAT_MAY_WAIT, rehearsed), SHARE_THAT_MAY_WAIT * rehearsed)
        if int(waiting.sum()) + len(task.labels) < may_wait:
            self._add_statistics(mapped, seed, "all")
        else:
            held = held_out(task) & settings.fit_head_weights
            self._add_statistics(some_rows(mapped, ~held), seed, "kept")
            self._rehearse(some_rows(mapped, ~held), waiting)
            self._weigh_fine_heads(some_rows(task, held))
            self._add_statistics(some_rows(mapped, held), seed, "held")
            self.rehearsed = self.mixtures.moments.counts.clone()
            if not self.score(task.features[:8]).isfinite().all():
                raise Diverged("icon gave scores that are not numbers. Lower lr.")
        self.memory.add(mapped.features, task.labels)
        fine, coarse = self.fine_weights.weights, self.coarse_weights.weights
        task.record({"stage": "heads", "names": list(fine), "weights": list(fine.values()), "coarse": coarse})

    def score(self, features: Tensor) -> Tensor:
        scores = self._coarse_scores(features)
        if len(self.revision_1_weights):
            scores |= self._fine_scores(features)
            pairs = zip(REVISION_1_SCORES, self.revision_1_weights, strict=True)
            return torch.stack([weight * scores[name] for name, weight in pairs if name in scores]).sum(0)
        coarse, fine = self.coarse_weights(scores), self.fine_weights(self._all_scores(features, scores))
        # Rows that wait earn no trust: the fine heads would lose their class to those that the network knows.
        beyond_one = (grown(self.rehearsed, len(self.mixtures.sizes)) - 1).clamp_min(0).float() ** 3
        return refined(coarse, fine, beyond_one / (beyond_one + ROWS_FOR_HALF_TRUST**3), LEVELLING_TEMPERATURE)

    def novelty(self, features: Tensor) -> Tensor | None:
        if not len(self.novelty_scale.familiarities):
            return None
        shares: Tensor = self.novelty_scale(self._coarse_scores(features)["two_covariances"])
        return shares

    def regroup(self, places: Tensor) -> None:
        """The network knows a joined class by its first member, and is trusted only for that one's rows."""
        first, trained = first_members(places), len(self.rehearsed)
        self.mixtures.regroup(places)
        self.memory.regroup(places)
        self.rehearsed = grown(self.rehearsed, len(places))[first]
        if self.uses_texts:
            self.texts = self.texts[first]
        if self.settings.nce_head and trained:
            vectors = grown(self.network.head.class_vectors.detach(), len(places))
            self.network.head.class_vectors = torch.nn.Parameter(vectors[first])
        self._drop_heads()

    def append(self, other: Self) -> None:
        """The statistics add up. The network learns the other's classes as a task, from samples of them."""
        known, theirs = len(self.mixtures.sizes), copy.deepcopy(other.mixtures)
        matrix, offset = other.input_map.to_space_of(self.input_map)
        theirs.move(matrix, offset)
        self.mixtures.append(theirs)
        self.memory.add(other.memory.rows.float() @ matrix + offset, other.memory.labels + known)
        self.texts, self.revision_1_weights = torch.cat([self.texts, other.texts]), self.revision_1_weights[:0]
        self.novelty_scale.append(other.novelty_scale)
        self.coarse_weights.append(other.coarse_weights)
        self.coarse_weights.refit()
        self.fine_weights.append(other.fine_weights)
        self._refit_fine_weights()
        counts = self.mixtures.moments.counts
        waiting = (counts - grown(self.rehearsed, len(counts))).clamp_max(ROWS_SAMPLED_A_CLASS)
        self._rehearse(Task(1, matrix[:0], waiting[:0], len(counts)), waiting)
        self._drop_heads()

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        return super().latents(features, partial) if self.settings.nce_head else None

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._drop_heads()

    # Heads are built when they are first asked for, so a small update pays only for the coarse one.
    @cached_property
    def _coarse_head(self) -> TwoCovariances:
        return TwoCovariances(self.mixtures.moments)

    @cached_property
    def _fine_heads(self) -> MixtureHeads:
        return MixtureHeads(self.mixtures, self.settings.class_weight)

    def _drop_heads(self) -> None:
        for name in ("_coarse_head", "_fine_heads"):
            self.__dict__.pop(name, None)

    def _coarse_scores(self, raw: Tensor, head: TwoCovariances | None = None) -> Scores:
        zero_shot = {"zero_shot": nce_logits(raw, self.texts, ZERO_SHOT_TEMPERATURE)} if self.uses_texts else {}
        return {"two_covariances": (head or self._coarse_head)(self.input_map(raw)), **zero_shot}

    def _fine_scores(self, raw: Tensor) -> Scores:
        features = self.input_map(raw)
        names = CENTRE_SCORES * self.settings.centre_head + LIKELIHOOD_SCORES * self.settings.likelihood_head
        closed_form = self._fine_heads(features) if names else {}
        scores = {name: closed_form[name] for name in names}
        if self.settings.nce_head:
            logits = self.network(features)
            scores["nce"] = F.pad(logits, (0, len(self.mixtures.sizes) - logits.shape[1]))
        return scores

    def _all_scores(self, raw: Tensor, coarse: Scores) -> Scores:
        scores = coarse | self._fine_scores(raw)
        if self.settings.nce_head:
            rows = grown(self.rehearsed, len(self.mixtures.sizes))
            trust, stand_in = rows / (rows + ROWS_FOR_HALF_NCE), STAND_IN_WEIGHT * coarse["two_covariances"]
            # Where all classes are trusted alike, this is the logits times that trust.
            scores["nce"] = refined(stand_in, scores["nce"], trust, temperature=1) - (1 - trust.mean()) * stand_in
        return scores

    def _rehearse(self, task: Task, waiting: Tensor) -> None:
        """`waiting` counts each earlier class's rows that the network has not seen. Samples stand in for them."""
        if self.settings.nce_head:
            if waiting.any():
                features, labels = next(self.mixtures.batches(waiting.nonzero()[:, 0], int(waiting.sum())))
                task = replace(
                    task, features=torch.cat([task.features, features]), labels=torch.cat([task.labels, labels])
                )
            rehearsal = Rehearsal(self.settings, self.network, self.mixtures, self.memory)
            self.latest_pta = [rehearsal.train(task, known=len(self.rehearsed))]
        self.rehearsed = self.mixtures.moments.counts.clone()

    def _weigh_coarse_heads(self, raw: Tensor, task: Task) -> None:
        learned = int(self.mixtures.moments.counts.sum()) + len(task.labels)
        has_rows = len(self.coarse_weights.filled) >= ROWS_CROSS_SCORED and len(task.labels) >= ROWS_FOR_ONE_FOLD
        for rows, moments in folds(task, self.mixtures.moments, one_is_enough=has_rows):
            scores = self._coarse_scores(
                raw[rows], None if moments is self.mixtures.moments else TwoCovariances(moments)
            )
            self.coarse_weights.deposit(scores, task.labels[rows])
            self.novelty_scale.deposit(scores["two_covariances"], learned)
        self.coarse_weights.refit()

    def _weigh_fine_heads(self, held: Task) -> None:
        for start in range(0, len(held.labels), ROWS_SCORED_AT_ONCE):
            raw, labels = (rows[start : start + ROWS_SCORED_AT_ONCE] for rows in (held.features, held.labels))
            scores = self._all_scores(raw, self._coarse_scores(raw))
            if self.settings.nce_head:  # credited to the network, so that the other weights do not grow with it
                scores["nce"] = RECENCY * scores["nce"]
            self.fine_weights.deposit(scores, labels)
        self._refit_fine_weights()

    def _refit_fine_weights(self) -> None:
        """A coarse weight near 1 says that the classes are as that model has them. The fine score then keeps it."""
        belief = min(1, self.coarse_weights.weights["two_covariances"]) ** 3
        self.fine_weights.refit(two_covariances=Prior(belief, FINE_PRIORS["two_covariances"].deviation + belief))

    def _add_statistics(self, task: Task, seed: int, part: str) -> None:
        """The statistics do not depend on the network, so a sweep computes them once for all its trials."""
        if not len(task.labels):
            return
        self._drop_heads()
        names = "input_map", "fit_head_weights", "clusters", "rank", "ridge"
        values = tuple(getattr(self.settings, name) for name in names)
        key = "icon statistics", task.index, part, seed, self.input_map.axes.ndim, values
        if task.shared is not None and key in task.shared:
            assign_state(self.mixtures, task.shared[key])
            return
        with seeded(seed):
            self.mixtures.add(task.features, task.labels, task.classes)
        if task.shared is not None:
            task.shared[key] = self.mixtures.state_dict()
