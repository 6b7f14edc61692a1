"""`icon predict`: labels for files and folders."""

from collections.abc import Sequence
from pathlib import Path

import torch

from icon_core.errors import IconError, some
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.model import Model
from icon_pipeline.operations.images import encode_images, encoder_of, image_tower_of
from icon_pipeline.schema.models import Answer, CheckedPrediction, NoPrediction, Prediction


def predict(
    model: Model,
    paths: Sequence[Path],
    top_k: int = 1,
    weights: Path | None = None,
    spec: str | None = None,
    strict: bool = False,
    reject: float | None = None,
) -> list[Prediction]:
    """One entry for each image. `reject` is the share of the known classes' images that may be marked unknown."""
    check_options(model, top_k, reject)  # before the slow part
    if missing := [path for path in paths if not path.exists()]:
        raise IconError(f"There is no file or folder at {some(missing)}.")
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [str(path)])]
    if not files:
        raise IconError(f"Found no images in {some(paths)}.")
    names = [as_text(file) for file in files]
    encoder = encoder_of(model, image_tower_of(model, weights, spec))
    features, unreadable = encode_images(encoder, model, files, names, strict)
    if not model.learner.calibrated:
        note(f"The probabilities of {model.method} are not calibrated.")
    return predictions(model, torch.from_numpy(features), names, unreadable, top_k, reject)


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
    entries: list[Prediction] = []
    for row, name in enumerate(names):
        if row in unreadable:
            why = unreadable[row]
            entries.append(NoPrediction(path=name, label=None, probability=None, top=[], novelty=None, error=why))
            continue
        labels, values, novelty = next(answers)
        top = [Answer(label=model.class_names[label], probability=p) for label, p in zip(labels, values, strict=True)]
        entry = Prediction(path=name, label=top[0].label, probability=top[0].probability, top=top, novelty=novelty)
        if reject is not None and novelty is not None:
            entry = CheckedPrediction(**dict(entry), unknown=novelty > 1 - reject)
        entries.append(entry)
    return entries
