"""ICON's network and its three stages, as published (Li, Zheng, Xiong, Wang and Huang, arXiv 2509.23027)."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from icon_core import objectives
from icon_core.errors import LIMITS
from icon_core.learner import Learner, Task, grown
from icon_core.methods.memory import Memory
from icon_core.objectives import Gaussian, LatentPrior, PosteriorFlow, are_sampled, gaussian_kl, nce_logits
from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.space import FeatureSpace
from icon_core.statistics.moments import InputMap, JoinedMap

LEARNED_VECTOR_DIMENSIONS = 128
Encode = Callable[[Tensor], Tensor]
ROWS_FOR_ESTIMATES = 1024
KL_STAGE_RATE = 0.25  # the flows start this stage close together, and full steps would shake them apart


class CosineHead(nn.Module):
    """As published: an MLP, then the cosine to the class texts over τ. Without texts the vectors are learned."""

    def __init__(self, latent_dim: int, width: int, text_dimensions: int, temperature: float) -> None:
        super().__init__()
        size = text_dimensions or LEARNED_VECTOR_DIMENSIONS
        self.temperature = temperature
        self.fixed = bool(text_dimensions)
        self.mlp = nn.Sequential(nn.Linear(latent_dim, width), nn.GELU(), nn.Linear(width, size))
        self.class_vectors = nn.Parameter(torch.zeros(0, size))

    def add_classes(self, task: Task, encode: Encode) -> None:
        """A learned vector starts in the direction in which its class's rows already lie, if the task has any."""
        if self.fixed and task.texts is not None:
            self.class_vectors = nn.Parameter(task.texts.clone())
            return
        known = len(self.class_vectors)
        vectors = grown(self.class_vectors.detach(), task.classes)
        embeddings = torch.cat([F.normalize(self.mlp(encode(batch)), dim=1) for batch in task.features.split(8192)])
        sums = objectives.group_sums(embeddings, task.labels, task.classes)[known:]
        vectors[known:] = F.normalize(torch.where(sums.any(1, keepdim=True), sums, embeddings.mean(0)), dim=1)
        self.class_vectors = nn.Parameter(vectors)

    def forward(self, latents: Tensor, classes: Tensor | None = None) -> Tensor:
        vectors = self.class_vectors.detach() if self.fixed else self.class_vectors
        return nce_logits(self.mlp(latents), _of(classes, vectors), self.temperature)


class DotHead(nn.Module):
    """Learned vectors of free length. A new one grows from zero, so it does not crowd out the old ones."""

    def __init__(self, latent_dim: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(latent_dim, width)
        self.class_vectors = nn.Parameter(torch.zeros(0, width))

    def add_classes(self, task: Task, encode: Encode) -> None:
        self.class_vectors = nn.Parameter(grown(self.class_vectors.detach(), task.classes))

    def forward(self, latents: Tensor, classes: Tensor | None = None) -> Tensor:
        return F.gelu(self.hidden(latents)) @ _of(classes, self.class_vectors).T


def _of(classes: Tensor | None, vectors: Tensor) -> Tensor:
    return vectors if classes is None else F.embedding(classes, vectors, sparse=True)


# A number that no feature can exceed is spelt one way, so that it names one run.
ONE_SPELLING = AfterValidator(lambda value: "all" if value == "all" or value >= LIMITS["dimensions"] else value)
LatentDim = Annotated[Annotated[int, Field(ge=1)] | Literal["all"], ONE_SPELLING]


class NetworkSettings(GradientSettings):
    batch_size: int = Field(default=256, ge=4, le=65_536)
    epochs: float = Field(default=3, gt=0)
    latent_dim: LatentDim = 24
    flow_blocks: int = Field(default=2, ge=0, le=64)
    flow_width: int = Field(default=128, ge=1, le=16_384)
    posterior_std: float = Field(default=0.22, gt=0)
    head_width: int = Field(default=512, ge=1, le=65_536)
    similarity: Literal["cosine", "dot"] = "cosine"
    temperature: float = Field(default=0.07, gt=0)
    kl_weight: float = Field(default=0.02, ge=0)
    likelihood_epochs: float = Field(default=0.5, ge=0)
    kl_epochs: float = Field(default=0.5, ge=0)
    memory: int = Field(default=2000, ge=0)


class Batch(NamedTuple):
    """Rows of the new task, followed by rows of earlier ones."""

    features: Tensor
    labels: Tensor
    new: int  # how many rows are the new task's
    anchors: Gaussian | None = None  # the PTA posteriors of the last rows


class IconNetwork(nn.Module):
    def __init__(
        self, settings: NetworkSettings, space: FeatureSpace, fixed_texts: bool, sheared: bool = False
    ) -> None:
        super().__init__()
        self.settings = settings
        latent_dim = space.dimensions if settings.latent_dim == "all" else settings.latent_dim
        shape = space.dimensions, latent_dim, settings.flow_blocks, settings.flow_width
        self.ata = PosteriorFlow(*shape, settings.posterior_std, sheared)
        self.head: CosineHead | DotHead
        if settings.similarity == "cosine":
            text_dimensions = space.text_dimensions if fixed_texts else 0
            self.head = CosineHead(self.ata.latent_dim, settings.head_width, text_dimensions, settings.temperature)
        else:
            self.head = DotHead(self.ata.latent_dim, settings.head_width)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.ata.mean(features))
        return logits

    def learn(self, task: Task, batches: Iterator[Batch], rows: int, log_priors: Tensor | None = None) -> PosteriorFlow:
        """Runs the three stages, with `rows` rows as an epoch, and returns the task's PTA flow.

        `log_priors` are the classes' shares of a batch.
        """
        pta = copy.deepcopy(self.ata)
        self._fit_likelihood(task, pta, batches, rows)
        probe = task.features[:: -(-len(task.features) // ROWS_FOR_ESTIMATES)]
        before = self._gap(pta, probe)
        self._align(task, pta, batches, rows)
        task.record({"stage": "alignment", "gap_before": before, "gap_after": self._gap(pta, probe)})
        self._fit_head(task, batches, rows, log_priors)
        return pta

    def _gap(self, pta: PosteriorFlow, features: Tensor) -> float:
        return float((self.ata.mean(features) - pta.mean(features)).norm(dim=1).mean())

    def _fit_likelihood(self, task: Task, pta: PosteriorFlow, batches: Iterator[Batch], rows: int) -> None:
        """Stage 1, Eq. 12 and 13: PTA on the new task, and ATA on the new task and the earlier ones."""
        steps = self.settings.steps(rows, self.settings.likelihood_epochs)
        if not steps or not self.settings.flow_blocks:
            return
        sample = [next(batches) for _ in range(-(-ROWS_FOR_ESTIMATES // self.settings.batch_size))]
        outputs = self.ata.gin(torch.cat([batch.features for batch in sample]))
        labels = torch.cat([batch.labels for batch in sample])
        ata_prior = LatentPrior(outputs, labels, task.classes, self.ata.latent_dim)
        pta_prior = copy.deepcopy(ata_prior)

        def losses() -> dict[str, Tensor]:
            features, labels, new, _ = next(batches)
            terms = {
                "ata": ata_prior.negative_log_likelihood(self.ata.gin(features), labels),
                "pta": pta_prior.negative_log_likelihood(pta.gin(features[:new]), labels[:new]),
            }
            return {name: nats.mean() / features.shape[1] for name, nats in terms.items()}

        models = nn.ModuleList([self.ata.gin, pta.gin, ata_prior, pta_prior])
        sparse = [*ata_prior.sparse, *pta_prior.sparse]
        minimise(losses, models.parameters(), steps, self.settings, "likelihood", task.record, sparse)

    def _align(self, task: Task, pta: PosteriorFlow, batches: Iterator[Batch], rows: int) -> None:
        """Stage 2, Eq. 14, averaged over the tasks so far. The σ layers stay fixed, or they would just inflate."""
        if not self.settings.kl_weight:
            return
        share = 1 / (task.index + 1)

        def losses() -> dict[str, Tensor]:
            batch = next(batches)
            posterior = self.ata(batch.features)
            terms = {"kl_new": share * self._kl(posterior.rows(slice(batch.new)), pta(batch.features[: batch.new]))}
            if batch.anchors is not None:
                terms["kl_earlier"] = (1 - share) * self._kl(posterior, batch.anchors)
            return terms

        steps = self.settings.steps(rows, self.settings.kl_epochs)
        gentle = self.settings.model_copy(update={"lr": self.settings.lr * KL_STAGE_RATE})
        flows = nn.ModuleList([self.ata.gin, pta.gin])
        minimise(losses, flows.parameters(), steps, gentle, "kl", task.record)

    def _kl(self, ata: Gaussian, pta: Gaussian) -> Tensor:
        """The weighted KL for each latent dimension, over the last rows of `ata`, as many as `pta` has."""
        nats = gaussian_kl(ata.rows(slice(-len(pta.mean), None)), pta)
        return self.settings.kl_weight * nats.mean() / self.ata.latent_dim

    def _fit_head(self, task: Task, batches: Iterator[Batch], rows: int, log_priors: Tensor | None) -> None:
        """Stage 3: NCE on samples of the ATA posterior, with the KL to earlier tasks still on."""
        self.head.add_classes(task, self.ata.mean)

        def losses() -> dict[str, Tensor]:
            batch = next(batches)
            posterior = self.ata(batch.features)
            terms = {"nce": self._nce(posterior.sample(), batch.labels, log_priors)}
            if batch.anchors is not None and self.settings.kl_weight:
                terms["kl_earlier"] = self._kl(posterior, batch.anchors)
            return terms

        sparse = [self.head.class_vectors] if are_sampled(len(self.head.class_vectors)) else []
        minimise(losses, self.parameters(), self.settings.steps(rows), self.settings, "nce", task.record, sparse)

    def _nce(self, latents: Tensor, labels: Tensor, log_priors: Tensor | None) -> Tensor:
        """Many classes are sampled, or the cost would grow with their square."""
        if not are_sampled(classes := len(self.head.class_vectors)):
            logits = self.head(latents)
            return F.cross_entropy(logits if log_priors is None else logits + log_priors, labels)
        rivals, places, log_counts = objectives.sampled_rivals(labels, classes)
        offsets = log_counts if log_priors is None else log_counts + log_priors[rivals]
        return F.cross_entropy(self.head(latents, rivals) + offsets, places)


class PaperSettings(NetworkSettings):
    """What the paper leaves open was chosen with benchmarks/paper_readings.py."""

    min_steps: int = Field(default=10, ge=1)  # a long likelihood stage bends the flow away from the classes
    head_steps: int = Field(default=200, ge=1)  # the fewest of the NCE stage
    dropout: float = Field(default=0.35, ge=0, lt=1)  # on the flow's input, or its couplings learn the rows by heart
    flow_blocks: int = Field(default=1, ge=0, le=64)
    flow_width: int = Field(default=16, ge=1, le=16_384)
    kl_weight: float = Field(default=0.005, ge=0)
    posterior_std: float = Field(default=0.6, gt=0)
    principal_axes: bool = False
    linear_coupling: bool = True
    inner: bool = False  # whether it reads what is joined to the backbone's own feature

    def steps(self, rows: int, epochs: float | None = None) -> int:
        """`epochs` is None for the NCE stage."""
        return max(super().steps(rows, epochs), self.head_steps if epochs is None else 0)


class FlowLearner(Learner):
    """What both ICONs are made of: an input map, and the network on top of it."""

    def __init__(self, settings: NetworkSettings, space: FeatureSpace, network: IconNetwork) -> None:
        super().__init__(settings, space)
        self.input_map: InputMap | JoinedMap = InputMap(space.dimensions)
        self.network = network
        self.latest_pta: list[PosteriorFlow] = []  # in a list, which keeps it out of the state

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        flows = self.latest_pta if partial else [self.network.ata]
        return flows[0].mean(self.input_map(features)) if flows else None


class PaperIcon(FlowLearner):
    """Each exemplar is stored with its PTA posterior, so earlier PTA flows need not be kept."""

    defaults = PaperSettings()
    settings: PaperSettings

    @classmethod
    def reads_inner(cls, settings: PaperSettings) -> bool:
        return settings.inner

    def __init__(self, settings: PaperSettings, space: FeatureSpace) -> None:
        network = IconNetwork(settings, space, fixed_texts=True, sheared=settings.linear_coupling)
        super().__init__(settings, space, network)
        self.uses_texts = bool(space.text_dimensions) and settings.similarity == "cosine"
        self.memory = Memory(settings.memory, space.dimensions + 2 * self.network.ata.latent_dim)

    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.input_map.fit(task.features, self.settings.principal_axes)
        task = replace(task, features=self.input_map(task.features))
        pta = self.network.learn(task, self._batches(task), len(task.labels) + len(self.memory))
        self.latest_pta = [pta]
        self.memory.add(torch.cat([torch.cat([b, *pta(b)], 1) for b in task.features.split(8192)]), task.labels)

    def _batches(self, task: Task) -> Iterator[Batch]:
        """Every task so far gets the same share of a batch, as in the averages of Eq. 13 and 14."""
        size = self.settings.batch_size
        device = task.labels.device
        new = max(1, size // (task.index + 1)) if len(self.memory) else size
        features, labels = self.memory.joined_with(task.features, task.labels)
        anchors = Gaussian(*self.memory.rows[:, self.space.dimensions :].float().chunk(2, dim=1))
        for rows in shuffled_batches(len(task.labels), new, device):
            old = torch.randint(max(1, len(self.memory)), (size - new,), device=device)
            both = torch.cat([rows, len(task.labels) + old])
            thinned = F.dropout(features[both], self.settings.dropout)
            yield Batch(thinned, labels[both], len(rows), anchors.rows(old) if len(old) else None)

    def score(self, features: Tensor) -> Tensor:
        scores: Tensor = self.network(self.input_map(features))
        return scores


class JointIcon(PaperIcon):
    """Eq. 13 read literally: all tasks and all class texts at once."""

    defaults = PaperSettings(memory=0, head_steps=600, dropout=0.3, flow_blocks=2, flow_width=128, kl_weight=0.02)
    upper_bound = True
    sees_future = True
