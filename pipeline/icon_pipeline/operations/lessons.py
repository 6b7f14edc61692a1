"""What `icon learn` and `icon evaluate` are given: labelled features, from a cache or from images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes, text_settings
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, Understood
from icon_pipeline.datasets.summary import announce, announce_parts
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.ledger import Ledger
from icon_pipeline.models.model import Model
from icon_pipeline.operations.images import backbone_of, encode_images, encoder_of, image_tower_of
from icon_pipeline.operations.names import canonical, places_of
from icon_pipeline.runs.benchmarks import require_classes
from icon_pipeline.schema.features import FeatureSource, TextSettings
from icon_pipeline.schema.sameness import conflicts
from icon_pipeline.storage.digests import keys_of_rows


@dataclass(frozen=True)
class Lesson:
    features: Tensor
    labels: NDArray[np.int64]  # positions in `names`
    names: list[str]
    texts: Tensor | None = None  # one row for each name
    tuned_on: Tensor | None = None  # as in `Task`
    keys: NDArray[np.int64] | None = None  # by which an image is known again
    ids: Sequence[str] = ()
    paths: Sequence[str] = ()  # of the images, where they are files

    def places_in(self, known: Sequence[str]) -> NDArray[np.int64]:
        """Where each of its names stands among those, or -1."""
        places = places_of(known)
        return np.array([places.get(canonical(name), -1) for name in self.names], dtype=np.int64)

    def keys_in(self, ledger: Ledger) -> NDArray[np.int64]:
        """Each row's key, as the ledger has it. Rows of an older or imported cache are known by their features."""
        assert self.keys is not None
        keys, unseen = self.keys.copy(), np.flatnonzero(~np.isin(self.keys, ledger.keys))
        by_features = keys_of_rows(self.features.numpy()[unseen])
        keys[unseen] = np.where(np.isin(by_features, ledger.keys), by_features, keys[unseen])
        return keys

    def learned_as(self, ledger: Ledger) -> NDArray[np.int64]:
        """Each row's class there, or -1."""
        return ledger.learned_as(self.keys_in(ledger))


@dataclass
class Labelled:
    """A dataset or a cache. `weights` and `backbone` say where a model's backbone is now."""

    dataset: str | None
    cache: Path | None
    root: Path | None
    choices: ReadingChoices
    weights: Path | None
    backbone: str | None
    strict: bool
    _tested: tuple[FeatureSource | None, Lesson] | None = None

    def __post_init__(self) -> None:
        if bool(self.cache) == bool(self.dataset):
            raise IconError("Give either --dataset with labelled images or --cache with their features.")

    def to_learn(self, model: Model) -> Lesson:
        """All images, unless the dataset itself sets some aside for testing."""
        if self.cache:
            lesson = lesson_in(self.cache, "train", model)
            announce_parts(Understood("a cache", "not learned"), lesson.names, {"train": len(lesson.labels)}, {})
            return lesson
        images, backbone = self._images, backbone_of(model, self.weights, self.backbone)
        texts = texts_for(model, backbone, images.class_names)
        return replace(self._encoded(model, images.train, backbone), texts=texts)

    def to_test(self, model: Model) -> Lesson:
        """The test split, or all of a dataset that has none. Models of the same features share one encoding."""
        if self.cache:
            return lesson_in(self.cache, "test", model)
        if self._tested is None or self._tested[0] != model.source:
            source, backbone = model.source, image_tower_of(model, self.weights, self.backbone)
            split = self._images.test if self._images.test.ids else self._images.train
            self._tested = source, self._encoded(model, split, backbone)
        return self._tested[1]

    @cached_property
    def _images(self) -> ImageDataset:
        images = load_dataset(str(self.dataset), self.root, test_share=0, choices=self.choices)
        announce(images)
        return images

    def _encoded(self, model: Model, split: ImageSplit, backbone: Backbone) -> Lesson:
        features, unreadable = encode_images(encoder_of(model, backbone), model, split.images, split.ids, self.strict)
        split = split.take(np.delete(np.arange(len(split.ids)), list(unreadable))).with_contents()
        names = self._images.class_names
        return Lesson(torch.from_numpy(features), split.labels, names, keys=split.contents, ids=split.ids)


def cache_for(model: Model, path: Path) -> Cache:
    """Provided that its features are the model's."""
    cache, dimensions = Cache(path), model.space.dimensions
    if cache.dimensions != dimensions:
        raise IconError(f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.")
    if changed := conflicts_with(model, cache.feature_source):
        remedy = " A backbone that was tuned for one cache fits no other." if model.backbone_update else ""
        raise IconError(f"{path} has other features than the model ({'; '.join(changed)}).{remedy} Use --dataset.")
    return cache


def lesson_in(path: Path, split: str, model: Model) -> Lesson:
    cache = cache_for(model, path)
    require_classes(cache)
    rows, texts = cache.load(split), cache.text_embeddings
    return Lesson(
        torch.from_numpy(rows.features),
        rows.labels,
        cache.class_names,
        torch.from_numpy(texts) if texts is not None and texts_fit(model, cache.feature_source.text) else None,
        None if rows.tuned_on is None else torch.from_numpy(rows.tuned_on),
        rows.image_keys(),
        cache.ids(split, rows.numbers),
        rows.paths,
    )


def conflicts_with(model: Model, theirs: FeatureSource | None) -> list[str]:
    """Why those features are not the model's. What cannot be checked, or matters to few, gets a note."""
    own = model.source
    if not (own and own.backbone and theirs and theirs.backbone):
        note("The backbone of imported features is not on record, so only their dimensions were checked.")
        return []
    if own.backbone.preprocessing.decoding != theirs.backbone.preprocessing.decoding:
        note(
            "Warning: these features were read from their files by different rules. That matters only for images of "
            "more than 8 bits or with a colour profile. Give such images to the model with --dataset."
        )
    return conflicts(own, theirs)


def texts_fit(model: Model, theirs: TextSettings | None) -> bool:
    own = model.source and model.source.text
    if model.space.text_aligned and not (theirs and theirs.aligned):
        return False
    if not (own and own.encoder and theirs and theirs.encoder):
        return True
    return own.encoder == theirs.encoder or (own.aligned and theirs.aligned)


def texts_for(model: Model, backbone: Backbone, names: list[str]) -> Tensor | None:
    settings = model.source.text if model.source and model.learner.uses_texts else None
    if settings and not settings.encoder:  # imported texts, which only an aligned backbone can continue
        settings = text_settings(backbone, None, ()) if settings.aligned else None
    return torch.from_numpy(embed_classes(backbone, settings, names)) if settings else None
