"""From a latent to its similarity with each class's vector. The cross-entropy of those is the NCE loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.learner import Task, grown
from icon_core.objectives import group_sums, nce_logits

LEARNED_VECTOR_DIMENSIONS = 128
Encode = Callable[[Tensor], Tensor]


class CosineHead(nn.Module):
    """As published: an MLP, then the cosine to the class texts over τ. Without texts the vectors are learned."""

    def __init__(self, latent_dim: int, width: int, text_dimensions: int, temperature: float) -> None:
        super().__init__()
        size = text_dimensions or LEARNED_VECTOR_DIMENSIONS
        self.temperature, self.fixed = temperature, bool(text_dimensions)
        self.mlp = nn.Sequential(nn.Linear(latent_dim, width), nn.GELU(), nn.Linear(width, size))
        self.class_vectors = nn.Parameter(torch.zeros(0, size))

    def add_classes(self, task: Task, encode: Encode) -> None:
        """A learned vector starts in the direction in which its class's rows already lie, if the task has any."""
        if self.fixed and task.texts is not None:
            self.class_vectors = nn.Parameter(task.texts.clone())
            return
        known, vectors = len(self.class_vectors), grown(self.class_vectors.detach(), task.classes)
        embeddings = torch.cat([F.normalize(self.mlp(encode(batch)), dim=1) for batch in task.features.split(8192)])
        sums = group_sums(embeddings, task.labels, task.classes)[known:]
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
