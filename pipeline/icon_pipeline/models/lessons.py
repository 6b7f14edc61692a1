"""What `icon learn` is given: labelled features, from a cache or from images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes, text_settings
from icon_pipeline.cache.reader import Cache
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.images import encode_images
from icon_pipeline.models.model import Model


@dataclass(frozen=True)
class Lesson:
    features: Tensor
    labels: NDArray[np.int64]  # positions in `names`
    names: list[str]
    texts: Tensor | None = None  # one row for each name
    tuned_on: Tensor | None = None  # as in `Task`


def lesson_from_cache(model: Model, path: Path) -> Lesson:
    cache, dimensions = Cache(path), model.learner.space.dimensions
    if cache.dimensions != dimensions:
        raise IconError(f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.")
    own, theirs = model.source and model.source.backbone, cache.header.settings.backbone
    if not (own and theirs):
        note("The backbone of imported features is not on record, so only their dimensions were checked.")
    elif changed := own.conflicts(theirs):
        remedy = " A backbone that was tuned for one cache fits no other: use --dataset." if own.update else ""
        raise IconError(f"{path} was made with another backbone than the model ({'; '.join(changed)}).{remedy}")
    train, texts = cache.load("train"), cache.text_embeddings
    return Lesson(
        torch.from_numpy(train.features),
        train.labels,
        cache.class_names,
        torch.from_numpy(texts) if texts is not None and _texts_fit(model, cache) else None,
        None if train.tuned_on is None else torch.from_numpy(train.tuned_on),
    )


def _texts_fit(model: Model, cache: Cache) -> bool:
    own, theirs = model.source and model.source.text, cache.header.settings.text
    if model.learner.space.text_aligned and not cache.text_aligned:
        return False
    if not (own and own.encoder and theirs and theirs.encoder):
        return True
    return own.encoder == theirs.encoder or (own.aligned and theirs.aligned)


def lesson_from_images(model: Model, dataset: ImageDataset, backbone: Backbone, strict: bool) -> Lesson:
    texts, settings = None, model.source and model.source.text
    if model.learner.uses_texts and settings:
        if not settings.encoder:  # imported texts, which only an aligned backbone can continue
            settings = text_settings(backbone, None, ()) if settings.aligned else None
        if settings:
            texts = torch.from_numpy(embed_classes(backbone, settings, dataset.prompt_names))
    features, unreadable = encode_images(model, backbone, dataset.train.images, dataset.train.ids, strict)
    labels = np.delete(dataset.train.labels, list(unreadable))
    return Lesson(torch.from_numpy(features), labels, dataset.class_names, texts)
