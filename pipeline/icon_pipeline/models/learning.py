"""`icon learn`: more classes, or more images of known ones, for an existing model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError, some
from icon_core.limits import check_limit
from icon_core.scenario import task_sizes
from icon_pipeline.cache.reader import Cache
from icon_pipeline.files import Json, differences, digest, sole_writer
from icon_pipeline.models.model import Model, check_model_target
from icon_pipeline.progress import note
from icon_pipeline.runs.config import find_classes
from icon_pipeline.runs.store import load_model


@dataclass(frozen=True)
class Lesson:
    features: Tensor
    labels: NDArray[np.int64]  # positions in `names`
    names: list[str]
    texts: Tensor | None = None  # one row for each name


def teach(model: Model, lesson: Lesson, classes: Sequence[int]) -> None:
    """One task, made of the lesson's rows of `classes`. A class that the model knows by name merges in."""
    learner, position = (
        model.classifier.learner,
        {name: index for index, name in enumerate(model.class_names)},
    )
    if learner.sees_future and model.class_names:
        raise IconError(f"{model.classifier.method} learns all tasks at once, so it cannot add to a model.")
    new = [label for label in classes if lesson.names[label] not in position]
    check_limit("classes", len(position) + len(new), "The model")
    texts = model.texts
    if learner.uses_texts and new:
        if lesson.texts is None or lesson.texts.shape[1] != learner.space.text_dimensions:
            raise IconError(
                f"This model needs a text embedding of {learner.space.text_dimensions} dimensions for each new class, "
                "from the text encoder that it was trained with."
            )
        texts = lesson.texts[new] if texts is None else torch.cat([texts.cpu(), lesson.texts[new]])
    position |= {lesson.names[label]: len(position) + index for index, label in enumerate(new)}
    rows = np.flatnonzero(np.isin(lesson.labels, classes))
    labels = torch.tensor([position.get(name, -1) for name in lesson.names])[lesson.labels[rows]]
    model.classifier.learn(lesson.features[rows], labels, len(position), texts)
    model.classifier.top(lesson.features[rows[:8]])  # raises if the last step diverged
    model.class_names, model.texts = list(position), texts


def learn(
    source: Path,
    out: Path,
    device: torch.device,
    read_lesson: Callable[[Model], Lesson],
    wanted: Sequence[str] | None = None,
    tasks: int = 1,
) -> Json:
    """`out` is replaced in one step at the very end, so it may be `source` itself."""
    if tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if wanted is not None and not wanted:
        raise IconError("--classes names no class.")
    with sole_writer(out):
        check_model_target(out)
        model = load_model(source, device)
        lesson, known = read_lesson(model), set(model.class_names)
        counts = Counter(lesson.labels.tolist())
        classes = find_classes(wanted, lesson.names) if wanted else list(range(len(lesson.names)))
        if empty := [lesson.names[label] for label in classes if not counts[label]]:
            raise IconError(f"There is nothing to learn {some(empty)} from. Leave such classes out with --classes.")
        rows = np.flatnonzero(np.isin(lesson.labels, classes))
        fingerprint = digest(lesson.features[rows].numpy(), [lesson.names[label] for label in lesson.labels[rows]])
        # So that repeating a command that was killed just after its write does not count the rows twice.
        if repeated := fingerprint in model.lessons:
            classes = []
        else:
            for group in np.split(classes, np.cumsum(task_sizes(len(classes), tasks))[:-1]):
                teach(model, lesson, group.tolist())
            model.lessons.append(fingerprint)
        model.save(out)
    rows_by_name = {lesson.names[label]: counts[label] for label in classes}
    return {
        "model": str(out),
        "added": {name: count for name, count in rows_by_name.items() if name not in known},
        "updated": {name: count for name, count in rows_by_name.items() if name in known},
        "already_learned": repeated,
        "classes": len(model.class_names),
        "state_bytes": model.state_bytes,
    }


def lesson_from_cache(model: Model, path: Path) -> Lesson:
    cache, dimensions = Cache(path), model.classifier.learner.space.dimensions
    if cache.dimensions != dimensions:
        raise IconError(f"{path} has features of {cache.dimensions} dimensions, and the model takes {dimensions}.")
    own, theirs = model.source.get("backbone"), cache.settings["backbone"]
    if own and theirs and (changed := differences(own, theirs)):
        raise IconError(f"{path} was made with another backbone than the model ({'; '.join(changed)}).")
    if not (own and theirs):
        note("The backbone of imported features is not on record, so only their dimensions were checked.")
    own_text, their_text = model.source.get("text") or {}, cache.settings["text"] or {}
    encoders = {text["encoder"] for text in (own_text, their_text) if text.get("encoder")}
    fits = len(encoders) < 2 and (cache.text_aligned or not model.classifier.learner.space.text_aligned)
    train, texts = cache.load("train"), cache.text_embeddings
    return Lesson(
        torch.from_numpy(train.features),
        train.labels,
        cache.class_names,
        torch.from_numpy(texts) if texts is not None and fits else None,
    )


def lesson_from_images(model: Model, name: str, root: Path | None, weights: Path | None, strict: bool) -> Lesson:
    """All images are used, unless the dataset itself sets some aside for testing."""
    from icon_pipeline.backbones.text import embed_classes, text_settings
    from icon_pipeline.datasets import load_dataset
    from icon_pipeline.models.images import backbone_of, encode_images

    dataset, backbone = load_dataset(name, root, test_share=0), backbone_of(model, weights)
    texts, settings = None, model.source.get("text") or {}
    if model.classifier.learner.uses_texts:
        if not settings.get("encoder"):  # imported texts, which only an aligned backbone can continue
            settings = (settings.get("aligned") and text_settings(backbone, None, ())) or {}
        if settings:
            texts = torch.from_numpy(embed_classes(backbone, settings, dataset.prompt_names))
    features, unreadable = encode_images(model, backbone, dataset.train.images, dataset.train.ids, strict)
    return Lesson(
        torch.from_numpy(features),
        np.delete(dataset.train.labels, list(unreadable)),
        dataset.class_names,
        texts,
    )
