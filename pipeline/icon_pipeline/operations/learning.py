"""`icon learn`: more classes, or more images of known ones, for an existing model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, some
from icon_core.limits import check_limit
from icon_core.scenarios.tasks import Indices, task_sizes
from icon_pipeline.config.parsing import find_classes
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.ledger import Ledger
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Labelled, Lesson
from icon_pipeline.operations.names import canonical, warn_of_lookalikes
from icon_pipeline.operations.saving import writing_model
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.models import Learned, Relabelled
from icon_pipeline.storage.digests import digest, positions_of


def learn_task(model: Model, lesson: Lesson, classes: Sequence[int]) -> None:
    """One task, made of the lesson's rows of `classes`. A class that the model knows by name merges in."""
    learner = model.learner
    position, names = _positions(model), [canonical(name) for name in lesson.names]
    if learner.sees_future and model.class_names:
        raise IconError(f"{model.method} learns all tasks at once, so it cannot add to a model.")
    new = list({names[label]: label for label in classes if names[label] not in position}.values())
    class_names = [*model.class_names, *(lesson.names[label] for label in new)]
    check_limit("classes", len(class_names), "The model")
    texts = model.texts
    if learner.uses_texts and new:
        if lesson.texts is None or lesson.texts.shape[1] != learner.space.text_dimensions:
            raise IconError(
                f"This model needs a text embedding of {learner.space.text_dimensions} dimensions for each new class, "
                "from the text encoder that it was trained with."
            )
        texts = lesson.texts[new] if texts is None else torch.cat([texts.cpu(), lesson.texts[new]])
    position |= {names[label]: len(model.class_names) + index for index, label in enumerate(new)}
    rows = np.flatnonzero(np.isin(lesson.labels, classes))
    labels = torch.tensor([position.get(name, -1) for name in names])[lesson.labels[rows]]
    tuned_on = None if lesson.tuned_on is None else lesson.tuned_on[rows]
    model.class_names, model.texts = class_names, texts
    model.learn(lesson.features[rows], labels, len(class_names), texts, tuned_on=tuned_on)
    if not learner.checks_itself:
        model.top(lesson.features[rows[:8]])  # raises if the last step diverged
    keys = None if lesson.keys is None else lesson.keys[rows]
    model.ledger = model.ledger.with_rows(labels.numpy(), len(class_names), keys)


def learn(
    source: Path, device: torch.device, labelled: Labelled, out: Path, wanted: Sequence[str] | None, tasks: int
) -> Learned:
    """`out` is replaced in one step at the very end, so it may be the `source`."""
    if tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if wanted is not None and not wanted:
        raise IconError("--classes names no class.")
    with writing_model(out) as save:
        model = load_model(source, device)
        lesson, known, before = labelled.to_learn(model), list(model.class_names), model.ledger
        classes = find_classes(wanted, lesson.names) if wanted else list(range(len(lesson.names)))
        if empty := [lesson.names[label] for label in np.setdiff1d(classes, lesson.labels)]:
            raise IconError(f"There is nothing to learn {some(empty)} from. Leave such classes out with --classes.")
        rows = np.flatnonzero(np.isin(lesson.labels, classes))
        fresh, relabelled = _not_yet_learned(model, lesson, rows)
        labels = np.where(np.isin(np.arange(len(lesson.labels)), fresh), lesson.labels, -1)
        ends = np.cumsum(task_sizes(len(classes), tasks))
        for group in np.split(classes, ends[:-1]):
            if present := group[np.isin(group, labels)].tolist():
                learn_task(model, replace(lesson, labels=labels), present)
        replaced = save(model)
    warn_of_lookalikes(known, model.class_names[len(known) :], out)
    gained = np.bincount(model.ledger.labels[len(before.labels) :], minlength=len(model.class_names)).tolist()
    _warn_of_unrecorded(before, known, gained)
    by_name = list(zip(model.class_names, gained, strict=True))
    return Learned(
        model=str(out),
        added=dict(by_name[len(known) :]),
        updated={name: count for name, count in by_name[: len(known)] if count},
        already_learned=not len(fresh),
        repeated=len(rows) - len(fresh),
        relabelled=relabelled,
        replaced=replaced,
        classes=len(model.class_names),
        state_bytes=model.state_bytes,
    )


def _warn_of_unrecorded(before: Ledger, names: list[str], gained: list[int]) -> None:
    recorded = np.bincount(before.labels, minlength=len(names)).tolist()
    if blind := [name for label, name in enumerate(names) if gained[label] and before.counts[label] != recorded[label]]:
        note(
            f"Warning: the model has no record of some images that it had learned as {some(blind)}, so any that "
            "were given again now count twice. If so, go back to the earlier model, and give only the new images."
        )


def _positions(model: Model) -> dict[str, int]:
    return {canonical(name): index for index, name in enumerate(model.class_names)}


def _not_yet_learned(model: Model, lesson: Lesson, rows: Indices) -> tuple[Indices, list[Relabelled]]:
    """Those of `rows` that are no image of the model's and no copy of an earlier one."""
    assert lesson.keys is not None
    names = [lesson.names[label] for label in lesson.labels[rows]]
    if model.lessons and digest(lesson.features[rows].numpy(), names) in model.lessons:
        return rows[:0], []
    keys, fresh, relabelled = lesson.keys[rows], [], []
    earlier = zip(lesson.learned_as(model.ledger)[rows].tolist(), positions_of(keys, keys).tolist(), strict=True)
    for position, (label, first) in enumerate(earlier):
        learned_as = model.class_names[label] if label >= 0 else names[first]
        if label < 0 and first == position:
            fresh.append(position)
        elif canonical(learned_as) != canonical(names[position]):
            relabelled.append(Relabelled(path=lesson.ids[rows[position]], label=names[position], learned_as=learned_as))
    return rows[fresh], relabelled
