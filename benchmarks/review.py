"""`icon review` beside cleanlab and beside chance: python review.py PART CACHE…

PART is labels, picks or scale. The first needs `pip install cleanlab`. Picks need 100 training rows of 100 classes.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.preprocessing import normalize

from common import run_icon
from icon_core.review.examination import examine
from icon_core.scenarios import ranks_within_class
from icon_pipeline import IconClassifier, open_cache

SEEDS, PLANTED = range(3), 0.08


def own_features(cache, rows):
    return normalize(rows.features[:, : cache.dimensions - cache.inner_dimensions].astype(np.float32))


def examined(features, labels, texts=None, picks=0):
    texts = None if texts is None else torch.from_numpy(texts)
    return examine(torch.from_numpy(features), torch.from_numpy(labels), 0, len(set(labels)), texts, None, picks)


def planted(features, truth, kind, random):
    """A confusable label is that of the class whose mean is nearest to the true one's."""
    classes, labels = truth.max() + 1, truth.copy()
    rows = random.permutation(len(truth))[: round(PLANTED * len(truth))]
    means = normalize(np.stack([features[truth == label].mean(0) for label in range(classes)]))
    if kind == "random":
        labels[rows] = (truth[rows] + random.integers(1, classes, len(rows))) % classes
    else:
        labels[rows] = (means @ means.T - 2 * np.eye(classes)).argmax(1)[truth[rows]]
    return labels


def labels(cache):
    """cleanlab gets five folds, as its guide has it, and the C whose held-out log-loss on the noisy labels is least."""
    from cleanlab.rank import get_label_quality_scores

    rows, texts = cache.load("train"), cache.text_embeddings if cache.text_aligned else None
    features = own_features(cache, rows)
    scaled = (features - features.mean(0)) / (features - features.mean(0)).std()
    yield (
        "clean: suspects, in % of the rows",
        [100 * len(examined(features, rows.labels, texts).suspects) / len(scaled)],
    )
    for kind in ("random", "confusable"):
        figures, regression = dict[str, list[float]](), None
        for seed in SEEDS:
            given = planted(features, rows.labels, kind, np.random.default_rng(seed))
            if regression is None:
                search = GridSearchCV(
                    LogisticRegression(), {"C": [0.001, 0.003, 0.01, 0.03]}, scoring="neg_log_loss", cv=3
                )
                regression = search.fit(scaled, given).best_estimator_
            probabilities, found = (
                cross_val_predict(regression, scaled, given, method="predict_proba"),
                examined(features, given, texts),
            )
            rankings = {"icon": found.issues.log_odds.argsort(descending=True).numpy()}
            if texts is not None:
                rankings["icon without texts"] = (
                    examined(features, given).issues.log_odds.argsort(descending=True).numpy()
                )
            for score in ("self_confidence", "normalized_margin"):
                rankings[f"cleanlab, {score}"] = get_label_quality_scores(given, probabilities, method=score).argsort()
            is_wrong = given != rows.labels
            for name, ranking in rankings.items():
                figures.setdefault(f"right of as many, {name}", []).append(
                    100 * is_wrong[ranking[: is_wrong.sum()]].mean()
                )
            figures.setdefault("listed for each planted", []).append(len(found.suspects) / is_wrong.sum())
        yield from ((f"{kind}: {title}", values) for title, values in figures.items())


def picks(cache):
    train, test = cache.load("train"), cache.load("test")
    features, tested = own_features(cache, train), own_features(cache, test)
    # Each class's labelled rows, its rows in the pile, and the picks. In the first two a tenth of the pile is unknown.
    cases = {
        "40 rare unknown classes": (np.repeat([20, 0], [60, 40]), np.repeat([72, 12], [60, 40]), 50),
        "the same, of falling sizes": (
            np.repeat([20, 0], [60, 40]),
            np.r_[[72] * 60, np.geomspace(40, 2, 40).round()],
            50,
        ),
        "balanced, half known": (np.repeat([5, 0], 50), np.full(100, 50), 200),
        "balanced, all known": (np.full(100, 5), np.full(100, 50), 200),
        "balanced, no labels": (np.zeros(100), np.full(100, 50), 200),
    }
    for title, (shots, piled, count) in cases.items():
        figures = dict[str, list[float]]()
        for seed in SEEDS:
            random = np.random.default_rng(seed)
            order = random.permutation(100)
            truth, ranks = order.argsort()[train.labels], ranks_within_class(train.labels, random.random(len(features)))
            known = np.flatnonzero(ranks < shots[truth])
            pile = random.permutation(np.flatnonzero((ranks >= shots[truth]) & (ranks < (shots + piled)[truth])))
            rows = np.r_[known, pile]
            picked = rows[examined(features[rows], truth[known], picks=count).picks.numpy()]
            for name, chosen in {"icon": picked, "chance": pile[:count]}.items():
                learned = np.r_[known, chosen]
                model = IconClassifier("lda").fit(features[learned], train.labels[learned])
                figures.setdefault(f"new classes, {name}", []).append(len(set(truth[chosen]) - set(truth[known])))
                figures.setdefault(f"accuracy of lda, {name}", []).append(100 * model.score(tested, test.labels))
        yield from ((f"{title}: {name}", values) for name, values in sorted(figures.items()))


def scale(cache):
    """The whole command, on noisy copies of the cache's rows, half of which have no label."""
    rows, random = cache.load("train"), np.random.default_rng(0)
    features = own_features(cache, rows)
    for count in (25_000, 50_000, 100_000):
        drawn = random.integers(len(features), size=count)
        noisy = features[drawn] + features.std(0) * random.standard_normal((count, features.shape[1]), np.float32)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(
                Path(folder, "x.npz"), features=noisy, labels=np.where(np.arange(count) % 2, rows.labels[drawn], -1)
            )
            run_icon("import", "x.npz", "--out", "x.zarr", folder=folder)
            seconds, megabytes, _ = run_icon("review", "x.zarr", "--pick", 100, folder=folder)
        yield f"{count:,} rows: seconds", [seconds]
        yield f"{count:,} rows: peak MB", [megabytes]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (labels, picks, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("caches", nargs="+", type=open_cache)
    arguments = parser.parse_args()
    for one in arguments.caches:
        print(one.path)
        for name, values in parts[arguments.part](one):
            print(f"{name:<64}{np.mean(values):8.2f}   ({', '.join(f'{value:.3g}' for value in values)})", flush=True)
