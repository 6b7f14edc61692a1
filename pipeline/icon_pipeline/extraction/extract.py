"""`icon extract`: from a dataset to a finished cache."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from icon_core.errors import IconError, some
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes, text_settings
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.table import Columns, Table
from icon_pipeline.cache.writer import (
    class_columns,
    create_cache,
    existing_cache,
    prepare_table,
    publish_left_out,
    require_same,
)
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.devices import choose_device
from icon_pipeline.extraction.encoder import Encoder, Pixels, choose_precision
from icon_pipeline.extraction.options import ExtractOptions
from icon_pipeline.extraction.plans import Plan, split_plans, view_plans
from icon_pipeline.extraction.streaming import Job, decode, encode_jobs
from icon_pipeline.extras import require
from icon_pipeline.files import Json, sole_writer
from icon_pipeline.progress import note, progress

FIDELITY_IMAGES = 16
MIN_FIDELITY, MIN_FIDELITY_MERGED = 0.98, 0.90
COMPILE_FROM_ROWS = 500_000

Written = tuple[str, int, dict[int, str]]
"""A table, a chunk of it that is now stored, and the rows of that chunk left out."""


@dataclass(frozen=True)
class Extraction:
    cache: Cache
    rows_written: int


def extract_features(dataset_name: str, out: Path | None, options: ExtractOptions) -> Extraction:
    if options.ray:
        require("ray", "--ray")
    choose_precision(options.precision, choose_device(options.device))
    dataset = load_dataset(dataset_name, options.root, options.class_list, options.test_share, options.seed)
    out = out or Path("data") / f"{dataset.name}.zarr"
    existing_cache(out)
    return fill_cache(dataset, load_backbone(options.backbone, options.weights, options.image_size), out, options)


def fill_cache(dataset: ImageDataset, backbone: Backbone, out: Path, options: ExtractOptions) -> Extraction:
    """Creates, resumes, repairs or extends the cache at `out`."""
    dataset = dataset.first(options.per_class) if options.per_class else dataset
    plans = split_plans(dataset)
    plans.update(
        view_plans(
            dataset,
            options.views,
            options.shifts,
            options.view_per_class,
            options.shift_per_class,
            options.seed,
        )
    )
    with sole_writer(out):
        cache, encoder = existing_cache(out), None
        settings = _settings(dataset, backbone, options, cache)
        if cache is None:
            rows = sum(len(plan.layout.columns["labels"]) for plan in plans.values())
            encoder = _encoder(backbone, settings, options, rows)
            attributes = {
                "settings": settings,
                "exemplars": dataset.exemplars,
                "weights_file": backbone.weights and str(backbone.weights),
                **_calibrate(encoder, dataset, options, rows),
            }
            layouts = {name: plans[name].layout for name in SPLITS}
            cache = create_cache(out, attributes, _classes(dataset, backbone, settings), layouts, options.chunk_size)
        require_same(out, cache.settings, settings)
        if cache.damaged_columns():
            cache.repair_columns(_classes(dataset, backbone, settings))

        chunk_rows = cache.table("train").chunk_rows
        pending = {name: prepare_table(cache, name, plan.layout, chunk_rows) for name, plan in plans.items()}
        tables = {name: cache.table(name) for name in plans}
        spans = [(name, chunk, tables[name].span(chunk)) for name in plans for chunk in pending[name]]
        rows = sum(span.stop - span.start for _, _, span in spans)
        if options.strict:
            for name in SPLITS:
                done = {
                    row: why for row, why in tables[name].left_out().items() if row // chunk_rows not in pending[name]
                }
                _report_unreadable(plans[name], done, strict=True)
        if spans:
            jobs = (plans[name].job(name, chunk, span) for name, chunk, span in spans)
            total = sum(table.rows for table in tables.values())
            with progress("Extracting", total, "images", total - rows) as advance:
                if options.ray:
                    from icon_pipeline.extraction.ray_workers import write_with_ray

                    written = write_with_ray(jobs, cache, options, _compiles(options, rows), advance)
                else:
                    encoder = encoder or _encoder(backbone, settings, options, rows)
                    encoder.batch_size = options.batch_size or cache.attributes["batch_size"]
                    written = _write_here(jobs, encoder, tables, advance)
                for name, chunk, left_out in written:
                    if name in SPLITS:
                        by_row = {chunk * chunk_rows + position: why for position, why in left_out.items()}
                        _report_unreadable(plans[name], by_row, options.strict)
        publish_left_out(cache)
    return Extraction(cache, rows)


def _settings(dataset: ImageDataset, backbone: Backbone, options: ExtractOptions, cache: Cache | None) -> Json:
    precision = choose_precision(options.precision, choose_device(options.device))
    if cache and options.precision == "auto" and cache.settings["precision"] in ("fp32", "fp16", "bf16"):
        precision = cache.settings["precision"]  # another machine goes on as the first began
    return {
        "dataset": {"fingerprint": dataset.fingerprint(), "per_class": options.per_class},
        "backbone": backbone.identity,
        "precision": precision,
        "merge_tokens": options.merge_tokens,
        "text": text_settings(backbone, options.text_encoder, options.prompts),
    }


def _classes(dataset: ImageDataset, backbone: Backbone, settings: Json) -> Columns:
    texts = embed_classes(backbone, settings["text"], dataset.prompt_names) if settings["text"] else None
    return class_columns(dataset.class_names, texts)


def _compiles(options: ExtractOptions, rows: int) -> bool:
    if options.compile is not None:
        return options.compile
    return choose_device(options.device).type == "cuda" and rows >= COMPILE_FROM_ROWS


def _encoder(backbone: Backbone, settings: Json, options: ExtractOptions, rows: int) -> Encoder:
    compiled = _compiles(options, rows) and not options.ray
    return Encoder(backbone, choose_device(options.device), settings["precision"], options.merge_tokens, compiled)


def _calibrate(encoder: Encoder, dataset: ImageDataset, options: ExtractOptions, rows: int) -> Json:
    """Tries the encoder on a sample before anything is written: its width, fidelity and batch size."""
    sample = _sample(dataset, encoder.backbone, 1 if encoder.is_exact else FIDELITY_IMAGES)
    fidelity = None if encoder.is_exact else encoder.fidelity(sample)
    least = options.min_fidelity
    if least is None:
        least = MIN_FIDELITY_MERGED if options.merge_tokens else MIN_FIDELITY
    if fidelity and fidelity["mean_cosine"] < least:
        remedy = "Merge fewer tokens" if options.merge_tokens else "Use --precision fp32"
        raise IconError(
            f"These {encoder.precision} features have a mean cosine of {fidelity['mean_cosine']:.4f} to the exact "
            f"ones, which is under {least}. {remedy}, or accept that with --min-fidelity."
        )
    return {
        "fidelity": fidelity,
        "dimensions": encoder(sample[:1]).shape[1],
        "batch_size": options.batch_size or min(encoder.fastest_batch_size(sample[0], rows), options.chunk_size),
    }


def _sample(dataset: ImageDataset, backbone: Backbone, count: int) -> list[Pixels]:
    images = dataset.train.images
    results = (decode(images[row], backbone.preprocessing) for row in np.random.default_rng(0).permutation(len(images)))
    sample = list(islice((result for result in results if not isinstance(result, str)), count))
    if not sample:
        raise IconError(
            f"No training image can be read. {dataset.train.ids[0]}: {decode(images[0], backbone.preprocessing)}."
        )
    return sample


def _write_here(
    jobs: Iterable[Job], encoder: Encoder, tables: dict[str, Table], advance: Callable[[int], None]
) -> Iterator[Written]:
    """Each chunk is written by a thread while the next one is encoded."""
    with ThreadPoolExecutor(1) as writer:
        writing = None
        for chunk in encode_jobs(jobs, encoder, tables["train"].dimensions, advance):
            if writing:
                writing.result()
            # Reported first, so that under --strict a chunk with a bad image is never stored.
            yield chunk.table, chunk.index, chunk.left_out
            writing = writer.submit(tables[chunk.table].write_chunk, chunk)
        if writing:
            writing.result()


def _report_unreadable(plan: Plan, reasons: dict[int, str], strict: bool) -> None:
    lines = [f"{plan.split.ids[row]} ({reason})" for row, reason in reasons.items()]
    if lines and strict:
        raise IconError(f"Cannot read {some(lines, 3)}. Drop --strict to go on, or mend them and begin a new cache.")
    for line in lines:
        note(f"Left out {line}.")
