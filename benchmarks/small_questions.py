"""`icon info` beside importing PyTorch: python small_questions.py PATH…

Each path is a cache, a run or a model, or is mistyped.
"""

import subprocess
import sys
import timeit
from functools import partial

if __name__ == "__main__":
    commands = {"import torch": ["-c", "import torch"]}
    commands |= {f"icon info {path}": ["-m", "icon_pipeline", "info", path] for path in sys.argv[1:]}
    reference = None
    for name, arguments in commands.items():
        run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        seconds = min(timeit.repeat(run, number=1, repeat=3))
        reference = reference or seconds
        print(f"{name:40}{seconds:5.2f} s, {seconds / reference:.2f} of the import")
