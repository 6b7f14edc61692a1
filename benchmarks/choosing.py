"""What `icon fit` loses by choosing its backbone, and what int8 costs: python choosing.py OUT FOLDER…

Each FOLDER has train/ and test/. Everything is kept in OUT, so it resumes. int8 is compared with this processor's usual
precision on the default backbone, as the mean over eight splits of all the rows into halves.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from icon_pipeline import IconClassifier, extract, fit, open_cache
from icon_pipeline.cache.choosing import CANDIDATES
from icon_pipeline.options import DEFAULT_BACKBONE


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
        chosen = fit(folder, out / f"{folder.name}.icon", precision="int8")
        results = {chosen["backbone"]: chosen}
        for number, spec in enumerate(CANDIDATES):
            if spec not in results:  # as in fit, DINOv2 is not faithful in int8
                precision = "auto" if "dinov2" in spec else "int8"
                results[spec] = fit(folder, out / f"{folder.name}-{number}.icon", backbone=spec, precision=precision)
        scores = ", ".join(f"{results[spec]['accuracy']:.1f}" for spec in CANDIDATES)
        usual = accuracies(extract(folder, out / f"{folder.name}-usual.zarr"))
        loss = (usual - accuracies(open_cache(results[DEFAULT_BACKBONE]["cache"]))).mean()
        print(
            f"{folder.name}: {scores}. Chose {chosen['backbone']}. int8 loses {loss:.2f} of {usual.mean():.1f}",
            flush=True,
        )
