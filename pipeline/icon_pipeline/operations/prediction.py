"""`icon predict`: labels for files and folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, some
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.folders import find_images
from icon_pipeline.data.images import image_digest
from icon_pipeline.digests import positions_of
from icon_pipeline.encode.encoder import Encoded, report_unreadable
from icon_pipeline.environment import log
from icon_pipeline.io import as_text
from icon_pipeline.model.model import Model
from icon_pipeline.operations.features import cache_for, encode_images, encoder_of
from icon_pipeline.records import Frozen


class Answer(Frozen):
    label: str
    probability: float


class Prediction(Frozen):
    path: str | None  # None for an image that was given in memory
    label: str | None
    probability: float | None
    top: list[Answer]
    novelty: float | None


class CheckedPrediction(Prediction):
    unknown: bool  # whether `--reject` marks it


class NoPrediction(Prediction):
    error: str  # why the image cannot be read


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
    opened = cache_for(model, cache) if cache else None
    cached = list(map(opened.load, opened.splits)) if opened else []
    if paths:
        if not (files := [file for path in paths for file in (find_images(path) if path.is_dir() else [str(path)])]):
            raise IconError(f"Found no images in {some(paths)}.")
        names = list(map(as_text, files))
        encoded = _features_of(model, files, cached, weights, spec)
    else:
        names = [path for rows in cached for path in rows.paths]
        encoded = Encoded(np.concatenate([rows.features for rows in cached]), {})
    report_unreadable(names, encoded.left_out, strict or len(encoded.left_out) == len(names))
    if not model.learner.calibrated:
        log.info(f"The probabilities of {model.method} are not calibrated.")
    if reject and model.named:
        log.info("Novelty knows only the learned classes, so --reject also marks images of those that are only named.")
    return predictions(model, encoded, names, top_k, reject)


def _features_of(model: Model, files: list[str], cached: list[Rows], weights: Path | None, spec: str | None) -> Encoded:
    features = np.full((len(files), model.space.dimensions), np.nan, np.float16)
    digests = list(map(image_digest, files)) if cached else []
    for rows in cached:
        places = positions_of(digests, np.asarray(rows.digests))
        features[places >= 0] = rows.features[places[places >= 0]]
    if not (new := np.flatnonzero(np.isnan(features[:, 0])).tolist()):
        return Encoded(features, {})
    features[new], left_out = encode_images(encoder_of(model, weights, spec), model, [files[row] for row in new])
    return Encoded(features, {new[row]: why for row, why in left_out.items()})


def check_options(model: Model, top_k: int, reject: float | None) -> None:
    if top_k < 1:
        raise IconError("--top-k must be 1 or more.")
    if reject is not None:
        if not 0 < reject < 1:
            raise IconError("--reject is a share between 0 and 1, such as 0.05.")
        model.required_novelty(torch.ones(1, model.space.dimensions))


def predictions(
    model: Model, encoded: Encoded, names: Sequence[str | None], top_k: int, reject: float | None
) -> list[Prediction]:
    features = torch.from_numpy(np.delete(encoded.features, list(encoded.left_out), axis=0))
    probabilities, classes = model.top(features, top_k)
    found = model.novelty(features)
    novelties = [None] * len(features) if found is None else found.tolist()
    answers = zip(classes.tolist(), probabilities.tolist(), novelties, strict=True)
    entries = list[Prediction]()
    classes_known = model.all_names
    for row, name in enumerate(names):
        if why := encoded.left_out.get(row):
            entries.append(NoPrediction(path=name, label=None, probability=None, top=[], novelty=None, error=why))
            continue
        labels, values, novelty = next(answers)
        top = [Answer(label=classes_known[label], probability=p) for label, p in zip(labels, values, strict=True)]
        entry = Prediction(path=name, label=top[0].label, probability=top[0].probability, top=top, novelty=novelty)
        if reject is not None and novelty is not None:
            entry = CheckedPrediction(**dict(entry), unknown=novelty > 1 - reject)
        entries.append(entry)
    return entries
