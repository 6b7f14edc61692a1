"""`--unlabelled`: a folder of images that have no labels yet."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.datasets.archives import is_archive, stem_of, unpacked
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.images import as_text, content_key
from icon_pipeline.datasets.tree import find_images


def with_pile(dataset: ImageDataset | None, path: Path) -> ImageDataset:
    """The ids lead from the dataset's own folder, so that an image keeps its id when a correction labels it."""
    if not (path.is_dir() or (path.is_file() and is_archive(path))):
        raise IconError(f"--unlabelled takes a folder or an archive of images, and there is none at {path}.")
    folder = path.absolute() if path.is_dir() else unpacked(path)
    if dataset is None:
        dataset = replace(
            ImageDataset.of_a_pile(as_text(stem_of(path.resolve())), ImageSplit.without_labels()), folder=folder
        )
    top, own = dataset.folder or dataset.train.folder(), dataset.unlabelled
    listed = {image for split in dataset.splits.values() for image in split.images if isinstance(image, str)}
    found = [(image, _id_of(image, folder, top)) for image in find_images(folder) if image not in listed]
    if not (found or listed or dataset.train.ids):
        raise IconError(f"Found no images in {path}.")
    return replace(dataset, unlabelled=ImageSplit.without_labels([*zip(own.images, own.ids, strict=True), *found]))


def _id_of(image: str, folder: Path, top: Path | None) -> str:
    if top is None:
        return as_text(image)
    return as_text(Path(os.path.relpath(folder.resolve() / Path(image).relative_to(folder), top.resolve())).as_posix())


def without_labelled_copies(dataset: ImageDataset) -> ImageDataset:
    """An image that was copied from the pile into a class has its label."""
    pile, whole = dataset.unlabelled, dataset.joined()
    assert pile.contents is not None and whole.contents is not None
    is_labelled = np.isin(pile.contents, whole.contents[whole.labels >= 0]) & (pile.contents != content_key(b""))
    return replace(dataset, unlabelled=pile.take(np.flatnonzero(~is_labelled)))
