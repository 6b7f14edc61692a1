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
from icon_pipeline.environment.devices import cpu_count
from icon_pipeline.schema.chunks import Chunk, unstorable_rows
from icon_pipeline.schema.features import Preprocessing

MOST_DECODERS = 16


@dataclass(frozen=True)
class Job:
    """The images of one chunk."""

    table: str
    index: int
    images: Sequence[RawImage]
    views: Sequence[View] | None = None


def encode_jobs(
    jobs: Iterable[Job],
    encoder: Encoder,
    dimensions: int,
    advance: Callable[[int], None] = lambda count: None,
) -> Iterator[Chunk]:
    """A batch never spans two chunks, so a chunk comes out the same whenever and wherever it is made."""
    jobs, ahead = tee(jobs)
    decoded = _decode_ahead(ahead, encoder.backbone.preprocessing, depth=2 * encoder.batch_size + MOST_DECODERS)
    for job in jobs:
        left_out, kept, batches = {}, [], []
        for start in range(0, len(job.images), encoder.batch_size):
            count, pixels = min(encoder.batch_size, len(job.images) - start), []
            for position, result in enumerate(islice(decoded, count), start):
                if isinstance(result, str):
                    left_out[position] = result
                else:
                    kept.append(position)
                    pixels.append(result)
            if pixels:
                batches.append(encoder(pixels))
            advance(count)
        features = np.full((len(job.images), dimensions), np.nan, dtype=np.float16)
        if batches:
            values = torch.cat(batches).cpu().numpy()
            if faults := unstorable_rows(values):
                fault = faults[min(faults)]
                raise IconError(
                    f"A feature in chunk {job.index} of {job.table} {fault.split(';')[0]}. "
                    "Check the weights, or use --precision fp32."
                )
            features[kept] = values
        yield Chunk(job.table, job.index, features, left_out)


def _decode_ahead(jobs: Iterable[Job], preprocessing: Preprocessing, depth: int) -> Iterator[Pixels | str]:
    pool = ThreadPoolExecutor(min(cpu_count(), MOST_DECODERS))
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
