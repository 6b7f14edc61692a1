"""What `icon learn` is given: labelled features, from a cache or from images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes, text_settings
from icon_pipeline.cache.reader import Cache
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.class_texts import warn_of_ids
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.images import encode_images, encoder_of
from icon_pipeline.models.model import Model
from icon_pipeline.schema.features import TextSettings


@dataclass(frozen=True)
class Lesson:
    features: Tensor
    labels: NDArray[np.int64]  # positions in `names`
    names: list[str]
    texts: Tensor | None = None  # one row for each name
    tuned_on: Tensor | None = None  # as in `Task`
    keys: NDArray[np.int64] | None = None  # by which an image is known again
    ids: Sequence[str] = ()


def lesson_from_cache(model: Model, path: Path, split: str = "train") -> Lesson:
    cache, dimensions = Cache(path), model.learner.space.dimensions
    if cache.dimensions != dimensions:
        raise IconError(f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.")
    own, theirs = model.source and model.source.backbone, cache.header.settings.backbone
    if not (own and theirs):
        note("The backbone of imported features is not on record, so only their dimensions were checked.")
    elif changed := own.conflicts(theirs):
        remedy = " A backbone that was tuned for one cache fits no other: use --dataset." if own.update else ""
        raise IconError(f"{path} was made with another backbone than the model ({'; '.join(changed)}).{remedy}")
    elif caveat := own.caveat(theirs):
        note(caveat)
    rows, texts = cache.load(split), cache.text_embeddings
    return Lesson(
        torch.from_numpy(rows.features),
        rows.labels,
        cache.class_names,
        torch.from_numpy(texts) if texts is not None and texts_fit(model, cache.feature_source.text) else None,
        None if rows.tuned_on is None else torch.from_numpy(rows.tuned_on),
        rows.image_keys(),
        cache.table(split).column("source_id")[rows.numbers].tolist(),
    )


def texts_fit(model: Model, theirs: TextSettings | None) -> bool:
    own = model.source and model.source.text
    if model.learner.space.text_aligned and not (theirs and theirs.aligned):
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
            warn_of_ids(dataset.class_names)
            texts = torch.from_numpy(embed_classes(backbone, settings, dataset.class_names))
    return replace(encoded_split(model, dataset, dataset.train, backbone, strict), texts=texts)


def encoded_split(model: Model, dataset: ImageDataset, split: ImageSplit, backbone: Backbone, strict: bool) -> Lesson:
    features, unreadable = encode_images(encoder_of(model, backbone), model, split.images, split.ids, strict)
    split = split.take(np.delete(np.arange(len(split.ids)), list(unreadable))).with_contents()
    return Lesson(torch.from_numpy(features), split.labels, dataset.class_names, keys=split.contents, ids=split.ids)
