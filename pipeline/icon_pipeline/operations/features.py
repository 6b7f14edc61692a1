"""Features for a model: of new images, made the way that its own were, or from a cache that has such."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

from icon_core.errors import IconError, plural, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import load_described_backbone
from icon_pipeline.backbones.texts import embed_classes, text_settings
from icon_pipeline.backbones.verified import image_tower
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.labels import warn_of_odd_classes
from icon_pipeline.data.name_files import names_for
from icon_pipeline.data.sources import announce, load_dataset
from icon_pipeline.data.table import ImageTable
from icon_pipeline.description import EncoderDescription, TextSettings, conflicts
from icon_pipeline.encode.encoder import Encoded, Encoder, Images, batched, report_unreadable
from icon_pipeline.environment import log, progress, warn
from icon_pipeline.model.model import Model
from icon_pipeline.options import ReadingOptions
from icon_pipeline.runs.config import require_classes

CHUNK_ROWS = 256


def cache_for(model: Model, path: Path) -> Cache:
    """Provided that its features are the model's."""
    cache = Cache(path)
    dimensions = model.space.dimensions
    if cache.dimensions != dimensions:
        raise IconError(f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.")
    if changed := conflicts_with(model, cache.description):
        remedy = " A backbone that was tuned for one cache fits no other." if model.backbone_update else ""
        raise IconError(f"{path} has other features than the model ({'; '.join(changed)}).{remedy} Use --dataset.")
    return cache


def conflicts_with(model: Model, theirs: EncoderDescription | None) -> list[str]:
    """Why those features are not the model's. What cannot be checked, or matters to few, gets a note."""
    own = model.source
    if not (own and own.backbone and theirs and theirs.backbone):
        log.info("The backbone of imported features is not on record, so only their dimensions were checked.")
        return []
    if own.backbone.preprocessing.white != theirs.backbone.preprocessing.white:
        warn(
            "these features were read from their files by different rules. That matters only for images of "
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


def rows_in(path: Path, split: str, model: Model) -> Rows:
    """Their texts only if those fit the model."""
    require_classes(cache := cache_for(model, path))
    rows = cache.load(split)
    return rows if texts_fit(model, cache.description.text) else replace(rows, texts=None)


def backbone_of(model: Model, weights: Path | None = None, source: str | nn.Module | None = None) -> Backbone:
    """`weights` and `source` say where the model's backbone is now, and the model then remembers that."""
    described = model.source or EncoderDescription(backbone=None, precision="imported")
    backbone = load_described_backbone(described, model.backbone_update, weights, source)
    model.follow_backbone(backbone)
    return backbone


def encoder_of(model: Model, weights: Path | None = None, source: str | nn.Module | None = None) -> Encoder:
    """It needs no text tower, so it is quicker from the second time on."""
    if weights or source is not None or not (model.source and model.source.backbone):
        backbone = backbone_of(model, weights, source)
    else:
        recorded = Path(model.source.weights_file) if model.source.weights_file else None
        backbone = image_tower(model.source.backbone, recorded, partial(backbone_of, model))
    assert model.source
    return Encoder.described(model.source, backbone, model.device)


def encode_images(encoder: Encoder, model: Model, images: Images) -> Encoded:
    with progress("Reading", len(images), "images") as advance:
        chunks = list(encoder.stream(batched(images, CHUNK_ROWS), model.space.dimensions, advance))
    reasons = {at * CHUNK_ROWS + row: why for at, chunk in enumerate(chunks) for row, why in chunk.left_out.items()}
    return Encoded(np.concatenate([chunk.features for chunk in chunks]), reasons)


def texts_for(model: Model, backbone: Backbone, names: list[str]) -> NDArray[np.float32] | None:
    settings = model.source.text if model.source and model.learner.uses_texts else None
    if settings and not settings.encoder:  # imported texts, which only an aligned backbone can continue
        settings = text_settings(backbone, None, ()) if settings.aligned else None
    return embed_classes(backbone, settings, names) if settings else None


@dataclass
class LabelledSource:
    """A dataset or a cache. `weights` and `backbone` say where a model's backbone is now."""

    dataset: str | None
    cache: Path | None
    options: ReadingOptions = field(default_factory=ReadingOptions)
    weights: Path | None = None
    backbone: str | None = None
    _tested: tuple[EncoderDescription | None, Rows] | None = None

    def __post_init__(self) -> None:
        if bool(self.cache) == bool(self.dataset):
            raise IconError("Give either --dataset with labelled images or --cache with their features.")

    def to_learn(self, model: Model) -> Rows:
        """All images, unless the dataset itself sets some aside for testing."""
        if self.cache:
            rows = rows_in(self.cache, "train", model)
            log.info(f"{self.cache} has {plural(len(rows.labels), 'training image')} of {some(rows.class_names, 8)}.")
            warn_of_odd_classes(rows.class_names)
            return rows
        table = self._table.split("train")
        backbone = backbone_of(model, self.weights, self.backbone)
        texts = texts_for(model, backbone, table.classes)
        assert model.source
        encoder = Encoder.described(model.source, backbone, model.device)
        return replace(self._encoded(table, model, encoder), texts=texts)

    def to_test(self, model: Model) -> Rows:
        """The test split, or all of a dataset that has none. Models of the same features share one encoding."""
        if self.cache:
            return rows_in(self.cache, "test", model)
        if self._tested is None or self._tested[0] != model.source:
            table = self._table.split("test") or self._table.split("train")
            self._tested = model.source, self._encoded(table, model, encoder_of(model, self.weights, self.backbone))
        return self._tested[1]

    @cached_property
    def _table(self) -> ImageTable:
        table = load_dataset(self.dataset, self.options.changed(test_share=0))
        names = names_for(table, self.options.class_names) if self.options.class_names else {}
        announce(table := table.renamed(names), self.options, names)
        if not table.classes:
            raise IconError(f"{self.dataset} has no labelled image.")
        return table

    def _encoded(self, table: ImageTable, model: Model, encoder: Encoder) -> Rows:
        features, left_out = encode_images(encoder, model, table.images)
        report_unreadable(table.ids, left_out, self.options.strict or len(left_out) == len(table))
        kept = np.delete(np.arange(len(table)), list(left_out))
        table = table[kept].with_digests()
        return Rows(features[kept], table.numbers, kept, table.classes, table.ids, table.digests)
