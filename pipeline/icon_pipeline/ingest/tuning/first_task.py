"""The images that `--adapt` may read. Nothing about a later task's images or a test image changes which they are."""

from dataclasses import dataclass

import numpy as np

from icon_core.scenarios import DEFAULT_SEED, DEFAULT_TASKS, Indices, hold_out, ranks_within_class, seeded_order
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.config.parsing import find_classes
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.schema.features import Adaptation

KEPT_BACK = 0.25  # of each class, so that validation and the learner's calibration have rows that were never fitted
FEWEST_CLASSES, FEWEST_IMAGES, MOST_IMAGES = 2, 64, 1000


@dataclass(frozen=True)
class FirstTask:
    rows: Indices  # of the training split, to fit on. The classes take turns. Empty if too few
    record: Adaptation


def first_task(dataset: ImageDataset, options: ExtractOptions) -> FirstTask:
    train, names, task = dataset.train, dataset.class_names, None
    if options.adapt_classes == ("all",):
        wanted = np.ones(len(train.labels), dtype=bool)
    elif options.adapt_classes:
        wanted = np.isin(train.labels, find_classes(options.adapt_classes, names))
    elif train.tasks:
        task = train.tasks[0]
        wanted = np.array(train.tasks) == task
    else:
        size = max(FEWEST_CLASSES, -(-len(names) // DEFAULT_TASKS))
        wanted = np.isin(train.labels, seeded_order(range(len(names)), DEFAULT_SEED)[:size])
    rows = np.flatnonzero(wanted)
    classes = np.unique(train.labels[rows]).tolist()
    rows = rows[~hold_out(train.labels[rows], KEPT_BACK, options.seed)]
    rows = rows[_taking_turns(train.labels[rows], options.seed)][:MOST_IMAGES]
    if len(classes) < FEWEST_CLASSES or len(rows) < FEWEST_IMAGES:
        rows = rows[:0]
    record = Adaptation(classes=[names[label] for label in classes], task=task, images=len(rows), seed=options.seed)
    return FirstTask(rows, record)


def _taking_turns(labels: Indices, seed: int) -> Indices:
    """A random order that has one row of every class before a second of any, and so on."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    return shuffled[np.lexsort((labels[shuffled], ranks_within_class(labels[shuffled])))]
