"""What `--inner` adds to the backbone's time: python inner_cost.py [SPEC]"""

import sys
import time

import numpy as np
import torch

from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.options import DEFAULT_BACKBONE

ROUNDS = 20

if __name__ == "__main__":
    backbone = load_backbone(sys.argv[1] if sys.argv[1:] else DEFAULT_BACKBONE)
    size = backbone.preprocessing.size
    images = list(np.random.default_rng(0).integers(256, size=(1, size, size, 3), dtype=np.uint8))
    for precision in ("fp32", "int8"):
        both = backbone, backbone.with_inner_part()
        encoders, seconds = [Encoder(one, torch.device("cpu"), precision) for one in both], []
        for encoder in encoders * ROUNDS:
            start = time.process_time()
            encoder(images)
            seconds.append(time.process_time() - start)
        print(f"{precision}: {np.median(np.divide(seconds[1::2], seconds[::2])):.3f} times the time without it")
