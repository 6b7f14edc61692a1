"""`icon learn`: more classes, or more images of known ones, for an existing model."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, some
from icon_core.limits import check_limit
from icon_core.scenarios.tasks import task_sizes
from icon_pipeline.config.classes import find_classes
from icon_pipeline.models.lessons import Lesson
from icon_pipeline.models.model import Model, check_model_target
from icon_pipeline.schema.models import Learned
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.ownership import sole_writer


def learn_task(model: Model, lesson: Lesson, classes: Sequence[int]) -> None:
    """One task, made of the lesson's rows of `classes`. A class that the model knows by name merges in."""
    learner = model.learner
    position = {name: index for index, name in enumerate(model.class_names)}
    if learner.sees_future and model.class_names:
        raise IconError(f"{model.method} learns all tasks at once, so it cannot add to a model.")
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
    tuned_on = None if lesson.tuned_on is None else lesson.tuned_on[rows]
    model.learn(lesson.features[rows], labels, len(position), texts, tuned_on=tuned_on)
    if not learner.checks_itself:
        model.top(lesson.features[rows[:8]])  # raises if the last step diverged
    model.class_names, model.texts = list(position), texts


def learn(
    open_model: Callable[[], Model],
    read_lesson: Callable[[Model], Lesson],
    out: Path,
    wanted: Sequence[str] | None = None,
    tasks: int = 1,
) -> Learned:
    """`out` is replaced in one step at the very end, so it may be the file that the model is read from."""
    if tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if wanted is not None and not wanted:
        raise IconError("--classes names no class.")
    with sole_writer(out):
        check_model_target(out)
        model = open_model()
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
                learn_task(model, lesson, group.tolist())
            model.lessons.append(fingerprint)
        model.save(out)
    rows_by_name = {lesson.names[label]: counts[label] for label in classes}
    return Learned(
        model=str(out),
        added={name: count for name, count in rows_by_name.items() if name not in known},
        updated={name: count for name, count in rows_by_name.items() if name in known},
        already_learned=repeated,
        classes=len(model.class_names),
        state_bytes=model.state_bytes,
    )
