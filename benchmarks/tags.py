"""Each method for tags, with all labels and in four tasks that each know only their own: python tags.py CACHE"""

import sys
import tempfile
from itertools import product

import numpy as np

from icon_core.methods.tags import TAG_METHODS
from icon_pipeline import run_scenario

SEEDS = range(1993, 1998)
SCORES = ("last_map", "class_f1", "overall_f1", "calibration_error")

if __name__ == "__main__":
    for method, tasks in product(TAG_METHODS, (1, 4)):
        with tempfile.TemporaryDirectory() as runs:
            found = [
                run_scenario(sys.argv[1], out=f"{runs}/{seed}", method=method, tasks=tasks, seed=seed)
                for seed in SEEDS[: 1 if tasks == 1 else None]
            ]
        scores = {key: [one[key] for one in found] for key in SCORES}
        said = ", ".join(f"{key} {np.mean(own):.1f} ± {np.std(own):.1f}" for key, own in scores.items())
        print(f"{method} in {tasks}: {said}", flush=True)
