"""An existing cache: it is checked, brought up to date with its dataset, and mended."""

from dataclasses import dataclass, replace

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.inner import inner_blocks
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.writer import refuse_changes, require_same
from icon_pipeline.datasets.corrections import NO_LABEL
from icon_pipeline.encoding.pixels import decode
from icon_pipeline.encoding.precision import FLOATING
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.extracting.order import Order
from icon_pipeline.ingest.filling.filler import Filler
from icon_pipeline.ingest.filling.plans import Plan
from icon_pipeline.ingest.tuning.applying import as_tuned_for
from icon_pipeline.ingest.updating.changes import StoredRows, in_words, is_unchanged
from icon_pipeline.ingest.updating.rows import rename_classes, update_cache
from icon_pipeline.ingest.updating.texts import new_class_columns
from icon_pipeline.schema.caches import Changes
from icon_pipeline.storage.migrations import CACHE


@dataclass(frozen=True)
class UpToDate:
    cache: Cache
    order: Order  # in which every image has kept its side of a drawn split
    rows_encoded: int = 0
    changes: Changes | None = None


def checked_backbone(cache: Cache, order: Order, backbone: Backbone) -> Backbone:
    """As the cache's first command had it. Refuses an order that asks for other features."""
    options, stored = order.options, cache.header.settings
    tuned = as_tuned_for(cache, backbone, options, order.first_task)
    if options.inner:
        tuned = tuned.joining((stored.backbone and stored.backbone.inner) or inner_blocks(backbone))
    was_auto = options.precision == "auto" and (stored.precision in FLOATING or "fast" in options.tuning)
    wanted = order.settings(tuned, stored.precision if was_auto else order.precision)
    # The images and the texts may change.
    require_same(cache, wanted.changed(dataset=stored.dataset.changed(per_class=options.per_class), text=stored.text))
    if cache.header.drawn_split and order.drawn_split:
        refuse_changes(cache.path, cache.header.drawn_split.differences(order.drawn_split))
    return tuned


def follow_dataset(cache: Cache, order: Order, filler: Filler) -> UpToDate:
    if is_unchanged(cache, order.dataset, order.identity.fingerprint):
        return UpToDate(cache, order)
    if not order.uncorrected.class_names:
        _require_only_a_pile(cache, order)
    stored = StoredRows(cache, order.dataset)
    order = Order(stored.with_splits_kept(order.given), order.options, order.text, order.corrections)
    dataset, header = order.dataset, order.with_its_dataset(cache.header, cache.path)
    if is_unchanged(cache, dataset, order.identity.fingerprint):
        if order.drawn_split and not cache.header.drawn_split:
            refuse_changes(cache.path, ["test_share or seed"])
        return UpToDate(cache, order)
    changes = stored.changes(dataset)
    if not stored.has_any_of(order.uncorrected):
        raise IconError(
            f"{cache.path} holds another dataset: no image is the same. Choose another --out, or delete it."
        )
    note(in_words(changes))
    as_named_before = replace(dataset, class_names=cache.class_names)
    if is_unchanged(cache, as_named_before, as_named_before.fingerprint()):
        return UpToDate(rename_classes(cache, dataset.class_names, header, filler.backbone), order, 0, changes)
    updated, encoded = update_cache(cache, stored, dataset, header, filler)
    return UpToDate(updated, order, encoded, changes)


def _require_only_a_pile(cache: Cache, order: Order) -> None:
    """Without its dataset, a cache would lose every image that has its label from there."""
    from_the_pile = [subject.content for subject in order.corrections if subject.label == NO_LABEL]
    table = cache.table("train")
    if table.rows and not (table.has("content") and np.isin(table.column("content"), from_the_pile).all()):
        raise IconError(f"{cache.path} holds a dataset's labelled images too. Give that --dataset as well.")


def retry_left_out(now: UpToDate, filler: Filler) -> UpToDate:
    """What stopped an image may have passed, as a lack of memory or of a decoder does."""
    cache, dataset = now.cache, now.order.dataset
    images = [split.images[row] for name, split in dataset.splits.items() for row in cache.table(name).left_out()]
    if all(isinstance(decode(image, filler.backbone.preprocessing), str) for image in images):
        return now
    note("Images that were left out can now be read.")
    updated, encoded = update_cache(cache, StoredRows(cache, dataset), dataset, cache.header, filler)
    return replace(now, cache=updated, rows_encoded=now.rows_encoded + encoded)


def mend_classes(cache: Cache, order: Order, backbone: Backbone) -> None:
    if cache.damaged_columns():
        cache.repair_columns(new_class_columns(backbone, cache.header.settings.text, order.dataset.class_names))


def note_the_folders(cache: Cache, order: Order) -> None:
    """The images may have moved without any other change. A cache of an older format is not rewritten for that."""
    now, keys = order.with_its_dataset(cache.header, cache.path), {"images_folder", "unlabelled_folder"}
    if cache.version == CACHE.version and now.model_dump(include=keys) != cache.header.model_dump(include=keys):
        cache.update(**now.model_dump(include=keys))


def plans_for(cache: Cache, order: Order) -> dict[str, Plan]:
    """Where the rows have changed since the tuning, a damaged `tuned_on` is mended by marking its whole classes."""
    table, train = cache.table("train"), order.plans["train"]
    if not table.has("tuned_on") or table.holds("tuned_on", train.layout.columns.get("tuned_on", np.zeros(0))):
        return order.plans
    adapted = cache.header.adaptation.classes if cache.header.adaptation else []
    rows = np.flatnonzero(np.isin(order.dataset.class_names, adapted)[train.split.labels])
    return order.plans | {"train": replace(train, layout=train.layout.with_tuned_on(rows))}
