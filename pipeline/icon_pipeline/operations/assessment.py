"""`icon evaluate MODEL`: a model on labelled images or features, alone or against an older one."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Labelled, Lesson
from icon_pipeline.operations.names import canonical
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.assessments import Against, Assessment, ByClass, Change, Mistake


def assess(path: Path, against: Path | None, labelled: Labelled, device: torch.device) -> Assessment:
    model, older = load_model(path, device), load_model(against, device) if against else None
    lesson = labelled.to_test(model)
    labels, predicted, probabilities = _answers(model, lesson)
    hits = np.array(labels) == np.array(predicted)
    mistakes = [
        Mistake(path=lesson.ids[row], label=labels[row], predicted=predicted[row], probability=probabilities[row])
        for row in np.flatnonzero(~hits).tolist()
    ]
    return Assessment(
        **dict(ByClass.of(model.class_names, labels, predicted)),
        model=str(path),
        images=len(labels),
        accuracy=100 * hits.mean(),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.probability),
        unknown_classes=sorted(set(labels) - set(model.class_names)),
        learned_images=int((lesson.learned_as(model.ledger) >= 0).sum()),
        against=_against(str(against), older, labelled.to_test(older), labels, hits.tolist()) if older else None,
    )


def _answers(model: Model, lesson: Lesson) -> tuple[list[str], list[str], list[float]]:
    """Each image's label as the model spells it, the model's label for it, and that one's probability."""
    if not len(lesson.labels):
        raise IconError("There are no test rows to evaluate on. Give labelled images with --dataset.")
    spelling = {canonical(name): name for name in model.class_names}
    names = [spelling.get(canonical(name), name) for name in lesson.names]
    probabilities, best = (column[:, 0].tolist() for column in model.top(lesson.features))
    return [names[label] for label in lesson.labels], [model.class_names[label] for label in best], probabilities


def _against(path: str, older: Model, lesson: Lesson, labels: list[str], hits: list[bool]) -> Against:
    truths, predicted, _ = _answers(older, lesson)
    earlier = [truth == answer for truth, answer in zip(truths, predicted, strict=True)]
    changes = Counter((label, now) for label, now, then in zip(labels, hits, earlier, strict=True) if now != then)
    per_class = {name: Change(won=changes[name, True], lost=changes[name, False]) for name in labels}
    return Against(
        model=path,
        accuracy=100 * sum(earlier) / len(earlier),
        won=sum(change.won for change in per_class.values()),
        lost=sum(change.lost for change in per_class.values()),
        per_class=per_class,
    )
