"""`icon extract`: from a dataset to a finished cache."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import text_settings
from icon_pipeline.cache.corrections import remember
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.replacing import GROWTH
from icon_pipeline.cache.writer import existing_cache, publish_left_out
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.piles import with_pile
from icon_pipeline.datasets.summary import announce
from icon_pipeline.environment.extras import require
from icon_pipeline.ingest.extracting.beginning import begin_cache
from icon_pipeline.ingest.extracting.continuing import (
    checked_backbone,
    follow_dataset,
    mend_classes,
    note_the_folders,
    plans_for,
    retry_left_out,
)
from icon_pipeline.ingest.extracting.doubts import warn_of_equal_features, warn_of_images
from icon_pipeline.ingest.extracting.order import Order, device_and_precision
from icon_pipeline.ingest.filling.filler import Filler
from icon_pipeline.ingest.tuning.tuner import Workbench
from icon_pipeline.ingest.updating.correcting import correct_cache, corrections_for
from icon_pipeline.ingest.updating.texts import replace_texts, why_outdated
from icon_pipeline.schema.caches import Changes
from icon_pipeline.storage.atomic import put_back
from icon_pipeline.storage.ownership import sole_writer


@dataclass(frozen=True)
class Extracted:
    cache: Cache
    rows_written: int  # that had to be encoded
    changes: Changes | None  # of the dataset, since the cache was last brought up to date
    test_copies: int  # test images that are training images too
    texts_replaced: bool


def extract_features(
    source: str | ImageDataset | None, out: Path | None, options: ExtractOptions, module: Backbone | None = None
) -> Extracted:
    """`module` takes the place of the backbone that the options name."""
    if source is None and not options.unlabelled:
        return _only_corrected(out, options)
    if options.ray:
        require("ray", "--ray")
        if module or isinstance(source, ImageDataset):
            raise IconError("Ray's workers load the dataset and the backbone by name, so neither can be an object.")
    device_and_precision(options)  # refuses before anything is downloaded
    dataset = None if out else _read(source, options)
    out = out or Path("data") / f"{dataset and dataset.name}.zarr"
    with sole_writer(out):
        put_back(out)
        cache = existing_cache(out)
        if (pile := _remembered_pile(cache, options)) != options.unlabelled:
            options, dataset = options.changed(unlabelled=pile), None
        dataset = dataset or _read(source, options)
        announce(dataset, options.seed, options.per_class)
        backbone = _backbone_for(cache, options, module)
        text = text_settings(backbone, options.text_encoder, options.prompts)
        order = Order(dataset, options, text, {})
        if corrections := corrections_for(order.uncorrected, cache, options.corrections):
            order = Order(order.given, options, text, corrections)
        return _continued(cache, order, backbone) if cache else _begun(out, order, backbone)


def _only_corrected(out: Path | None, options: ExtractOptions) -> Extracted:
    if not (options.corrections and out):
        raise IconError("Give --dataset or --unlabelled. To correct a cache, give --corrections and its --out.")
    with sole_writer(out):
        put_back(out)
        cache, changes = correct_cache(Cache(out), options.corrections, options.weights)
    copies = np.isin(cache.load("test").image_keys(), cache.load("train").image_keys())
    return Extracted(cache, 0, changes, int(copies.sum()), texts_replaced=False)


def _read(source: str | ImageDataset | None, options: ExtractOptions) -> ImageDataset:
    if isinstance(source, str):
        source = load_dataset(
            source, options.root, options.class_list, options.test_share, options.seed, options.reading
        )
    if options.unlabelled:
        return with_pile(source, options.unlabelled)
    assert source
    return source


def _remembered_pile(cache: Cache | None, options: ExtractOptions) -> Path | None:
    """A command that forgets the flag must not throw the pile's features away."""
    if options.unlabelled or not (cache and cache.header.unlabelled_folder):
        return options.unlabelled
    pile = (cache.path / cache.header.unlabelled_folder).resolve()
    if not pile.exists():
        raise IconError(
            f"The unlabelled images of {cache.path} are no longer at {pile}. Give --unlabelled their new folder, "
            "or an empty one to drop them."
        )
    return pile


def _backbone_for(cache: Cache | None, options: ExtractOptions, module: Backbone | None) -> Backbone:
    recorded = cache.header.settings.backbone if cache else None
    size = None if "fast" in options.tuning else options.image_size  # which is then taught
    activation = recorded.activation if recorded else None
    backbone = module or load_backbone(options.backbone, options.weights, size, activation)
    return backbone.resizing("shortest" if options.fit == "crop" else options.fit) if options.fit else backbone


def _begun(out: Path, order: Order, backbone: Backbone) -> Extracted:
    copies = warn_of_images(order, backbone)
    cache, encoder = begin_cache(out, order, backbone)
    remember(cache, order.corrections)
    rows = _fill(cache, order, Filler(encoder.backbone, order.options, order.device, encoder))
    warn_of_equal_features(cache)
    return Extracted(cache, rows, None, copies, texts_replaced=False)


def _continued(cache: Cache, order: Order, backbone: Backbone) -> Extracted:
    filler = Filler(checked_backbone(cache, order, backbone), order.options, order.device)
    outdated = why_outdated(cache, filler.backbone, order.text)  # before new classes bring right texts
    now = follow_dataset(cache, order, filler)
    remember(now.cache, order.corrections)
    copies = warn_of_images(now.order, backbone)
    mend_classes(now.cache, now.order, filler.backbone)
    now = retry_left_out(now, filler)
    cache = replace_texts(now.cache, filler.backbone, order.text, outdated) if outdated else now.cache
    if rows := now.rows_encoded + _fill(cache, now.order, filler):
        warn_of_equal_features(cache)
    return Extracted(cache, rows, now.changes, copies, bool(outdated))


def _fill(cache: Cache, order: Order, filler: Filler) -> int:
    Workbench(cache.path).clear()
    shutil.rmtree(cache.path / GROWTH, ignore_errors=True)  # of an update whose changes were then undone
    note_the_folders(cache, order)
    rows = filler.fill(cache, plans_for(cache, order))
    publish_left_out(cache)
    return rows
