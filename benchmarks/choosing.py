"""What `icon fit` loses by choosing its backbone, and what int8 costs: python choosing.py OUT FOLDER…

Each FOLDER has train/ and test/. Everything is kept in OUT, so it resumes. The chosen backbone's cache is compared with
one in this processor's usual precision, as the mean over eight splits of all the rows into halves.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from icon_pipeline import IconClassifier, extract, fit, open_cache
from icon_pipeline.cache.choosing import CANDIDATES


def accuracies(cache):
    both = [cache.load(split) for split in ("train", "test")]
    features, labels = (np.concatenate([getattr(rows, name) for rows in both]) for name in ("features", "labels"))
    classifier = IconClassifier(inner_dimensions=cache.inner_dimensions)
    return 100 * cross_val_score(
        classifier, features, labels, cv=RepeatedStratifiedKFold(n_splits=2, n_repeats=4, random_state=0)
    )


if __name__ == "__main__":
    out, *folders = map(Path, sys.argv[1:])
    for folder in folders:
        chosen = fit(folder, out / f"{folder.name}.icon")
        accuracy = {chosen["backbone"]: chosen["accuracy"]}
        for number, spec in enumerate(list(CANDIDATES)):
            if spec not in accuracy:
                with patch.dict(CANDIDATES, {spec: 1}, clear=True):
                    accuracy[spec] = fit(folder, out / f"{folder.name}-{number}.icon")["accuracy"]
        scores = ", ".join(f"{accuracy[spec]:.1f}" for spec in CANDIDATES)
        usual = accuracies(extract(folder, out / f"{folder.name}-usual.zarr", backbone=chosen["backbone"]))
        loss = (usual - accuracies(cache := open_cache(chosen["cache"]))).mean()
        print(
            f"{folder.name}: {scores}. Chose {chosen['backbone']}, "
            f"and {cache.description.precision} loses {loss:.2f} of {usual.mean():.1f}",
            flush=True,
        )
