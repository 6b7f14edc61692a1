"""How often an exported graph labels the user's own images as the model does."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.reader import PILE, Cache
from icon_pipeline.encoding.pixels import decode_all
from icon_pipeline.models.model import Model
from icon_pipeline.operations.graphs import probabilities_of
from icon_pipeline.operations.lessons import cache_for
from icon_pipeline.runs.folder import run_or_model
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.features import Preprocessing
from icon_pipeline.schema.models import Agreement

SAMPLED = 100


@dataclass(frozen=True)
class Sample:
    features: NDArray[np.float32]
    paths: list[str]
    labels: NDArray[np.int64]  # the model's, from those features

    def from_features(self, graph: bytes) -> Agreement:
        return _agreement(graph, self.features, self.labels)

    def from_pixels(self, graph: bytes, preprocessing: Preprocessing) -> Agreement | None:
        decoded = decode_all(self.paths, preprocessing)
        readable = {row: pixels for row, pixels in enumerate(decoded) if not isinstance(pixels, str)}
        return _agreement(graph, np.stack(list(readable.values())), self.labels[list(readable)]) if readable else None


def sample_for(model: Model, source: Path, path: Path | None) -> Sample | None:
    """From the cache at `path`, or else from a run's own."""
    if path:
        return _drawn(model, cache_for(model, path))
    with contextlib.suppress(IconError):  # it is no run, or its cache is gone, damaged, or of other features now
        run = Run(run_or_model(source))
        return _drawn(model, cache_for(model, run.find_cache().path))
    return None


def _drawn(model: Model, cache: Cache) -> Sample | None:
    """Learned images are the last choice, since any graph gets them right."""
    rows = next((rows for rows in map(cache.load, ("test", PILE, "train")) if len(rows.labels)), None)
    if rows is None:
        return None
    drawn = np.random.default_rng(0).permutation(len(rows.labels))[:SAMPLED]
    features = rows.features[drawn].astype(np.float32)
    labels = model.top(torch.from_numpy(features))[1][:, 0].numpy()
    return Sample(features, [rows.paths[row] for row in drawn], labels)


def _agreement(graph: bytes, inputs: NDArray[Any], labels: NDArray[np.int64]) -> Agreement:
    return Agreement(images=len(labels), same_label=int((probabilities_of(graph, inputs).argmax(1) == labels).sum()))
