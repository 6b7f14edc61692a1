"""Bringing a cache up to date with its dataset. Only images of new content are encoded.

They go into a table inside the old cache, which stays whole and usable until the new one takes its place.
"""

import shutil

import numpy as np

from icon_pipeline.backbones.text import embed_classes
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.replacing import GROWTH, FilledSplit, replace_cache
from icon_pipeline.cache.writer import Layout, class_columns, update_columns
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.filling import Filler
from icon_pipeline.ingest.growth import Match, StoredRows, joined
from icon_pipeline.ingest.plans import Plan, split_plans
from icon_pipeline.schema.caches import CacheHeader
from icon_pipeline.storage.digests import digest, positions_of


def update_cache(
    cache: Cache, stored: StoredRows, dataset: ImageDataset, header: CacheHeader, filler: Filler
) -> tuple[Cache, int]:
    """The new cache, and how many images were encoded for it."""
    whole = joined(dataset)
    match = Match.of(stored, whole)
    features = np.concatenate([cache.table(name).read_what_there_is() for name in SPLITS])[match.same_content]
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

    count, layouts = len(dataset.train.ids), {name: plan.layout for name, plan in split_plans(dataset).items()}
    if header.adaptation and header.adaptation.images:
        tuned_on = np.flatnonzero(((match.same_row >= 0) & stored.tuned_on[match.same_row])[:count])
        layouts["train"] = layouts["train"].with_tuned_on(tuned_on)
        classes = [dataset.class_names[label] for label in np.unique(whole.labels[tuned_on])]
        header = header.changed(adaptation=header.adaptation.changed(classes=classes))
    splits = {
        "train": FilledSplit(layouts["train"], features[:count], {r: why for r, why in left_out.items() if r < count}),
        "test": FilledSplit(layouts["test"], features[count:], {r - count: why for r, why in left_out.items()}),
    }
    if cache.views():
        note("Views are drawn by row, so they are made afresh: those of this command now, any others when asked for.")
    columns = {**_class_columns(cache, dataset, filler), **update_columns(cache.backbone_update)}
    return replace_cache(cache, header, columns, splits), encoded


def _class_columns(cache: Cache, dataset: ImageDataset, filler: Filler) -> Columns:
    settings, texts = cache.header.settings.text, None
    if settings and cache.text_embeddings is not None:
        earlier = positions_of(np.array(dataset.class_names), np.array(cache.class_names))
        texts, names = cache.text_embeddings[earlier], dataset.prompt_names
        if new := np.flatnonzero(earlier < 0).tolist():
            texts[new] = embed_classes(filler.backbone, settings, [names[label] for label in new])
    return class_columns(dataset.class_names, texts)
