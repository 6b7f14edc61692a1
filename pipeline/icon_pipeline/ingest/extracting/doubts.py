"""Warnings about images whose features will not say what their owner expects."""

from collections.abc import Sequence

import numpy as np

from icon_core.errors import plural, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.datasets.glances import glance_at
from icon_pipeline.datasets.summary import warn_of_copies, warn_of_two_labels
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.extracting.order import Order
from icon_pipeline.storage.digests import keys_of_rows, positions_of

IMAGES_SAMPLED = 256
OBLONG, MANY = 2, 0.2  # the long side over the short one, and the share of the images


def warn_of_images(order: Order, backbone: Backbone) -> int:
    """Returns how many test images are training images too."""
    whole, train, test = order.dataset.joined(), order.dataset.train, order.dataset.test
    assert whole.contents is not None and train.contents is not None and test.contents is not None
    warn_of_two_labels(whole.contents, whole.labels, whole.ids, "image")
    _warn_of_unread_parts(whole)
    if backbone.preprocessing.resize == "shortest" and not order.options.fit:
        _warn_of_cropping(whole)
    return warn_of_copies(train.contents, test.contents, test.ids, "image")


def warn_of_equal_features(cache: Cache) -> None:
    splits = {name: cache.load(name) for name in cache.splits}
    keys = np.concatenate([keys_of_rows(rows.features) for rows in splits.values()])
    contents, first = np.concatenate([rows.image_keys() for rows in splits.values()]), positions_of(keys, keys)
    if len(twins := np.flatnonzero(contents != contents[first])):
        ids = [one for name, rows in splits.items() for one in cache.ids(name, rows.numbers)]
        note(
            f"Warning: {plural(len(twins), 'image', 'gives/give')} the same features as a different file, such as "
            f"{ids[twins[0]]} and {ids[first[twins[0]]]}. "
            "They are one picture, or differ only in what is cropped or not read. See --fit."
        )


def _warn_of_cropping(split: ImageSplit) -> None:
    sizes = [glance.size for row in _sample(range(len(split.ids))) if (glance := glance_at(split.images[row]))]
    if len(kept := [min(size) / max(size) for size in sizes if max(size) >= OBLONG * min(size)]) > MANY * len(sizes):
        note(
            f"Warning: {len(kept) / len(sizes):.0%} of the images are so long that the crop keeps only their middle "
            f"{np.median(kept):.0%}. --fit squash or --fit pad keeps all, and --fit crop says that this is enough."
        )


def _warn_of_unread_parts(split: ImageSplit) -> None:
    """Each kind of file is sampled by itself, so that a few stacks among many photos are seen."""
    kinds: dict[str, list[int]] = {}
    for row, image in enumerate(split.images):
        kinds.setdefault(image.rpartition(".")[2].lower()[-4:] if isinstance(image, str) else "", []).append(row)
    glances = ((split.ids[row], glance_at(split.images[row])) for rows in kinds.values() for row in _sample(rows))
    if partial := [f"{name} ({glance.part_read})" for name, glance in glances if glance and glance.part_read]:
        note(f"Warning: only part of some files is read: {some(partial, 3)}. Save what matters as images of its own.")


def _sample(rows: Sequence[int]) -> Sequence[int]:
    return rows[:: -(-len(rows) // IMAGES_SAMPLED)]
