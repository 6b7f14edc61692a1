"""The backbone alone, and beside a busy process on every core: python sharing.py [PRECISION]

A fair share is half the rate, at the same processor time an image.
"""

import subprocess
import sys
import time

import numpy as np
import torch

from icon_pipeline.backbones import load_backbone
from icon_pipeline.config.extraction import DEFAULT_BACKBONE
from icon_pipeline.encoding.compiling import Network
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.environment.cores import cpu_count

BATCHES = 8


def measured(encoder, images, busy):
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        start, used = time.perf_counter(), time.process_time()
        encoder.in_batches(images)
        return len(images) / (time.perf_counter() - start), (time.process_time() - used) / len(images)
    finally:
        for other in others:
            other.kill()
            other.wait()


if __name__ == "__main__":
    backbone, precision = load_backbone(DEFAULT_BACKBONE), sys.argv[1] if sys.argv[1:] else "fp32"
    encoder = Encoder(backbone, torch.device("cpu"), precision, compiling="for another runtime")
    size = backbone.preprocessing.size
    images = list(
        np.random.default_rng(0).integers(256, size=(BATCHES * encoder.batch_size, size, size, 3), dtype="u1")
    )
    ways: dict[str, tuple[Network | None, bool]] = {
        "PyTorch, each core its own images": (None, True),
        "PyTorch, all cores on each product": (None, False),
    }
    if encoder.runtime:
        ways["a large job's runtime"] = encoder.runtime, True
    for way, (runtime, has_lanes) in ways.items():
        encoder.runtime, encoder._has_lanes = runtime, has_lanes
        encoder(images[: encoder.batch_size])
        (rate, cost), (shared_rate, shared_cost) = (measured(encoder, images, busy) for busy in (0, cpu_count()))
        print(
            f"{way}: {rate:.2f} images/s alone. Beside others, {shared_rate / rate:.2f} of that, "
            f"at {shared_cost / cost:.2f} times the processor time"
        )
