"""Chunks of images through an encoder, with decoding running ahead in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.datasets.images import RawImage
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import Pixels, decode
from icon_pipeline.encoding.views import View
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.schema.chunks import Chunk, unstorable_rows
from icon_pipeline.schema.features import Preprocessing


@dataclass(frozen=True)
class Job:
    """The images of one chunk."""

    table: str
    index: int
    images: Sequence[RawImage]
    views: Sequence[View] | None = None


def encode_jobs(
    jobs: Iterable[Job], encoder: Encoder, dimensions: int, advance: Callable[[int], None] = lambda count: None
) -> Iterator[Chunk]:
    """A batch never spans two chunks, so a chunk comes out the same whenever and wherever it is made."""
    jobs, ahead = tee(jobs)
    decoded = _decode_ahead(ahead, encoder.backbone.preprocessing, depth=2 * (encoder.batch_size + cpu_count()))
    under_way = None
    for job in jobs:
        queued = _Queued(job, encoder, decoded, advance)
        if under_way:
            yield under_way.chunk(dimensions)
        # A GPU gets its next chunk before this one is waited for.
        under_way = queued if queued.copied else None
        if not under_way:
            yield queued.chunk(dimensions)
    if under_way:
        yield under_way.chunk(dimensions)


class _Queued:
    """A chunk's work, and the copy of its features to the host, handed to the device."""

    def __init__(
        self, job: Job, encoder: Encoder, decoded: Iterator[Pixels | str], advance: Callable[[int], None]
    ) -> None:
        self.job, self.left_out, batches = job, dict[int, str](), []
        for start in range(0, len(job.images), encoder.batch_size):
            results = list(islice(decoded, min(encoder.batch_size, len(job.images) - start)))
            self.left_out |= {row: why for row, why in enumerate(results, start) if isinstance(why, str)}
            if pixels := [result for result in results if not isinstance(result, str)]:
                batches.append(encoder(pixels))
            advance(len(results))
        self.values = torch.cat(batches).to("cpu", non_blocking=True) if batches else None
        self.copied = _mark_in_the_queue(encoder.device)

    def chunk(self, dimensions: int) -> Chunk:
        job, features = self.job, np.full((len(self.job.images), dimensions), np.nan, dtype=np.float16)
        if self.copied:
            self.copied.synchronize()
        if self.values is not None:
            if faults := unstorable_rows(self.values.numpy()):
                raise IconError(
                    f"A feature in chunk {job.index} of {job.table} {faults[min(faults)].split(';')[0]}. "
                    "Check the weights, or use --precision fp32."
                )
            features[np.delete(np.arange(len(features)), list(self.left_out))] = self.values.numpy()
        return Chunk(job.table, job.index, features, self.left_out)


def _mark_in_the_queue(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _decode_ahead(jobs: Iterable[Job], preprocessing: Preprocessing, depth: int) -> Iterator[Pixels | str]:
    """One thread for each core: the decoders and the resize let go of the interpreter's lock."""
    pool = ThreadPoolExecutor(cpu_count())
    waiting: deque[Future[Pixels | str]] = deque()
    try:
        for job in jobs:
            for position, image in enumerate(job.images):
                waiting.append(pool.submit(decode, image, preprocessing, job.views[position] if job.views else None))
                if len(waiting) > depth:
                    yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
