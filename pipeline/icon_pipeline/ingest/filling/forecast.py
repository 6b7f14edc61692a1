"""Early in a long extraction on a CPU: how long it will take, and what would shorten it."""

import time
from collections.abc import Callable

from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import decode
from icon_pipeline.encoding.precision import fastest_precision
from icon_pipeline.environment.extras import is_installed
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.filling.plans import Plan
from icon_pipeline.ingest.tuning.recipes.fast import GLANCE_IMAGES, SHARES_OF_THE_SIDE, usual_side

SECONDS_TIMED, LONG_SECONDS = 10, 600
FAST_PAYS_FROM_ROWS = 5_000

Advance = Callable[[int], None]


def with_forecast(advance: Advance, rows: int, encoder: Encoder, train: Plan | None) -> Advance:
    """`advance`, which also speaks once, as soon as the rate is known. The first batch warms up, and is not timed.

    `train` is None where so much is done that beginning again with other flags would not pay.
    """
    batches: list[tuple[float, int]] | None = []

    def watched(count: int) -> None:
        nonlocal batches
        advance(count)
        if batches is None:
            return
        batches.append((time.monotonic(), count))
        if (seconds := batches[-1][0] - batches[0][0]) > SECONDS_TIMED:
            timed, batches = sum(count for _, count in batches[1:]), None
            if (whole := rows * seconds / timed) > LONG_SECONDS:
                note(f"This will take about {_in_words(whole)}. If it is stopped, the same command resumes it.")
                if train:
                    flags = " or ".join(_shortcuts(rows, encoder, train.split))
                    note(f"To shorten it, begin again in another --out with {flags}.")

    return watched


def _shortcuts(rows: int, encoder: Encoder, split: ImageSplit) -> list[str]:
    backbone, found = encoder.backbone, []
    if backbone.vit and encoder.precision != "int8":
        if (fastest := fastest_precision(encoder.device)) != encoder.precision and fastest != "fp32":
            found.append(f"--precision {fastest} (faster on this processor)")
        if not is_installed("onnx"):
            found.append("--precision int8 (it needs the 'onnx' extra, and is faster on most processors)")
    if backbone.vit and backbone.preprocessing.size == backbone.own_size and rows >= FAST_PAYS_FROM_ROWS:
        spread = split.images[:: max(1, len(split.images) // GLANCE_IMAGES)]
        readable = [image for image in spread if not isinstance(decode(image, backbone.preprocessing), str)]
        if readable and usual_side(readable) <= SHARES_OF_THE_SIDE[0] * backbone.own_size:
            found.append("--fast (which suits images as small as these)")
    return found or ["--per-class N (for a first look at fewer images)"]


def _in_words(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{seconds / 60:.0f} minutes"
