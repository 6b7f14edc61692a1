"""A new cache: the backbone is tuned and checked, and the empty tables are written."""

from pathlib import Path

import torch

from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.inner import inner_blocks
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.writer import create_cache, update_columns
from icon_pipeline.encoding import fidelity
from icon_pipeline.encoding.compiling import when_to_compile
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.precision import fastest_precision
from icon_pipeline.environment.devices import device_name
from icon_pipeline.environment.extras import is_installed
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.extracting.order import Order
from icon_pipeline.ingest.tuning.applying import TuningJob, tune
from icon_pipeline.ingest.tuning.tuner import Tuner, Workbench
from icon_pipeline.ingest.updating.texts import new_class_columns
from icon_pipeline.schema.caches import CacheHeader
from icon_pipeline.schema.features import Fidelity
from icon_pipeline.storage.digests import digest

QUANTISE_FROM_ROWS = 2_000


def begin_cache(out: Path, order: Order, backbone: Backbone) -> tuple[Cache, Encoder]:
    options, train, precision = order.options, order.dataset.examples, _precision_to_try(order)
    note(f"Running {backbone.spec} in {precision} on {device_name(order.device)}.")
    inner = inner_blocks(backbone) if options.inner else ()  # which refuses before the long work
    classes = new_class_columns(backbone, order.text, order.dataset.class_names)
    tuned = _tuned(backbone, order, classes, precision, out)
    encoder, to_fp32 = _checked_encoder(tuned.joining(inner), order, precision)
    jpeg_fidelity = None
    if options.precision != "fp32" or options.min_fidelity is not None:
        jpeg_fidelity = fidelity.reduce_jpegs_if_faithful(encoder, train, options.min_fidelity)
    header = CacheHeader(
        settings=order.settings(encoder.backbone, encoder.precision),
        classes=len(order.dataset.class_names),
        weights_file=str(backbone.weights) if backbone.weights else None,
        exemplars=order.dataset.exemplars,
        tuning=options.tuning,
        teaching=tuned.teaching,
        adaptation=order.first_task.record if order.first_task else None,
        own_size_fidelity=fidelity.own_size_fidelity(encoder.backbone, train, order.device),
        fidelity=to_fp32,
        jpeg_fidelity=jpeg_fidelity,
        dimensions=encoder(fidelity.sample_pixels(train, encoder.backbone, 1)).shape[1],
        inner_dimensions=encoder.backbone.inner_dimensions,
        batch_size=options.batch_size or min(encoder.batch_size, options.chunk_size),
    )
    columns = {**classes, **update_columns(tuned.update)}
    layouts = {name: order.plans[name].layout for name in order.dataset.splits}
    return create_cache(out, order.with_its_dataset(header, out), columns, layouts, options.chunk_size), encoder


def _precision_to_try(order: Order) -> str:
    options = order.options
    # With Ray this processor says nothing of the workers', and int8 would keep them off their GPUs.
    if "fast" not in options.tuning or options.precision != "auto" or order.rows < QUANTISE_FROM_ROWS or options.ray:
        return order.precision
    if order.device.type == "cpu" and not is_installed("onnx"):
        note("With the 'onnx' extra, --fast could use int8, which doubles the speed of many processors.")
    return fastest_precision(order.device)


def _tuned(backbone: Backbone, order: Order, classes: Columns, precision: str, out: Path) -> Backbone:
    options, first_task = order.options, order.first_task
    texts = None
    if order.text and order.text.aligned and "text_embeddings" in classes:
        texts = torch.from_numpy(classes["text_embeddings"])
    asked = options.tuning, options.seed, order.rows, repr(first_task and first_task.record)
    workbench = Workbench(
        out, digest(order.settings(backbone, precision).as_json(), asked, order.dataset.examples.contents)
    )
    job = TuningJob(order.dataset.examples, texts, order.rows, options, Tuner(order.device, precision, workbench))
    return tune(backbone, job, first_task)


def _checked_encoder(backbone: Backbone, order: Order, precision: str) -> tuple[Encoder, Fidelity | None]:
    options = order.options
    when = "never" if options.ray else when_to_compile(options.compile, order.device, order.rows)
    encoder = Encoder(backbone, order.device, precision, options.merge_tokens, when)
    try:
        return encoder, fidelity.checked_fidelity(encoder, order.dataset.examples, options.min_fidelity)
    except fidelity.Unfaithful:
        if precision == order.precision:
            raise
    note(f"{precision} changes this backbone's features too much, so it runs in {order.precision}.")
    return _checked_encoder(backbone, order, order.precision)
