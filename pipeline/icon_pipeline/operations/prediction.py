"""`icon predict`: labels for files and folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.datasets.images import as_text, content_key
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.model import Model
from icon_pipeline.operations.images import encode_images, encoder_of, image_tower_of
from icon_pipeline.operations.lessons import cache_for
from icon_pipeline.schema.models import Answer, CheckedPrediction, NoPrediction, Prediction
from icon_pipeline.storage.digests import positions_of
from icon_pipeline.storage.presence import require_present


def predict(
    model: Model,
    paths: Sequence[Path],
    top_k: int = 1,
    weights: Path | None = None,
    spec: str | None = None,
    strict: bool = False,
    reject: float | None = None,
    cache: Path | None = None,
) -> list[Prediction]:
    """One entry for each image at `paths`, or else for each of the `cache`. What that holds is not encoded again.

    `reject` is the share of the known classes' images that may be marked unknown.
    """
    check_options(model, top_k, reject)  # before the slow part
    if not paths and not cache:
        raise IconError("Give image files or folders to label, or a --cache.")
    cached = _all_rows(cache_for(model, cache)) if cache else []
    if paths:
        names, features, unreadable = _features_of(model, _files_at(paths), cached, weights, spec, strict)
    else:
        names, unreadable = [path for rows in cached for path in rows.paths], {}
        features = np.concatenate([rows.features for rows in cached])
    if not model.learner.calibrated:
        note(f"The probabilities of {model.method} are not calibrated.")
    if reject and model.named:
        note("Novelty knows only the learned classes, so --reject also marks images of those that are only named.")
    return predictions(model, torch.from_numpy(features), names, unreadable, top_k, reject)


def _all_rows(cache: Cache) -> list[Rows]:
    return [cache.load(split) for split in cache.splits]


def _files_at(paths: Sequence[Path]) -> list[str]:
    require_present("file or folder", *paths)
    if not (files := [file for path in paths for file in (find_images(path) if path.is_dir() else [str(path)])]):
        raise IconError(f"Found no images in {some(paths)}.")
    return files


def _features_of(
    model: Model, files: list[str], cached: list[Rows], weights: Path | None, spec: str | None, strict: bool
) -> tuple[list[str], NDArray[np.float16], dict[int, str]]:
    """The files' names, the features of the readable ones, and why each of the others is not."""
    names, features = [as_text(file) for file in files], np.zeros((len(files), model.space.dimensions), np.float16)
    is_new, unreadable = np.ones(len(files), bool), dict[int, str]()
    keys = np.array([content_key(file) for file in files if cached], dtype=np.int64)
    for rows in cached:
        places = positions_of(keys, rows.image_keys())
        features[places >= 0], is_new[places >= 0] = rows.features[places[places >= 0]], False
    if new := np.flatnonzero(is_new).tolist():
        encoder = encoder_of(model, image_tower_of(model, weights, spec))
        wanted = [files[row] for row in new], [names[row] for row in new]
        encoded, failed = encode_images(encoder, model, *wanted, strict, others=len(files) - len(new))
        features[np.delete(new, list(failed))] = encoded
        unreadable = {new[position]: why for position, why in failed.items()}
    return names, np.delete(features, list(unreadable), axis=0), unreadable


def check_options(model: Model, top_k: int, reject: float | None) -> None:
    if top_k < 1:
        raise IconError("--top-k must be 1 or more.")
    if reject is not None:
        if not 0 < reject < 1:
            raise IconError("--reject is a share between 0 and 1, such as 0.05.")
        model.required_novelty(torch.ones(1, model.space.dimensions))


def predictions(
    model: Model,
    features: torch.Tensor,
    names: Sequence[str | None],
    unreadable: dict[int, str],
    top_k: int,
    reject: float | None,
) -> list[Prediction]:
    """`features` has a row for each name that is not `unreadable`."""
    probabilities, classes = model.top(features, top_k)
    found = model.novelty(features)
    novelties = [None] * len(features) if found is None else found.tolist()
    answers = zip(classes.tolist(), probabilities.tolist(), novelties, strict=True)
    entries, classes_known = list[Prediction](), model.all_names
    for row, name in enumerate(names):
        if row in unreadable:
            why = unreadable[row]
            entries.append(NoPrediction(path=name, label=None, probability=None, top=[], novelty=None, error=why))
            continue
        labels, values, novelty = next(answers)
        top = [Answer(label=classes_known[label], probability=p) for label, p in zip(labels, values, strict=True)]
        entry = Prediction(path=name, label=top[0].label, probability=top[0].probability, top=top, novelty=novelty)
        if reject is not None and novelty is not None:
            entry = CheckedPrediction(**dict(entry), unknown=novelty > 1 - reject)
        entries.append(entry)
    return entries
