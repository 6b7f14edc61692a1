"""Bringing a cache up to date with its dataset. Only images of new content are encoded.

They go into a table inside the old cache, which stays whole and usable until the new one takes its place.
"""

import shutil

import numpy as np
from numpy.typing import NDArray

from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.replacing import GROWTH, FilledSplit, replace_cache, replace_classes
from icon_pipeline.cache.writer import Layout
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.filling.filler import Filler
from icon_pipeline.ingest.filling.plans import Plan, split_plans
from icon_pipeline.ingest.updating.changes import Match, StoredRows
from icon_pipeline.ingest.updating.texts import continued_class_columns
from icon_pipeline.schema.caches import CacheHeader
from icon_pipeline.storage.digests import digest


def update_cache(
    cache: Cache, stored: StoredRows, dataset: ImageDataset, header: CacheHeader, filler: Filler
) -> tuple[Cache, int]:
    """The new cache, and how many images were encoded for it."""
    if not stored.is_known:
        note("This cache's format cannot tell which images were edited, so this once all are encoded again.")
    whole = dataset.joined()
    match = Match.of(stored, whole)
    features = np.concatenate([cache.table(name).read_what_there_is() for name in cache.splits])[match.same_content]
    lacking = np.flatnonzero((match.same_content < 0) | np.isnan(features[:, 0]))
    left_out, encoded = {}, 0
    if len(lacking):
        fresh = whole.take(lacking)
        assert fresh.contents is not None
        name = f"{GROWTH}/{digest(fresh.contents)}"
        for stale in set((cache.path / GROWTH).glob("*/")) - {cache.path / name}:
            shutil.rmtree(stale)
        encoded = filler.fill(cache, {name: Plan(fresh, Layout({"labels": fresh.contents}))})
        features[lacking] = cache.table(name).read_what_there_is()
        left_out = {int(lacking[row]): why for row, why in cache.table(name).left_out().items()}

    was_tuned_on = (match.same_row >= 0) & stored.tuned_on[match.same_row]
    classes = continued_class_columns(cache, filler.backbone, dataset.class_names)
    return rewritten(cache, dataset, header, classes, features, left_out, was_tuned_on), encoded


def rewritten(
    cache: Cache,
    dataset: ImageDataset,
    header: CacheHeader,
    classes: Columns,
    features: NDArray[np.float16],
    left_out: dict[int, str],
    was_tuned_on: NDArray[np.bool_],
) -> Cache:
    """The last three count the dataset's rows through all of its splits."""
    layouts = {name: plan.layout for name, plan in split_plans(dataset).items()}
    if header.adaptation and header.adaptation.images:
        tuned_on = np.flatnonzero(was_tuned_on[: len(dataset.train.ids)])
        layouts["train"] = layouts["train"].with_tuned_on(tuned_on)
        adapted = [dataset.class_names[label] for label in np.unique(dataset.train.labels[tuned_on])]
        header = header.changed(adaptation=header.adaptation.changed(classes=adapted))
    splits, start = {}, 0
    for name, split in dataset.splits.items():
        own = {row - start: why for row, why in left_out.items()}
        splits[name] = FilledSplit(layouts[name], features[start : start + len(split.ids)], own)
        start += len(split.ids)
    if cache.views():
        note("Views are drawn by row, so they are made afresh: those of this command now, any others when asked for.")
    return replace_cache(cache, header, classes, splits)


def rename_classes(cache: Cache, names: list[str], header: CacheHeader, backbone: Backbone) -> Cache:
    """For a dataset that has changed in nothing else."""
    if adaptation := header.adaptation:
        renamed = [new for old, new in zip(cache.class_names, names, strict=True) if old in adaptation.classes]
        header = header.changed(adaptation=adaptation.changed(classes=renamed))
    return replace_classes(cache, header, continued_class_columns(cache, backbone, names))
