"""One image through `icon predict`: python latency.py FOLDER [CHECKOUT]

The model is made from the class folders in FOLDER, with the default backbone. CHECKOUT holds another commit, which
makes its own model and takes turns with this one. A time is the median of ten, after a first call.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from common import run_icon
from icon_pipeline import load_model
from icon_pipeline.data.folders import find_images

if __name__ == "__main__":
    photos, *others = (Path(path).resolve() for path in sys.argv[1:])
    image = find_images(photos)[0]
    with tempfile.TemporaryDirectory() as folder:
        checkouts = [None, *others]
        for at, checkout in enumerate(checkouts):
            for command in (
                ["extract", "--dataset", photos, "--out", f"{at}.zarr"],
                ["train", "--cache", f"{at}.zarr", "--tasks", 1, "--out", f"run{at}"],
                ["export", f"run{at}", "--out", f"{at}.icon"],
            ):
                run_icon(*command, folder=folder, checkout=checkout)
        turns = [
            [
                run_icon("predict", f"{at}.icon", image, folder=folder, checkout=one)[0]
                for at, one in enumerate(checkouts)
            ]
            for _ in range(11)
        ]
        model = load_model(Path(folder, "0.icon"))
        loaded = np.median(timeit.repeat(lambda: model.predict(image), number=1, repeat=11)[1:])
    ours, *theirs = np.median(turns[1:], axis=0)
    print(f"icon predict: {ours:.2f} s. A loaded model: {1000 * loaded:.0f} ms")
    for checkout, seconds in zip(others, theirs, strict=True):
        print(f"{checkout.name}: {seconds:.2f} s, of which this commit takes {ours / seconds:.2f}")
