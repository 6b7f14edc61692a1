"""A growing classifier: small classes, single images, near-duplicates, foreign images and wide features.

python benchmarks/growing.py cifar100-dinov2s.h5 [--validation] [--seeds 11,12,13] [--only small,stream]
"""

import argparse
import copy
import time
from functools import partial

import h5py
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from icon_pipeline import IconClassifier

ANIMALS = "bear beaver camel cattle chimpanzee elephant fox kangaroo leopard lion"
THINGS = (
    "bed bicycle bottle bowl bridge bus can castle chair clock cloud couch cup house keyboard lamp motorcycle "
    "mountain plate road"
)


class Draw:
    """One class order. A class's label is its place in it, and its training rows are shuffled."""

    def __init__(self, path, seed, validation, first=""):
        with h5py.File(path) as file:
            train, test = ((file[f"{split}/features"][:], file[f"{split}/labels"][:]) for split in ("train", "test"))
            names = list(file["class_names"].asstr())
        self.seed, self.random = seed, np.random.default_rng(seed)
        order = dict.fromkeys([*map(names.index, first.split()), *self.random.permutation(len(names))])
        self.train = [self.random.permutation(train[0][train[1] == label]).astype(np.float32) for label in order]
        self.test = [test[0][test[1] == label].astype(np.float32) for label in order]
        if validation:
            self.train, self.test = [rows[100:] for rows in self.train], [rows[:100] for rows in self.train]

    def rows(self, classes, count=None, split="train"):
        parts = [getattr(self, split)[label][:count] for label in classes]
        return np.concatenate(parts), np.repeat(classes, [len(part) for part in parts])

    def tested(self, classes):
        return self.rows(classes, split="test")

    def fitted(self, features, labels, method="icon"):
        return IconClassifier(method, random_state=self.seed).fit(features, labels)


def reference(features, labels, tested):
    """The labels of a plain two-covariance model, scored by a Student's t with 30 degrees of freedom."""
    features, tested, counts = normalize(features), normalize(tested), np.bincount(labels)[:, None]
    means = np.stack([features[labels == label].mean(0) for label in range(len(counts))])
    within = (features - means[labels]).T @ (features - means[labels]) / (len(labels) - len(counts))
    whitener = np.linalg.inv(np.linalg.cholesky(within + 0.1 * within.diagonal().mean() * np.eye(len(within)))).T
    points, means, votes = (
        (tested - means.mean(0)) @ whitener,
        (means - means.mean(0)) @ whitener,
        counts / (counts + 30),
    )
    between, axes = np.linalg.eigh((means * votes).T @ means / votes.sum())
    between = 0.4 * between + 0.6 * between.mean()
    variances, points = between / (1 + counts * between), points @ axes
    centres, precisions = means @ axes * counts * variances, 1 / (1 + variances)
    distances = points**2 @ precisions.T - 2 * points @ (centres * precisions).T + (centres**2 * precisions).sum(1)
    return (-(30 + len(within)) * np.log1p(distances / 30) + np.log(precisions).sum(1)).argmax(1)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def accuracy(model, tested):
    return 100 * model.score(*tested)


def overconfidence(model, tested):
    return 100 * model.predict_proba(tested[0]).max(1).mean() - accuracy(model, tested)


def small(draw):
    old, (tested, truth) = draw.rows(range(60)), draw.tested(range(100))
    model = draw.fitted(*old)
    yield from novelty_figures(model, old[0], draw, 60, 100)
    for count in (1, 2, 5, 10):
        new = draw.rows(range(60, 100), count)
        features, labels = (np.concatenate(parts) for parts in zip(old, new, strict=True))
        answers = {
            "icon": copy.copy(model).partial_fit(*new).predict(tested),
            "reference": reference(features, labels, tested),
        }
        for name, found in answers.items():
            yield f"40 classes of {count}, {name}: all", 100 * (found == truth).mean()
            yield f"40 classes of {count}, {name}: new", 100 * (found == truth)[truth >= 60].mean()


def single(draw):
    model, tested = draw.fitted(*draw.rows(range(20), 300)), draw.tested(range(20))
    images = [draw.train[20 + index % 80][index // 80, None] for index in range(100)]
    after = [accuracy(copy.copy(model).partial_fit(image, [20]), tested) for image in images]
    yield "one image's cost to 20 classes: mean", accuracy(model, tested) - np.mean(after)
    yield "one image's cost to 20 classes: worst of 100", accuracy(model, tested) - min(after)


def stream(draw):
    (features, labels), tested = draw.rows(range(20), 10), draw.tested(range(20))
    order, seconds = draw.random.permutation(len(labels)), {}
    for method in ("lda", "icon"):
        model = IconClassifier(method, random_state=draw.seed)
        seconds[method] = sum(timed(partial(model.partial_fit, features[[r]], labels[[r]]))[1] for r in order)
    yield "200 rows in one call", accuracy(draw.fitted(features, labels), tested)
    yield "200 one-row calls", accuracy(model, tested)
    yield "200 one-row calls: confidence less accuracy", overconfidence(model, tested)
    yield "200 one-row calls: time over lda's", seconds["icon"] / seconds["lda"]
    yield "200 one-row calls: seconds", seconds["icon"]


def duplicates(draw):
    """Each photo comes ten times, with noise that is a share of the features' own deviation."""
    for photos, noise in ((3, 0.05), (10, 0.05), (10, 0.3), (30, 0.1)):
        features, labels = (values.repeat(10, 0) for values in draw.rows(range(20), photos))
        features = features + noise * features.std(0) * draw.random.normal(size=features.shape)
        gap = overconfidence(draw.fitted(features, labels), draw.tested(range(20)))
        yield f"{photos} sets of near-duplicates a class, noise {noise}: confidence less accuracy", gap


def novelty_figures(model, trained_on, draw, known, classes):
    features, truth = draw.tested(range(classes))
    scores = {
        "novelty": model.novelty(features),
        "top probability": -model.predict_proba(features).max(1),
        "nearest row": -(normalize(features) @ normalize(trained_on).T).max(1),
    }
    for name, values in scores.items():
        yield f"{known} known of {classes}: AUROC of {name}", roc_auc_score(truth >= known, values)
    yield f"{known} known of {classes}: lost by rejecting 5%", 100 * (scores["novelty"][truth < known] > 0.95).mean()


def foreign(draw):
    rows = draw.rows(range(10), 100)
    model = draw.fitted(*rows)
    for classes in (30, 100):
        yield from novelty_figures(model, rows[0], draw, 10, classes)


def lifecycle(draw):
    def run(classes):
        model = IconClassifier(random_state=draw.seed)
        for start in classes[::10]:
            features, labels = draw.rows(range(start, start + 10))
            model.partial_fit(features, labels - classes[0])
        return model

    def last(model, classes):
        features, truth = draw.tested(range(classes))
        return 100 * (model.top(torch.from_numpy(features))[1][:, 0].numpy() == truth).mean()

    first = run(range(50))
    growing = copy.copy(first)
    for start in range(50, 100, 10):
        never = growing._model
        growing.partial_fit(*draw.rows(range(start, start + 10)))
    whole = growing._model
    yield "100 classes in ten tasks", last(whole, 100)
    yield (
        "100 classes in ten tasks: lost by rejecting 5%",
        100 * (growing.novelty(draw.tested(range(100))[0]) > 0.95).mean(),
    )
    first._model.append(run(range(50, 100))._model)
    first._model.catch_up()
    yield "50 and 50 classes, merged", last(first._model, 100)
    whole.regroup(torch.arange(100).masked_fill(torch.arange(100) >= 90, -1))
    whole.catch_up()
    yield "90 classes, ten never learned", last(never, 90)
    yield "90 classes, ten dropped", last(whole, 90)


def sizes(draw):
    def clouds(classes, rows, dimensions):
        labels = np.arange(classes).repeat(rows)
        centres = draw.random.normal(size=(classes, dimensions))
        return centres[labels] + 2 * draw.random.normal(size=(len(labels), dimensions)), labels

    model, seconds = timed(partial(draw.fitted, *clouds(20, 10, 4096)))
    yield "200 rows of 4,096 dimensions: seconds", seconds
    yield "200 rows of 4,096 dimensions: MB", model._model.state_bytes / 1e6
    features, labels = clouds(1200, 20, 384)
    model = draw.fitted(features[1:], labels[1:])
    yield "one more row for 1,200 classes: seconds", timed(partial(model.partial_fit, features[:1], labels[:1]))[1]
    yield "the first prediction after it: seconds", timed(partial(model.predict, features[:1]))[1]


PARTS = {part.__name__: part for part in (small, single, stream, duplicates, foreign, lifecycle, sizes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("--validation", action="store_true", help="Test on 100 training rows of each class.")
    parser.add_argument("--seeds", default="11,12,13")
    parser.add_argument("--only", default=",".join(PARTS))
    given = parser.parse_args()
    for name in given.only.split(","):
        first, seeds = f"{ANIMALS} {THINGS}" if name == "foreign" else "", map(int, given.seeds.split(","))
        found = [dict(PARTS[name](Draw(given.features, seed, given.validation, first))) for seed in seeds]
        for title in found[0]:
            values = [figures[title] for figures in found]
            print(f"{title:<62}{np.mean(values):8.3f}   ({', '.join(f'{value:.3g}' for value in values)})", flush=True)
