"""The default method: ICON's network, replayed from class statistics, beside closed-form heads."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor

from icon_core.learner import ROWS_SCORED_AT_ONCE, FeatureSpace, Task, assign_state, seeded
from icon_core.methods.icon.head_weights import BANK_ROWS, HeadWeights, Scores
from icon_core.methods.icon.heads import CentreHead, Head, LikelihoodHead, NceHead, ZeroShotHead
from icon_core.methods.icon.network import Batch, LatentDim, NetworkSettings
from icon_core.methods.icon.paper import FlowLearner
from icon_core.methods.memory import Memory, ranks_within_class
from icon_core.statistics.mixtures import ClassMixtures

HELD_OUT_SHARE = 0.25
HELD_OUT_A_CLASS = 30
EXEMPLAR_SHARE = 0.1  # of the replayed rows
ANCHORED_SHARE = 0.25  # of the replayed rows, those that the KL is estimated on


class IconSettings(NetworkSettings):
    epochs: float = Field(default=2, gt=0)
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
    class_weight: float = Field(default=0.4, ge=0)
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


class Icon(FlowLearner):
    defaults = IconSettings()
    calibrated = True
    settings: IconSettings
    network: NceHead
    texts: Tensor

    def __init__(self, settings: IconSettings, space: FeatureSpace) -> None:
        super().__init__(settings, space, NceHead(settings, space, fixed_texts=False))
        if not settings.nce_head:
            del self.network
        self.mixtures = ClassMixtures(space.dimensions, settings.clusters, settings.rank, settings.ridge)
        self.memory = Memory(settings.memory, space.dimensions)
        self.uses_texts = settings.zero_shot_head and space.text_aligned
        self.register_buffer("texts", torch.zeros(0, space.text_dimensions))
        switches: dict[type[Head], bool] = {
            NceHead: settings.nce_head,
            LikelihoodHead: settings.likelihood_head,
            CentreHead: settings.centre_head,
            ZeroShotHead: self.uses_texts,
        }
        self.head_kinds = [kind for kind, on in switches.items() if on]
        self.head_weights = HeadWeights({name: p for kind in self.head_kinds for name, p in kind.priors.items()})
        self.heads: list[Head] = []

    def learn(self, task: Task) -> None:
        """Learns from most of the task, weighs the heads on the rest, and then adds the rest to the statistics."""
        settings, raw = self.settings, task.features
        if task.index == 0 and settings.input_map:
            self.input_map.fit(raw)
        if self.uses_texts and task.texts is not None:
            self.texts = task.texts.clone()
        features, labels = self.input_map(raw), task.labels
        seed = int(torch.randint(2**31, ()))
        held = self._held_out(task)
        known = len(self.mixtures.sizes)
        kept = replace(task, features=features[~held], labels=labels[~held])

        self._add_statistics(kept, seed, "kept")
        if settings.nce_head:
            self._train_network(kept, known)
        if held.any():
            self.prepare()
            parts = [self._head_scores(rows) for rows in raw[held].split(ROWS_SCORED_AT_ONCE)]
            scores = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            self.head_weights.deposit(scores, labels[held])
            self._add_statistics(replace(task, features=features[held], labels=labels[held]), seed, "held")
        if settings.fit_head_weights:
            self.head_weights.refit(float(self.mixtures.trust().mean()), mostly_old=2 * known > task.classes)
        self.memory.add(features, labels)
        weights = self.head_weights.weights
        task.record({"stage": "heads", "names": list(weights), "weights": list(weights.values())})

    def prepare(self) -> None:
        builders: dict[type[Head], Callable[[], Head]] = {
            NceHead: lambda: self.network,
            LikelihoodHead: lambda: LikelihoodHead(self.mixtures, self.settings.class_weight),
            CentreHead: lambda: CentreHead(self.mixtures),
            ZeroShotHead: lambda: ZeroShotHead(self.texts),
        }
        self.heads = [builders[kind]() for kind in self.head_kinds]

    def score(self, features: Tensor) -> Tensor:
        scores: Tensor = self.head_weights(self._head_scores(features))
        return scores

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        return super().latents(features, partial) if self.settings.nce_head else None

    def _head_scores(self, raw: Tensor) -> Scores:
        features = self.input_map(raw)
        return {name: values for head in self.heads for name, values in head.scores(features, raw).items()}

    def _held_out(self, task: Task) -> Tensor:
        """An equal few rows of each class, where it can spare them."""
        labels = task.labels
        most = min(HELD_OUT_A_CLASS, max(1, BANK_ROWS // len(labels.unique())))
        quota = (labels.bincount() * HELD_OUT_SHARE + 0.3).long().clamp_max(most)
        barred = torch.zeros_like(labels, dtype=torch.bool) if task.tuned_on is None else task.tuned_on
        ranks = ranks_within_class(labels, torch.rand(len(labels), device=labels.device) + barred)
        return (ranks < quota[labels]) & ~barred & (self.settings.fit_head_weights and task.classes > 1)

    def _add_statistics(self, task: Task, seed: int, part: str) -> None:
        """The statistics do not depend on the network, so a sweep computes them once for all its trials."""
        names = ("input_map", "fit_head_weights", "clusters", "rank", "ridge")
        key = ("icon statistics", task.index, part, seed, *(getattr(self.settings, name) for name in names))
        if task.shared is not None and key in task.shared:
            assign_state(self.mixtures, task.shared[key])
            return
        with seeded(seed):
            self.mixtures.add(task.features, task.labels, task.classes)
        if task.shared is not None:
            task.shared[key] = self.mixtures.state_dict()

    def _train_network(self, task: Task, known: int) -> None:
        settings, device = self.settings, task.labels.device
        counts = task.labels.bincount(minlength=task.classes)
        earlier = torch.arange(known, device=device) if settings.statistical_replay else self.memory.labels.unique()
        present = int(counts.count_nonzero())
        # The new task gets its fair share of a batch, or `new_share` if that is more.
        share = max(settings.new_share, present / (present + len(earlier)))
        new = max(1, min(round(share * settings.batch_size), settings.batch_size - bool(len(earlier))))

        priors = (counts > 0) * (new / present)
        priors[earlier] += (settings.batch_size - new) / max(1, len(earlier))
        log_priors = priors.clamp_min(1e-3).log() if settings.adjust_logits else None
        batches = self._batches(task, earlier, new)
        rows = round(len(task.labels) / settings.new_share)
        self.latest_pta = [self.network.learn(task, batches, rows, log_priors)]

    def _batches(self, task: Task, earlier: Tensor, new: int) -> Iterator[Batch]:
        """Class-balanced batches. Until it is trained further, the ATA flow is the PTA flow of all earlier tasks."""
        settings, earlier_pta = self.settings, copy.deepcopy(self.network.ata)
        old = settings.batch_size - new if len(earlier) else 0
        stored = old if not settings.statistical_replay else int(EXEMPLAR_SHARE * old) if len(self.memory) else 0
        streams = [_balanced(task.features, task.labels, new)]
        if stored:
            streams.append(_balanced(self.memory.rows.float(), self.memory.labels, stored))
        if old > stored:
            streams.append(self.mixtures.batches(earlier, old - stored))
        anchored = math.ceil(ANCHORED_SHARE * old) if settings.kl_weight else 0

        def batch() -> Batch:
            with torch.no_grad():
                features, labels = (torch.cat(parts) for parts in zip(*map(next, streams), strict=True))
                return Batch(features, labels, new, earlier_pta(features[-anchored:]) if anchored else None)

        return iter(batch, None)


def _balanced(features: Tensor, labels: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches without end in which every class is as likely, and a class's rows take turns."""
    present, counts = labels.unique(return_counts=True)
    each = max(len(labels) // len(present), -(-size // len(present)))
    turns = torch.arange(each, device=labels.device)
    starts = (counts.cumsum(0) - counts)[:, None]
    while True:
        order = torch.randperm(len(labels), device=labels.device)
        rows = order[labels[order].argsort(stable=True)][starts + turns % counts[:, None]].flatten()
        rows = rows[torch.randperm(len(rows), device=labels.device)]
        for batch in rows[: len(rows) // size * size].split(size):
            yield features[batch], labels[batch]
