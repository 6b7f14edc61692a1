"""What the benchmarks share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

# A process's peak starts at its parent's, so a small one stands between.
PRINTING_THE_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_icon(*arguments, folder, checkout=None):
    """`checkout` holds another commit's code to run."""
    paths = (
        {"PYTHONPATH": os.pathsep.join(str(checkout.resolve() / part) for part in ("", "pipeline"))} if checkout else {}
    )
    return run_python("-P", "-m", "icon_pipeline", *arguments, folder=folder, **paths)


def run_python(*arguments, folder, **environment):
    """As a process of its own. Returns its seconds, its peak megabytes and its output."""
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # or a checkout is compiled at every start, as no installed package is
    start = time.perf_counter()
    command = [sys.executable, "-c", PRINTING_THE_PEAK, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, text=True, env=os.environ | environment, check=True
    )
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return time.perf_counter() - start, int(peak) / (1e6 if sys.platform == "darwin" else 1e3), output


def write_photos(folder: Path, count: int, size: tuple[int, int], classes: int = 4) -> None:
    """Smooth random JPEGs in class folders."""
    random = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % classes}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(path, quality=90)
