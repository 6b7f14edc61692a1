"""Training beside a job that keeps one core busy, with the default threads and with one: python busy_machine.py CACHE

For the demo's training, give it icon-demo/digits.zarr.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from common import run_icon


def training_seconds(cache, environment):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment):
        return json.loads(run_icon("train", "--cache", cache, "--tasks", 5, "--json", folder=folder)[2])[
            "train_seconds"
        ]


if __name__ == "__main__":
    cache = Path(sys.argv[1]).resolve()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other_job:
        try:
            times = [[training_seconds(cache, threads) for threads in ({}, {"OMP_NUM_THREADS": "1"})] for _ in range(3)]
        finally:
            other_job.kill()
    default, one = np.median(times, axis=0)
    print(f"default {default:.2f} s, one thread {one:.2f} s: {default / one:.2f}×")
