"""How far each cache is from the first, which should be exact: python extraction_fidelity.py CACHE CACHE…

Where one holds only the first images of each class, the others are cut to the same ones.
LDA's shrinkage is chosen for each cache by five-fold cross-validation on its training rows.
"""

import sys

import numpy as np
import torch
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from icon_core.scenarios import ranks_within_class
from icon_pipeline import IconClassifier, open_cache

SHRINKAGES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8)


def common_rows(caches, split):
    """For each cache, its features and labels."""
    loaded = [cache.load(split) for cache in caches]
    per_class = min(np.bincount(rows.labels).max() for rows in loaded)
    kept = [ranks_within_class(rows.labels) < per_class for rows in loaded]
    cut = [(rows.features[some].astype(np.float32), rows.labels[some]) for rows, some in zip(loaded, kept, strict=True)]
    assert all(np.array_equal(labels, cut[0][1]) for _, labels in cut)
    return cut


def accuracies(cache, train, test):
    grid = {"settings": [{"shrinkage": shrinkage} for shrinkage in SHRINKAGES]}
    found = {
        "class means": IconClassifier("ncm").fit(*train).score(*test),
        "LDA": GridSearchCV(IconClassifier("lda"), grid, cv=StratifiedKFold(5)).fit(*train).score(*test),
    }
    if cache.text_aligned:
        found["zero-shot"] = np.mean((test[0] @ cache.text_embeddings.T).argmax(1) == test[1])
    return ", ".join(f"{name} {100 * value:.2f}" for name, value in found.items())


if __name__ == "__main__":
    caches = [open_cache(path) for path in sys.argv[1:]]
    exact = None
    for cache, train, test in zip(caches, common_rows(caches, "train"), common_rows(caches, "test"), strict=True):
        features = torch.from_numpy(np.concatenate([train[0], test[0]]))
        exact = features if exact is None else exact
        cosines = torch.cosine_similarity(features, exact)
        print(
            f"{cache.path}: cosine {cosines.mean():.6f} (least {cosines.min():.6f}), {accuracies(cache, train, test)}"
        )
