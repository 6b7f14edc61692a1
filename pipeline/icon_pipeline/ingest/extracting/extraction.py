"""`icon extract`: from a dataset to a finished cache."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import text_settings
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.replacing import GROWTH
from icon_pipeline.cache.writer import existing_cache, publish_left_out
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.summary import announce
from icon_pipeline.environment.extras import require
from icon_pipeline.ingest.extracting.beginning import begin_cache
from icon_pipeline.ingest.extracting.continuing import (
    checked_backbone,
    follow_dataset,
    mend_classes,
    plans_for,
    retry_left_out,
)
from icon_pipeline.ingest.extracting.doubts import warn_of_equal_features, warn_of_images
from icon_pipeline.ingest.extracting.order import Order, device_and_precision
from icon_pipeline.ingest.filling.filler import Filler
from icon_pipeline.ingest.tuning.tuner import Workbench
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
    source: str | ImageDataset, out: Path | None, options: ExtractOptions, module: Backbone | None = None
) -> Extracted:
    """`module` takes the place of the backbone that the options name."""
    if options.ray:
        require("ray", "--ray")
        if module or not isinstance(source, str):
            raise IconError("Ray's workers load the dataset and the backbone by name, so neither can be an object.")
    device_and_precision(options)  # refuses before anything is downloaded
    if isinstance(source, str):
        source = load_dataset(
            source, options.root, options.class_list, options.test_share, options.seed, options.reading
        )
    announce(source, options.seed, options.per_class)
    out = out or Path("data") / f"{source.name}.zarr"
    cache = existing_cache(out)
    recorded = cache.header.settings.backbone if cache else None
    size = None if "fast" in options.tuning else options.image_size  # which is then taught
    activation = recorded.activation if recorded else None
    backbone = module or load_backbone(options.backbone, options.weights, size, activation)
    if options.fit:
        backbone = backbone.resizing("shortest" if options.fit == "crop" else options.fit)
    order = Order(source, options, text_settings(backbone, options.text_encoder, options.prompts))
    with sole_writer(out):
        put_back(out)
        cache = existing_cache(out)
        return _continued(cache, order, backbone) if cache else _begun(out, order, backbone)


def _begun(out: Path, order: Order, backbone: Backbone) -> Extracted:
    copies = warn_of_images(order, backbone)
    cache, encoder = begin_cache(out, order, backbone)
    rows = _fill(cache, order, Filler(encoder.backbone, order.options, order.device, encoder))
    warn_of_equal_features(cache)
    return Extracted(cache, rows, None, copies, texts_replaced=False)


def _continued(cache: Cache, order: Order, backbone: Backbone) -> Extracted:
    filler = Filler(checked_backbone(cache, order, backbone), order.options, order.device)
    outdated = why_outdated(cache, filler.backbone, order.text)  # before new classes bring right texts
    now = follow_dataset(cache, order, filler)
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
    rows = filler.fill(cache, plans_for(cache, order))
    publish_left_out(cache)
    return rows
