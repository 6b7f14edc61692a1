"""Corrections, bad batches and classes by name: python upkeep.py cifar100-clip-b16.h5 [PACS.zarr]

The cache has each domain as a task.
"""

import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from sklearn.preprocessing import normalize

from icon_pipeline import IconClassifier, open_cache, run_scenario
from icon_pipeline.cache.importing import import_features
from icon_pipeline.cache.reader import Rows
from icon_pipeline.operations.checks import suspect_labels
from icon_pipeline.operations.learning import Plan, learn
from icon_pipeline.operations.prediction import LabelledSource

KEYS = "train/features", "train/labels", "test/features", "test/labels", "text_embeddings"
SEEDS, BATCH = range(3), 24


def cache_of(data, path):
    np.savez(path.with_suffix(".npz"), **data, text_aligned=True)
    return import_features(path.with_suffix(".npz"), path)


def corrections(data, random, folder, tasks):
    """Every second row of ten classes has the label of one of ten others."""
    labels, pairs = data["train/labels"].copy(), random.permutation(100)[:20].reshape(10, 2)
    for label, given in pairs:
        labels[np.flatnonzero(data["train/labels"] == label)[::2]] = given
    right, wrong = cache_of(data, folder / "right"), cache_of(data | {"train/labels": labels}, folder / "wrong")
    for name, cache in {"wrong labels": wrong, "fresh": right, "another seed": right}.items():
        run_scenario(cache, tasks=tasks, seed=int(random.integers(2**31)), out=folder / name)
    labelled = LabelledSource(None, right.path)
    learn(folder / "wrong labels", torch.device("cpu"), labelled, folder / "synced", Plan(sync=True))
    names = "wrong labels", "synced", "another seed", "fresh"
    answers = {name: IconClassifier.load(folder / name).predict(data["test/features"]) for name in names}
    for name, found in answers.items():
        yield f"tasks={tasks}, {name}: accuracy", found == data["test/labels"]
        yield f"tasks={tasks}, {name}: answers as the fresh model does", found == answers["fresh"]


def is_held_back(model, features, name):
    numbers = np.arange(len(features))
    batch = Rows(features, 0 * numbers, numbers, [str(name)], numbers.astype(str))
    return any(one.is_certain for one in suspect_labels(model._model, batch, numbers))


def other_domains(cache, _, random, folder):
    """A model of one domain gets right batches of each of the others."""
    rows, texts = cache.load("train"), dict(enumerate(cache.text_embeddings))
    domains, found = np.array(rows.tasks), []
    for own in np.unique(domains):
        model = IconClassifier().fit(rows.features[domains == own], rows.labels[domains == own], texts=texts)
        for other, label in product(set(domains) - {own}, np.unique(rows.labels)):
            its = rows.features[(domains == other) & (rows.labels == label)]
            found += [is_held_back(model, random.permutation(its)[:BATCH], label) for _ in range(5)]
    yield "holds back a right batch of another domain", found


def growth(data, random, folder):
    order, texts = random.permutation(100), dict(enumerate(data["text_embeddings"]))
    known, rows, labels = np.isin(data["train/labels"], order[:60]), data["test/features"], data["test/labels"]
    model = IconClassifier().fit(data["train/features"][known], data["train/labels"][known], texts=texts)

    def held_back(truths, names):
        pairs = zip(truths, names, strict=True)
        return [is_held_back(model, rows[labels == truth][:BATCH], name) for truth, name in pairs]

    yield "holds back a known class under another's label", held_back(order[:60], np.roll(order[:60], 1))
    yield "holds back a right batch of a known class", held_back(order[:60], order[:60])
    yield "holds back a right batch of a new class", held_back(order[60:], order[60:])
    by_name = model.partial_fit([], [], texts=texts).predict(rows)
    for name, classes in {"learned": order[:60], "named": order[60:]}.items():
        yield f"--reject 0.05 loses of the {name} classes", model.novelty(rows[np.isin(labels, classes)]) > 0.95
    for name, found in {"zero-shot": (rows @ normalize(data["text_embeddings"]).T).argmax(1), "icon": by_name}.items():
        yield f"60 learned and 40 named, {name}: all", found == labels
        yield f"60 learned and 40 named, {name}: the named", (found == labels)[np.isin(labels, order[60:])]


if __name__ == "__main__":
    with h5py.File(sys.argv[1]) as file:
        arrays = {key: file[key][:] for key in KEYS}
    shifts: list[Any] = [partial(other_domains, open_cache(path)) for path in sys.argv[2:]]
    for part in (growth, *shifts, partial(corrections, tasks=1), partial(corrections, tasks=10)):
        figures: dict[str, list[float]] = {}
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as scratch:
                for title, hits in part(arrays, np.random.default_rng(seed), Path(scratch)):
                    figures.setdefault(title, []).append(100 * np.mean(hits))
        for title, values in figures.items():
            print(f"{title:<60}{np.mean(values):6.1f}   ({', '.join(f'{value:.1f}' for value in values)})", flush=True)
