"""Features for a model, made as its own were or taken from a cache, and its answers to them."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.texts import embed_classes, text_settings
from icon_pipeline.cache.groups import with_even_parts
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.copies import with_copies_found
from icon_pipeline.data.folders import find_images
from icon_pipeline.data.images import image_digest
from icon_pipeline.data.name_files import names_for
from icon_pipeline.data.sources import announce, load_dataset
from icon_pipeline.data.table import ImageTable
from icon_pipeline.description import EncoderDescription, TextSettings, conflicts
from icon_pipeline.devices import CPU
from icon_pipeline.digests import positions_of
from icon_pipeline.encode.encoder import Encoded, Encoder, Images, batched, report_unreadable
from icon_pipeline.environment import log, progress, warn
from icon_pipeline.io import Json, as_text
from icon_pipeline.model.model import Model
from icon_pipeline.model.state import Whereabouts
from icon_pipeline.model.tags import TagModel
from icon_pipeline.options import ReadingOptions
from icon_pipeline.records import Frozen
from icon_pipeline.runs.config import note_test_copies, require_classes

CHUNK_ROWS = 256
EXPECTED_UNFAMILIAR = 0.05  # of images like the training ones
FEWEST_FOR_A_GPU = 16  # a kept graph is done with fewer before the backbone's library has loaded
FEWEST_FOR_BF16 = 4  # and in fp32 with fewer, before OpenVINO has compiled it


def cache_for(model: Model, path: Path) -> Cache:
    """Provided that its features are the model's."""
    cache = Cache(path)
    dimensions = model.space.dimensions
    cache = cache.without_inner() if cache.dimensions - cache.inner_dimensions == dimensions else cache
    if cache.dimensions != dimensions:
        lacks_inner = cache.dimensions == model.space.own_dimensions
        remedy = "Extract into a new cache without --no-inner" if lacks_inner else "Extract with the model's --backbone"
        raise IconError(
            f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.\n"
            f"{remedy}, or give the model the images themselves."
        )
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
    ours, others = (one.preprocessing for one in (own.backbone, theirs.backbone))
    changed = conflicts(own, theirs)
    if others.black is not None and (ours.black, ours.white) != (others.black, others.white):
        changed.append(f"images of more than 8 bits are white at {ours.white or 'their own scale'} → {others.white}")
    elif ours.colour_profiles != others.colour_profiles:
        warn(
            "these features were read from their files by different rules. That matters only for images of "
            "more than 8 bits or with a colour profile. Give such images to the model with --dataset."
        )
    if others.ground not in (None, ours.ground or "white"):
        changed.append(f"what is transparent is {ours.ground or 'white'} → {others.ground}")
    return changed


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
    if cache.has_tags != model.has_tags:
        kinds = ["one label an image", "tags"]
        raise IconError(f"{path} has {kinds[cache.has_tags]}, and the model {kinds[model.has_tags]}. See --tags.")
    rows = cache.load(split)
    return rows if texts_fit(model, cache.description.text) else replace(rows, texts=None)


def encoder_of(model: Model, images: float = math.inf) -> Encoder:
    """A backbone that is said to have moved is checked at once. Any other is loaded only where it is needed."""
    load = functools.cache(model.load_backbone)
    if model.backbone_is_at != (None, None) or not model.source:
        load()
    assert model.source
    is_exact = images < FEWEST_FOR_BF16 and model.source.precision == "bf16"
    source = model.source.changed(precision="fp32") if is_exact else model.source
    return Encoder.described(source, load, CPU if images < FEWEST_FOR_A_GPU else model.backbone_device)


def encode_images(encoder: Encoder, model: Model, images: Images) -> Encoded:
    with progress("Reading", len(images), "images") as advance:
        chunks = list(encoder.stream(batched(images, CHUNK_ROWS), model.space.dimensions, advance))
    reasons = {at * CHUNK_ROWS + row: why for at, chunk in enumerate(chunks) for row, why in chunk.left_out.items()}
    features = np.concatenate([chunk.features for chunk in chunks])
    # An estimator may not have been told that its rows are joined.
    inner = model.space.inner_dimensions or (encoder.backbone.inner_dimensions if encoder.identity.inner else 0)
    return Encoded(with_even_parts(features, inner), reasons)


def texts_for(model: Model, backbone: Backbone, names: list[str]) -> NDArray[np.float32] | None:
    settings = model.source.text if model.source and model.learner.uses_texts else None
    if settings and not settings.encoder:  # imported texts, which only an aligned backbone can continue
        settings = text_settings(backbone, None, ()) if settings.aligned else None
    return embed_classes(backbone, settings, names) if settings else None


@dataclass
class LabelledSource:
    """Images or their features, to learn from or to test on."""

    dataset: str | None
    cache: Path | None
    options: ReadingOptions = field(default_factory=ReadingOptions)
    backbone_is_at: Whereabouts = (None, None)
    _tested: tuple[EncoderDescription | None, Rows] | None = None

    def __post_init__(self) -> None:
        if bool(self.cache) == bool(self.dataset):
            raise IconError("Give either --dataset with labelled images or --cache with their features.")

    def to_learn(self, model: Model) -> Rows:
        """All images, unless the dataset itself sets some aside for testing."""
        if self.cache:
            rows = rows_in(self.cache, "train", model)
            log.info(f"{self.cache} has {plural(len(rows.labels), 'training image')} of {some(rows.class_names, 8)}.")
            return rows
        self.options = self.options.changed(tags=model.has_tags)
        table = with_copies_found(self._table.split("train"), self.options.changed(test_share=0))
        backbone = model.load_backbone()
        texts = texts_for(model, backbone, table.classes)
        assert model.source
        encoder = Encoder.described(model.source, lambda: backbone, model.backbone_device)
        return replace(self._encoded(table, model, encoder), texts=texts)

    def to_test(self, model: Model) -> Rows:
        """The test split, or all of a dataset that has none. Models of the same features share one encoding."""
        if self.cache:
            note_test_copies(Cache(self.cache))
            return rows_in(self.cache, "test", model)
        self.options = self.options.changed(tags=model.has_tags)
        if self._tested is None or self._tested[0] != model.source:
            self._tested = model.source, self._encoded(self._to_test(model), model, encoder_of(model))
        return self._tested[1]

    def _to_test(self, model: Model) -> ImageTable:
        """A copy of a training image gets that image's digest, so that it is left out if the model has learned that."""
        if "test" not in (table := self._table).splits:
            return table.split("train")
        table = with_copies_found(table, self.options)
        originals = table.digests[copies := table.training_copies()]
        is_learned = (copies >= 0) & np.isin(originals, model.ledger.digests)
        return table.changed(digests=np.where(is_learned, originals, table.digests)).split("test")

    @property
    def is_unsplit(self) -> bool:
        """Whether it is a dataset of which `icon extract` would draw a test split."""
        return bool(self.dataset) and "test" not in self._table.splits

    @functools.cached_property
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
        return Rows(features[kept], table.targets, kept, table.classes, table.ids, table.digests, groups=table.units)


class Answer(Frozen):
    label: str
    probability: float


class Prediction(Frozen):
    path: str | None  # None for an image that was given in memory
    label: str | None = None
    probability: float | None = None
    top: list[Answer]
    novelty: float | None = None
    unknown: bool | None = None  # None, as the novelty is, where the model has none


class NoPrediction(Prediction):
    error: str  # why the image cannot be read


class TagPrediction(Prediction):
    tags: list[str]  # that pass their thresholds, the likeliest first
    probabilities: dict[str, float]
    error: str | None = None

    def as_json(self) -> Json:
        return self.model_dump(include={"path", "tags", "probabilities", *["error"] * bool(self.error)})


def predict(
    model: Model, paths: Sequence[Path], top_k: int, strict: bool, reject: float | None, cache: Path | None
) -> list[Prediction]:
    """One entry for each image at `paths`, or else for each of the `cache`. What that holds is not encoded again.

    `reject` is the share of the known classes' images that may be marked unknown.
    """
    check_options(model, top_k, reject)  # before the slow part
    if not paths and not cache:
        raise IconError("Give image files or folders to label, or a --cache.")
    opened = cache_for(model, cache) if cache else None
    cached = list(map(opened.load, opened.splits)) if opened else []
    if paths:
        names = list(map(as_text, files := with_folders_listed(list(map(str, paths)))))
        encoded = features_of(model, files, cached)
    else:
        names = [path for rows in cached for path in rows.paths]
        encoded = Encoded(np.concatenate([rows.features for rows in cached]), {})
    report_unreadable(names, encoded.left_out, strict or len(encoded.left_out) == len(names))
    if not model.learner.calibrated:
        log.info(f"The probabilities of {model.method} are not calibrated.")
    if reject and model.named and not model.text_scale:
        log.info("Novelty knows only the learned classes, so --reject also marks images of those that are only named.")
    return predictions(model, encoded, names, top_k, reject)


def with_folders_listed(images: Sequence[Any]) -> list[Any]:
    is_folder = [isinstance(one, str) and os.path.isdir(one) for one in images]  # noqa: PTH112, since it never raises
    found = [one for at, image in enumerate(images) for one in (find_images(Path(image)) if is_folder[at] else [image])]
    if images and not found:
        raise IconError(f"Found no images in {some(images)}.")
    return found


def features_of(model: Model, files: list[str], cached: list[Rows]) -> Encoded:
    features = np.full((len(files), model.space.dimensions), np.nan, np.float16)
    digests = list(map(image_digest, files)) if cached else []
    for rows in cached:
        places = positions_of(digests, np.asarray(rows.digests))
        features[places >= 0] = rows.features[places[places >= 0]]
    if not (new := np.flatnonzero(np.isnan(features[:, 0])).tolist()):
        return Encoded(features, {})
    encoder = encoder_of(model, len(new))
    features[new], left_out = encode_images(encoder, model, [files[row] for row in new])
    return Encoded(features, {new[row]: why for row, why in left_out.items()})


def unfamiliar_share(novelties: Sequence[float]) -> float:
    """In percent."""
    return 100 * float(np.mean(np.greater(novelties, 1 - EXPECTED_UNFAMILIAR)))


def check_options(model: Model, top_k: int, reject: float | None) -> None:
    if top_k < 1:
        raise IconError("--top-k must be 1 or more.")
    if top_k > 1 and model.has_tags:
        raise IconError("--top-k is for one label an image. --csv and --json give every tag's probability.")
    if reject is not None:
        if not 0 < reject < 1:
            raise IconError("--reject is a share between 0 and 1, such as 0.05.")
        model.require_novelty()


def predictions(
    model: Model, encoded: Encoded, names: Sequence[str | None], top_k: int, reject: float | None
) -> list[Prediction]:
    if isinstance(model, TagModel):
        return list(_tag_predictions(model, encoded, names))
    features = torch.from_numpy(np.delete(encoded.features, list(encoded.left_out), axis=0))
    probabilities, classes = model.decisions(features, top_k)
    found = model.novelty(features)
    marks = None if found is None else found > 1 - reject if reject else model.are_foreign(features, found)
    novelties, unknowns = ([None] * len(features) if one is None else one.tolist() for one in (found, marks))
    answers = zip(classes.tolist(), probabilities.tolist(), novelties, unknowns, strict=True)
    entries = list[Prediction]()
    classes_known = model.all_names
    for row, name in enumerate(names):
        if why := encoded.left_out.get(row):
            entries.append(NoPrediction(path=name, top=[], error=why))
            continue
        labels, values, novelty, unknown = next(answers)
        top = [Answer(label=classes_known[label], probability=p) for label, p in zip(labels, values, strict=True)]
        entries.append(Prediction(path=name, **dict(top[0]), top=top, novelty=novelty, unknown=unknown))
    return entries


def _tag_predictions(model: TagModel, encoded: Encoded, names: Sequence[str | None]) -> Iterator[Prediction]:
    for row, (name, chances, passes) in enumerate(zip(names, *model.answers_to(encoded.features), strict=True)):
        found = (
            {} if (why := encoded.left_out.get(row)) else dict(zip(model.class_names, chances.tolist(), strict=True))
        )
        tags = sorted(compress(found, passes), key=found.__getitem__, reverse=True)
        yield TagPrediction(path=name, top=[], tags=tags, probabilities=found, error=why)
