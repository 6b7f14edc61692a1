"""One more task for a model, or more classes by name."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from icon_core.errors import IconError, check_limit
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Lesson
from icon_pipeline.operations.names import canonical, places_of


def learn_task(model: Model, lesson: Lesson, classes: Sequence[int]) -> None:
    """One task, made of the lesson's rows of `classes`. A class that the model knows by name merges in."""
    learner = model.learner
    position, names = places_of(model.class_names), [canonical(name) for name in lesson.names]
    if learner.sees_future and model.class_names:
        raise IconError(f"{model.method} learns all tasks at once, so it cannot add to a model.")
    new = list({names[label]: label for label in classes if names[label] not in position}.values())
    class_names = [*model.class_names, *(lesson.names[label] for label in new)]
    check_limit("classes", len(class_names), "The model")
    texts = model.texts
    if learner.uses_texts and new:
        added = _texts_of(model, lesson, new)
        texts = added if texts is None else torch.cat([texts.cpu(), added])
    position |= {names[label]: len(model.class_names) + index for index, label in enumerate(new)}
    rows = np.flatnonzero(np.isin(lesson.labels, classes))
    labels = torch.tensor([position.get(name, -1) for name in names])[lesson.labels[rows]]
    tuned_on = None if lesson.tuned_on is None else lesson.tuned_on[rows]
    model.class_names, model.texts = class_names, texts
    model.named = {name: text for name, text in model.named.items() if canonical(name) not in position}
    model.learn(lesson.features[rows], labels, len(class_names), texts, tuned_on=tuned_on)
    if not learner.checks_itself:
        model.top(lesson.features[rows[:8]])  # raises if the last step diverged
    keys = None if lesson.keys is None else lesson.keys[rows]
    model.ledger = model.ledger.with_rows(labels.numpy(), len(class_names), keys)


def require_aligned_texts(model: Model) -> None:
    if not (model.learner.uses_texts and model.space.text_aligned):
        raise IconError(
            "A class by its name alone needs texts in the same space as the images, as CLIP gives them, and a method "
            "that uses them, such as icon. Give this model some images of the class."
        )


def add_named(model: Model, texts: Mapping[str, Tensor]) -> list[str]:
    """Returns the names that were new."""
    known = places_of(model.all_names)
    new = list({canonical(name): name for name in texts if canonical(name) not in known}.values())
    check_limit("classes", len(known) + len(new), "The model")
    model.named = model.named | {name: texts[name] for name in new}
    return new


def _texts_of(model: Model, lesson: Lesson, new: list[int]) -> Tensor:
    """A class that was named keeps the text that it has."""
    width, texts = model.learner.space.text_dimensions, dict[str, Tensor]()
    if lesson.texts is not None and lesson.texts.shape[1] == width:
        texts = dict(zip(map(canonical, lesson.names), lesson.texts, strict=True))
    texts |= {canonical(name): text for name, text in model.named.items()}
    wanted = [canonical(lesson.names[label]) for label in new]
    if not texts.keys() >= set(wanted):
        raise IconError(
            f"This model needs a text embedding of {width} dimensions for each new class, "
            "from the text encoder that it was trained with."
        )
    return torch.stack([texts[name] for name in wanted])
