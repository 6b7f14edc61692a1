"""A model's life in random steps, beside a plain record of what it should then hold.

`python tests/upkeep.py cifar100-clip-b16.h5` compares `icon` with a fresh model after 30 steps, in five seeds.
"""

import contextlib
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import torch

from icon_pipeline import IconClassifier, run_scenario
from icon_pipeline.cache.importing import import_features
from icon_pipeline.operations.editing import edit, merge
from icon_pipeline.operations.learning import Plan, learn
from icon_pipeline.operations.prediction import LabelledSource

CPU = torch.device("cpu")
STEPS = (
    "grow",
    "new_batch",
    "wrong_batch",
    "correct",
    "correct_elsewhere",
    "withdraw",
    "rename",
    "join",
    "forget",
    "merge",
)


class Life:
    """Images are rows of `features`. Caches give them labels, which are numbers as text."""

    def __init__(self, features, labels, texts, random, first, batch, method="icon", **settings):
        self.features, self.truths, self.texts, self.random = features, labels, texts, random
        self.method, self.settings, self.batch = method, settings, batch
        self.model = Path(tempfile.mkdtemp(dir="."), "model.icon")
        self.unused = list(random.permutation(len(labels)))
        self.caches = [self.new_images(first, np.unique(labels)[: max(3, 7 * (labels.max() + 1) // 10)])]
        self.called = {str(label): str(label) for label in np.unique(labels)}  # None once it is forgotten
        self.held = dict(self.caches[0])
        self.sources = dict.fromkeys(self.held, 0)
        self.text_of = {name: int(name) for name in self.called}
        run = self.model.with_name("run")
        run_scenario(self.written(0), out=run, method=method, tasks=2, device="cpu", **settings)
        IconClassifier.load(run).save(self.model)

    def new_images(self, count, classes=None):
        if classes is None:
            classes = self.random.permutation(np.unique(self.truths))[: self.random.integers(2, 4 + self.batch // 20)]
        rows = [row for row in self.unused if self.truths[row] in classes][:count]
        self.unused = [row for row in self.unused if row not in set(rows)]
        return {row: str(self.truths[row]) for row in rows}

    def written(self, cache):
        path, rows = self.model.with_name(f"{cache}.zarr"), list(self.caches[cache])
        labels = np.array([self.caches[cache][row] for row in rows], int)
        texts = {} if self.texts is None else {"text_embeddings": self.texts[np.unique(labels)], "text_aligned": True}
        np.savez(path.with_suffix(".npz"), features=self.features[rows], labels=labels, **texts)
        return import_features(path.with_suffix(".npz"), path).path

    def learn(self, cache, sync=False, model=None):
        if not self.caches[cache]:
            return
        model = model or self.model
        learn(model, CPU, LabelledSource(None, self.written(cache)), model, Plan(sync=sync, force=True))
        for row, label in self.caches[cache].items():
            self.sources[row] = self.sources[row] if row in self.held else cache
            self.held[row] = self.called[label]
        is_gone = {row for row in self.held if sync and self.sources[row] == cache and row not in self.caches[cache]}
        self.held = {row: name for row, name in self.held.items() if name and row not in is_gone}

    def added(self, images):
        self.caches.append(images)
        return len(self.caches) - 1

    def any_cache(self):
        return self.random.choice([at for at, images in enumerate(self.caches) if images])

    def some(self, rows, most=None):
        return self.random.permutation(list(rows))[: self.random.integers(1, (most or self.batch // 2) + 1)].tolist()

    def grow(self):
        self.caches[cache := self.any_cache()] |= self.new_images(self.batch)
        self.learn(cache)

    def new_batch(self):
        self.learn(self.added(self.new_images(self.batch)))

    def wrong_batch(self):
        wrong = str(self.random.choice(self.truths))
        self.learn(
            self.added(dict.fromkeys(self.new_images(self.batch // 2, [self.random.choice(self.truths)]), wrong))
        )

    def correct(self):
        """A cache with wrong labels gets the right ones. Without such a cache, a few labels become wrong."""
        spoilt = [at for at, own in enumerate(self.caches) if any(own[row] != str(self.truths[row]) for row in own)]
        cache = self.random.choice(spoilt) if spoilt else self.any_cache()
        for row in self.caches[cache] if spoilt else self.some(self.caches[cache]):
            self.caches[cache][row] = str(self.truths[row] if spoilt else self.random.choice(self.truths))
        self.learn(cache, sync=self.random.random() < 0.5)

    def correct_elsewhere(self):
        """A small cache gives other labels to images that came from larger ones."""
        self.learn(self.added({row: str(self.random.choice(self.truths)) for row in self.some(self.held, 6)}))

    def withdraw(self):
        images = self.caches[cache := self.any_cache()]
        for row in self.some(images)[: len(images) // 2]:
            del images[row]
        self.learn(cache, sync=True)

    def edit(self, old, new):
        renames, forget = ([f"{old}={new}"], []) if new else ([], [old])
        edit(self.model, renames, forget, self.model, (None, None))
        self.text_of.setdefault(new, self.text_of[old])
        self.called = {label: new if name == old else name for label, name in self.called.items()}
        self.held = {row: new if name == old else name for row, name in self.held.items() if new or name != old}

    def any_classes(self):
        return self.random.permutation(sorted(set(self.held.values()))).tolist()

    def rename(self):
        self.edit(self.any_classes()[0], f"name {len(self.text_of)}")

    def join(self):
        if len(names := self.any_classes()) > 3:
            self.edit(*names[:2])

    def forget(self):
        if len(names := self.any_classes()) > 3:
            self.edit(names[0], None)

    def merge(self):
        """Another site begins from this model, and both go on."""
        (site := self.model.with_name("site.icon")).write_bytes(self.model.read_bytes())
        self.learn(self.added(self.new_images(self.batch)), model=site)
        self.new_batch()
        merge([self.model, site], CPU, self.model)

    def mend(self):
        """Every label is put right."""
        for cache, images in enumerate(self.caches):
            if any(self.held.get(row) != self.called[str(self.truths[row])] for row in images):
                self.caches[cache] = {row: str(self.truths[row]) for row in images}
                self.learn(cache)

    def counts(self):
        return dict(Counter(self.held.values()))

    def fresh(self):
        names = list(self.held.values())
        texts = None if self.texts is None else {name: self.texts[self.text_of[name]] for name in set(names)}
        fresh = IconClassifier(self.method, settings=self.settings, device="cpu")
        return fresh.fit(self.features[list(self.held)], names, texts=texts)

    def accuracies(self, features, labels):
        """Of the model and of a fresh one, on the test rows of the classes that they have."""
        names = np.array([self.called[str(label)] for label in labels], object)
        known = np.isin(names, list(self.counts()))
        models = IconClassifier.load(self.model), self.fresh()
        return [100 * float(np.mean(one.predict(features[known]).astype(str) == names[known])) for one in models]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with h5py.File(sys.argv[1]) as file:
        train, test = ([file[f"{split}/{part}"][:] for part in ("features", "labels")] for split in ("train", "test"))
        embeddings = file["text_embeddings"][:]
    for seed in map(int, sys.argv[2:] or range(5)):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            life = Life(*train, embeddings, np.random.default_rng(seed), first=3000, batch=300)
            for step in life.random.choice(STEPS, 30):
                getattr(life, step)()
                assert IconClassifier.load(life.model)._model.class_counts == life.counts(), step
            kept, fresh = life.accuracies(*test)
            known = [life.called[str(label)] in life.counts() for label in test[1]]
            lost = 100 * np.mean(IconClassifier.load(life.model).novelty(test[0][known]) > 0.95)
            size = life.model.stat().st_size / 1e6
            print(f"seed {seed}: {kept:.2f}, afresh {fresh:.2f}; --reject 0.05 loses {lost:.1f}%; {size:.0f} MB")
