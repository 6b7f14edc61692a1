"""Training on half the classes and learning the rest later, with no old cache: python continuation.py FEATURES.h5

For 100 classes, in the default order and tasks, so Last can be set beside that of default `icon train`.
"""

import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime

from icon_core.scenarios.tasks import seeded_order
from icon_pipeline import IconClassifier, commands, open_cache

if __name__ == "__main__":
    file = Path(sys.argv[1]).resolve()
    order = [str(label) for label in seeded_order(range(100), 1993)]

    def icon(line):
        start = time.perf_counter()
        assert commands.run([str(file) if word == "FILE" else word for word in line.split()]) == 0
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        icon("import FILE --out old")
        icon(f"train --cache old --classes {','.join(order[:50])} --tasks 5 --out run")
        icon("export run --out 50.icon")
        shutil.rmtree("old")
        icon("import FILE --out new")
        icon(f"learn 50.icon --cache new --classes {','.join(order[50:90])} --tasks 4 --out 90.icon")
        seconds = icon(f"learn 90.icon --cache new --classes {','.join(order[90:])} --out 100.icon")
        icon("export 100.icon --out 100.icon --onnx")

        cache, model = open_cache("new"), IconClassifier.load("100.icon")
        test, names = cache.load("test"), np.array(cache.class_names)
        print(f"Last {100 * model.score(test.features, names[test.labels]):.2f}; the last ten took {seconds:.1f} s")
        (found,) = onnxruntime.InferenceSession("100.onnx").run(
            ["probabilities"], {"features": test.features[::5].astype("f4")}
        )
        in_onnx_order = np.searchsorted(model.classes_, names[list(map(int, order))])
        print(f"ONNX differs by {np.abs(found - model.predict_proba(test.features[::5])[:, in_onnx_order]).max():.1e}")
