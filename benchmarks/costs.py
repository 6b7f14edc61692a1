"""Labels by their costs, where missing every tenth class costs ten: python costs.py CACHE

The best rule in hindsight weighs those classes' probabilities by the factor that does best on the test rows.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from common import run_icon
from icon_pipeline import IconClassifier, open_cache

MISS = 10

if __name__ == "__main__":
    cache = open_cache(sys.argv[1])
    costly, test = cache.class_names[::10], cache.load("test")
    truths = np.array(cache.class_names)[test.labels]
    with tempfile.TemporaryDirectory() as folder:
        run_icon("train", "--cache", cache.path.resolve(), "--tasks", 1, "--out", "run", folder=folder)
        run_icon("edit", "run", *(f"--cost={name}={MISS}" for name in costly), "--out", "model.icon", folder=folder)
        print(
            run_icon(
                "export", "model.icon", "--out", "m.icon", "--onnx", "--cache", cache.path.resolve(), folder=folder
            )[2]
        )
        classifier = IconClassifier.load(Path(folder, "model.icon"))

    def cost(labels):
        return np.where(np.isin(truths, costly), MISS, 1)[labels != truths].sum()

    probabilities, is_costly = classifier.predict_proba(test.features), np.isin(classifier.classes_, costly)
    weighted = (probabilities * np.where(is_costly, factor, 1) for factor in np.logspace(0, 3, 61))
    found = [cost(classifier.classes_[one.argmax(1)]) for one in weighted]
    own = cost(classifier.predict(test.features))
    print(f"The likeliest label costs {found[0]}, the model's {own}, and the best rule in hindsight {min(found)}")
