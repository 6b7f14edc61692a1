"""A 20-trial `icon sweep` against one default `icon train`: python sweep_cost.py CACHE

The cache's features go through a fixed random map to 512 dimensions, which is CLIP's width.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from common import run_icon
from icon_pipeline import open_cache

if __name__ == "__main__":
    cache = open_cache(sys.argv[1])
    widen = np.random.default_rng(0).standard_normal((cache.dimensions, 512), "f4") / cache.dimensions**0.5
    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        rows = cache.load(split)
        arrays |= {f"{split}/features": rows.features.astype("f4") @ widen, f"{split}/labels": rows.labels}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "wide.npz"), **arrays)
        run_icon("import", "wide.npz", "--out", "cache", folder=folder)
        train, _, _ = run_icon("train", "--cache", "cache", folder=folder)
        sweep, _, table = run_icon("sweep", "--cache", "cache", "--trials", 20, folder=folder)
    print(f"{table}\nOne run {train:.0f} s, the sweep {sweep:.0f} s: {sweep / train:.1f} runs.")
