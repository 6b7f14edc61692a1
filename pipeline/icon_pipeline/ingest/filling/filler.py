"""Encoding the chunks that a cache's tables still lack, here or on Ray."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from icon_core.errors import IconError, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.table import Table
from icon_pipeline.cache.writer import prepare_table
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.encoding.compiling import when_to_compile
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.devices import device_name
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.ingest.filling.forecast import with_forecast
from icon_pipeline.ingest.filling.plans import Plan
from icon_pipeline.ingest.filling.ray_workers import write_with_ray
from icon_pipeline.schema.chunks import Chunk

SHARE_LEFT_AT_THE_START = 0.9


@dataclass
class Filler:
    backbone: Backbone
    options: ExtractOptions
    device: torch.device
    encoder: Encoder | None = None  # built when it is first needed

    def fill(self, cache: Cache, plans: Mapping[str, Plan]) -> int:
        """Creates or mends the tables, and returns how many rows it had to encode."""
        options, chunk_rows = self.options, cache.table("train").chunk_rows
        pending = {name: prepare_table(cache, name, plan.layout, chunk_rows) for name, plan in plans.items()}
        tables = {name: cache.table(name) for name in plans}
        for name in plans if options.strict else ():
            done = {row: why for row, why in tables[name].left_out().items() if row // chunk_rows not in pending[name]}
            _report_unreadable(plans[name], done, strict=True)
        spans = [(name, chunk, tables[name].span(chunk)) for name in plans for chunk in pending[name]]
        rows: int = sum(span.stop - span.start for _, _, span in spans)
        if not rows:
            return 0
        jobs = (plans[name].job(name, chunk, span) for name, chunk, span in spans)
        total = sum(table.rows for table in tables.values())
        with progress("Extracting", total, "images", total - rows) as advance:
            if options.ray:
                written = write_with_ray(jobs, cache, options, rows, advance)
            else:
                encoder = self._encoder_for(cache, rows)
                if encoder.device.type == "cpu":
                    has_just_begun = rows >= SHARE_LEFT_AT_THE_START * sum(
                        cache.table(name).rows for name in cache.splits
                    )
                    advance = with_forecast(advance, rows, encoder, plans.get("train") if has_just_begun else None)
                written = _write_here(jobs, encoder, tables, cache.dimensions, advance)
            for stored in written:
                by_row = {stored.index * chunk_rows + position: why for position, why in stored.left_out.items()}
                _report_unreadable(plans[stored.table], by_row, options.strict)
        return rows

    def _encoder_for(self, cache: Cache, rows: int) -> Encoder:
        if self.encoder is None:
            when = when_to_compile(self.options.compile, self.device, rows)
            self.encoder = Encoder.continuing(cache.feature_source, self.backbone, self.device, when)
            note(f"Running {self.backbone.spec} in {self.encoder.precision} on {device_name(self.encoder.device)}.")
        # The batch size of another precision was chosen for another kind of device.
        recorded = cache.header.batch_size if self.encoder.precision == cache.header.settings.precision else None
        self.encoder.batch_size = self.options.batch_size or recorded or self.encoder.batch_size
        return self.encoder


def _write_here(
    jobs: Iterable[Job], encoder: Encoder, tables: dict[str, Table], dimensions: int, advance: Callable[[int], None]
) -> Iterator[Chunk]:
    """Each chunk is written by a thread while the next one is encoded."""
    with ThreadPoolExecutor(1) as writer:
        writing = None
        for chunk in encode_jobs(jobs, encoder, dimensions, advance):
            if writing:
                writing.result()
            # Reported first, so that under --strict a chunk with a bad image is never stored.
            yield chunk
            writing = writer.submit(tables[chunk.table].write_chunk, chunk)
        if writing:
            writing.result()


def _report_unreadable(plan: Plan, reasons: dict[int, str], strict: bool) -> None:
    if "source_row" in plan.layout.columns:  # a view of an image that its split has named
        return
    lines = [f"{plan.split.ids[row]} ({reason})" for row, reason in reasons.items()]
    if lines and strict:
        raise IconError(f"Cannot read {some(lines, 3)}. Drop --strict to go on, or mend them.")
    for line in lines:
        note(f"Left out {line}.")
