"""Constants for small classes, tried on training rows: python small_classes.py CACHE NAME=VALUE:NAME=VALUE…

The names are those of icon_core/methods/icon/state.py. A cell is the accuracy with these values, less that with the
ones in use. Take the most accurate with which one image costs the large classes no more.
"""

import copy
import sys
from unittest import mock

import numpy as np

from icon_core.methods.icon import state
from icon_core.scenarios import ranks_within_class
from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.options import parse_assignments

SHOTS = 1, 2, 5
DRAWS = 3
SINGLE_IMAGES = 5
ROWS_OF_A_LARGE_CLASS = 50


def accuracies(cache, seed):
    """Small classes come alone, in a long tail, or after three fifths of the classes have come as large ones."""
    train, random = cache.load("train"), np.random.default_rng(seed)
    ranks = ranks_within_class(train.labels, random.random(len(train.labels)))
    sizes = (2 * np.bincount(train.labels) // 3).clip(max=ROWS_OF_A_LARGE_CLASS)[train.labels]
    is_held = (ranks >= sizes) & (ranks < 2 * ROWS_OF_A_LARGE_CLASS)
    places = random.permutation(np.linspace(0, 1, len(cache.class_names)))[train.labels]
    is_large = places < 0.6

    def learned(model, rows):
        texts = dict(enumerate(cache.text_embeddings))
        return copy.copy(model).partial_fit(train.features[rows], train.labels[rows], texts=texts)

    def accuracy(model, batches, held=is_held):
        return 100 * np.mean([learned(model, rows).score(train.features[held], train.labels[held]) for rows in batches])

    empty = IconClassifier(random_state=seed)
    large = learned(empty, is_large & (ranks < sizes))
    images = random.choice(np.flatnonzero(~is_large), (SINGLE_IMAGES, 1))
    return (
        accuracy(empty, [ranks < shots for shots in SHOTS]),
        accuracy(empty, [ranks < np.round(sizes**places)]),
        accuracy(large, [~is_large & (ranks < shots) for shots in SHOTS]),
        accuracy(large, images, is_held & is_large),
    )


if __name__ == "__main__":
    opened = open_cache(sys.argv[1])
    in_use = np.mean([accuracies(opened, seed) for seed in range(DRAWS)], 0)
    print("| Values | Alone | Long tail | After large classes | The large ones, after one image |")
    for values in sys.argv[2:]:
        with mock.patch.multiple(state, **parse_assignments(values.split(":"))):
            gains = np.mean([accuracies(opened, seed) for seed in range(DRAWS)], 0) - in_use
        print("", values, *(f"{gain:+.2f}" for gain in gains), "", sep=" | ", flush=True)
