"""Time and peak memory of default `icon train` on generated features.

Each case is ROWS:CLASSES:TASKS:DIMENSIONS, and has 2,000 test rows. Flags such as --set=epochs=1 go on to icon train.
"""

import json
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from common import run_icon

CASES = [f"{case}:512" for case in ("50000:100:10", "500000:1000:10", "500000:1000:100", "1300000:1000:10")]
CASES += ["20:4:1:8192"]
TEST_ROWS, BLOCK = 2_000, 50_000


def write_features(path, rows, classes, dimensions):
    random = np.random.default_rng(0)
    centres = 0.25 * random.standard_normal((classes, dimensions), dtype=np.float32)
    with h5py.File(path, "w") as file:
        for split, count in (("train", rows), ("test", TEST_ROWS)):
            file[f"{split}/labels"] = labels = np.arange(count) % classes
            features = file.create_dataset(f"{split}/features", (count, dimensions), "f2")
            for start in range(0, count, BLOCK):
                block = centres[labels[start : start + BLOCK]]
                features[start : start + BLOCK] = (block + random.standard_normal(block.shape, "f4")).astype("f2")


def measured(case, *flags):
    """Prints the case's figures, and returns its seconds of training."""
    rows, classes, tasks, dimensions = map(int, case.split(":"))
    with tempfile.TemporaryDirectory() as folder:
        write_features(Path(folder, "features.h5"), rows, classes, dimensions)
        run_icon("import", "features.h5", "--out", "cache", folder=folder)
        seconds, megabytes, output = run_icon(
            "train", "--cache", "cache", "--tasks", tasks, "--json", *flags, folder=folder
        )
    results = json.loads(output)
    print(
        f"{rows:9,} rows {classes:6,} classes {tasks:3} tasks {dimensions:4} wide: "
        f"{results['train_seconds']:5.1f} s training, "
        f"{seconds:4.0f} s in all, peak {megabytes:5,.0f} MB, state {results['state_bytes'] / 1e6:3.0f} MB, "
        f"Last {results['last_accuracy']:.1f}",
        flush=True,
    )
    return results["train_seconds"]


if __name__ == "__main__":
    flags = [argument for argument in sys.argv[1:] if argument.startswith("--")]
    for case in [argument for argument in sys.argv[1:] if argument not in flags] or CASES:
        measured(case, *flags)
