"""`icon extract`: from a dataset to a finished cache."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from icon_core.errors import IconError, some
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes, text_settings
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.table import Table
from icon_pipeline.cache.writer import (
    class_columns,
    create_cache,
    existing_cache,
    prepare_table,
    publish_left_out,
    require_same,
    update_columns,
)
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.encoding.encoder import Compiling, Encoder
from icon_pipeline.encoding.precision import FLOATING, choose_precision, fastest_precision
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.devices import choose_device, device_name
from icon_pipeline.environment.extras import require
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.ingest.calibration import Unfaithful, checked_fidelity, own_size_fidelity, sample_pixels
from icon_pipeline.ingest.first_task import first_task
from icon_pipeline.ingest.plans import Plan, split_plans, view_plans
from icon_pipeline.ingest.preparing import Preparation
from icon_pipeline.ingest.ray_workers import write_with_ray
from icon_pipeline.ingest.tuning import Tuner, Workbench
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, DatasetIdentity
from icon_pipeline.schema.features import Fidelity
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.ownership import sole_writer

COMPILE_FROM_ROWS = 500_000
QUANTISE_FROM_ROWS = 2_000

Written = tuple[str, int, dict[int, str]]
"""A table, a chunk of it that is now stored, and the rows of that chunk left out."""


@dataclass(frozen=True)
class Extracted:
    cache: Cache
    rows_written: int


def extract_features(dataset_name: str, out: Path | None, options: ExtractOptions) -> Extracted:
    if options.ray:
        require("ray", "--ray")
    choose_precision(options.precision, choose_device(options.device))  # refuses before anything is downloaded
    dataset = load_dataset(dataset_name, options.root, options.class_list, options.test_share, options.seed)
    out = out or Path("data") / f"{dataset.name}.zarr"
    cache = existing_cache(out)
    recorded = cache.header.settings.backbone if cache else None
    size = None if options.fast else options.image_size
    backbone = load_backbone(options.backbone, options.weights, size, recorded.activation if recorded else None)
    return Extraction(dataset, backbone, options).fill(out)


class Extraction:
    """One command's work. With `--fast`, the backbone is given at its own size."""

    def __init__(self, dataset: ImageDataset, backbone: Backbone, options: ExtractOptions) -> None:
        self.dataset = dataset.first(options.per_class) if options.per_class else dataset
        self.backbone, self.options, self.device = backbone, options, choose_device(options.device)
        self.first_task = first_task(self.dataset, options) if options.adapts else None
        self.preparation = Preparation(options, self.first_task)
        self.plans = split_plans(self.dataset, self.first_task) | dict(view_plans(self.dataset, options))
        self.rows = sum(len(plan.layout.columns["labels"]) for plan in self.plans.values())
        self.settings = CacheSettings(
            dataset=DatasetIdentity(fingerprint=self.dataset.fingerprint(), per_class=options.per_class),
            backbone=backbone.identity,
            precision=choose_precision(options.precision, self.device),
            merge_tokens=options.merge_tokens,
            text=text_settings(backbone, options.text_encoder, options.prompts),
        )

    def fill(self, out: Path) -> Extracted:
        """Creates, resumes, repairs or extends the cache at `out`."""
        with sole_writer(out):
            encoder = None
            if cache := existing_cache(out):
                self._take_up(cache)
            else:
                cache, encoder = self._begin(out)
            Workbench(out).clear()
            rows_written = self._write_pending(cache, encoder)
            publish_left_out(cache)
        return Extracted(cache, rows_written)

    def _begin(self, out: Path) -> tuple[Cache, Encoder]:
        options, train, precision = self.options, self.dataset.train, self.settings.precision
        # With Ray this processor says nothing of the workers', and int8 would keep them off their GPUs.
        if options.fast and options.precision == "auto" and self.rows >= QUANTISE_FROM_ROWS and not options.ray:
            precision = fastest_precision(self.device)
        self._announce(precision, self.device)
        classes, adaptation = self._class_columns(), self.first_task.record if self.first_task else None
        aligned = self.settings.text and self.settings.text.aligned
        texts = torch.from_numpy(classes["text_embeddings"]) if aligned else None
        key = digest(self.settings.as_json(), precision, options.seed, self.rows, options.fast, repr(adaptation))
        tuner = Tuner(self.device, precision, Workbench(out, key))
        self.backbone, teaching = self.preparation.tune(self.backbone, train, texts, self.rows, tuner)
        encoder, fidelity = self._checked_encoder(precision)
        (image,) = sample_pixels(train, self.backbone, 1)
        header = CacheHeader(
            settings=self.settings.changed(backbone=self.backbone.identity, precision=encoder.precision),
            classes=len(self.dataset.class_names),
            weights_file=str(self.backbone.weights) if self.backbone.weights else None,
            exemplars=self.dataset.exemplars,
            teaching=teaching,
            adaptation=adaptation,
            own_size_fidelity=own_size_fidelity(self.backbone, train, self.device),
            fidelity=fidelity,
            dimensions=encoder([image]).shape[1],
            batch_size=options.batch_size or min(encoder.fastest_batch_size(image, self.rows), options.chunk_size),
        )
        layouts = {name: self.plans[name].layout for name in SPLITS}
        columns = {**classes, **update_columns(self.backbone.update)}
        return create_cache(out, header, columns, layouts, options.chunk_size), encoder

    def _checked_encoder(self, precision: str) -> tuple[Encoder, Fidelity | None]:
        compiling = "never" if self.options.ray else self._compiling(self.rows)
        encoder = Encoder(self.backbone, self.device, precision, self.options.merge_tokens, compiling)
        try:
            return encoder, checked_fidelity(encoder, self.dataset.train, self.options.min_fidelity)
        except Unfaithful:
            if precision == self.settings.precision:
                raise
        note(f"{precision} changes this backbone's features too much, so it runs in {self.settings.precision}.")
        return self._checked_encoder(self.settings.precision)

    def _take_up(self, cache: Cache) -> None:
        """Checks that the cache is the one that is asked for, and takes from it what the first command chose."""
        options, stored = self.options, cache.header.settings
        self.backbone = self.preparation.recover(self.backbone, cache)
        wanted_settings = self.settings.changed(backbone=self.backbone.identity)
        if options.precision == "auto" and (stored.precision in FLOATING or options.fast):
            wanted_settings = wanted_settings.changed(precision=stored.precision)
        require_same(cache, wanted_settings)
        if cache.damaged_columns():
            cache.repair_columns(self._class_columns())

    def _write_pending(self, cache: Cache, encoder: Encoder | None) -> int:
        options, plans, chunk_rows = self.options, self.plans, cache.table("train").chunk_rows
        pending = {name: prepare_table(cache, name, plan.layout, chunk_rows) for name, plan in plans.items()}
        tables = {name: cache.table(name) for name in plans}
        for name in SPLITS if options.strict else ():
            done = {row: why for row, why in tables[name].left_out().items() if row // chunk_rows not in pending[name]}
            _report_unreadable(plans[name], done, strict=True)
        spans = [(name, chunk, tables[name].span(chunk)) for name in plans for chunk in pending[name]]
        rows: int = sum(span.stop - span.start for _, _, span in spans)
        if not rows:
            return 0
        jobs = (plans[name].job(name, chunk, span) for name, chunk, span in spans)
        with progress("Extracting", self.rows, "images", self.rows - rows) as advance:
            if options.ray:
                written = write_with_ray(jobs, cache, options, self._compiling(rows), advance)
            else:
                written = _write_here(jobs, self._encoder_for(cache, rows, encoder), tables, advance)
            for name, chunk, left_out in written:
                if name in SPLITS:
                    by_row = {chunk * chunk_rows + position: why for position, why in left_out.items()}
                    _report_unreadable(plans[name], by_row, options.strict)
        return rows

    def _encoder_for(self, cache: Cache, rows: int, encoder: Encoder | None) -> Encoder:
        if encoder is None:
            encoder = Encoder.continuing(cache.feature_source, self.backbone, self.device, self._compiling(rows))
            self._announce(encoder.precision, encoder.device)
        # A batch size that was tuned for another precision was tuned on another kind of device.
        recorded = cache.header.batch_size if encoder.precision == cache.header.settings.precision else None
        encoder.batch_size = self.options.batch_size or recorded or encoder.batch_size
        return encoder

    def _compiling(self, rows: int) -> Compiling:
        if self.options.compile is not None:
            return "always" if self.options.compile else "never"
        return "if possible" if self.device.type == "cuda" and rows >= COMPILE_FROM_ROWS else "never"

    def _class_columns(self) -> Columns:
        text = self.settings.text
        embeddings = embed_classes(self.backbone, text, self.dataset.prompt_names) if text else None
        return class_columns(self.dataset.class_names, embeddings)

    def _announce(self, precision: str, device: torch.device) -> None:
        note(f"Running {self.backbone.spec} in {precision} on {device_name(device)}.")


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
