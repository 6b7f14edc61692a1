"""Chunks of images through an encoder, with decoding running ahead in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Preprocessing
from icon_pipeline.cache.importing import unstorable_rows
from icon_pipeline.cache.table import Chunk
from icon_pipeline.datasets.images import ImageSource, UnreadableImage, flatten, read_image
from icon_pipeline.devices import cpu_count
from icon_pipeline.extraction.encoder import Encoder, Pixels
from icon_pipeline.extraction.shifts import Shift

MOST_DECODERS = 16


@dataclass(frozen=True)
class Job:
    """The images of one chunk."""

    table: str
    index: int
    images: Sequence[ImageSource]
    shifts: Sequence[Shift] | None = None


def decode(source: ImageSource, preprocessing: Preprocessing, shift: Shift | None = None) -> Pixels | str:
    """The backbone's input, or why there is none."""
    try:
        image = read_image(source)
    except UnreadableImage as error:
        return str(error)
    return np.asarray(shift.apply(image, preprocessing.fit) if shift else preprocessing.fit(flatten(image)))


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
            for fault in unstorable_rows(values).values():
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
                waiting.append(pool.submit(decode, image, preprocessing, job.shifts[position] if job.shifts else None))
                if len(waiting) > depth:
                    yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
