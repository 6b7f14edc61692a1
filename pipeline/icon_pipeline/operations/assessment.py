"""`icon evaluate MODEL`: a model on labelled images or features, alone or against an older one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_core.metrics import bootstrap_interval
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Labelled, Lesson
from icon_pipeline.operations.names import canonical
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.assessments import Against, Assessment, ByClass, Change, Mistake, NewClasses, OldClasses


@dataclass(frozen=True)
class Answers:
    """For each image: its label as the model spells it, the model's label for it, and that one's probability."""

    labels: list[str]
    predicted: list[str]
    probabilities: list[float]

    @classmethod
    def of(cls, model: Model, lesson: Lesson) -> "Answers":
        if not len(lesson.labels):
            raise IconError("There are no test rows to evaluate on. Give labelled images with --dataset.")
        known = model.all_names
        spelling = {canonical(name): name for name in known}
        names = [spelling.get(canonical(name), name) for name in lesson.names]
        probabilities, best = (column[:, 0].tolist() for column in model.top(lesson.features))
        return cls([names[label] for label in lesson.labels], [known[label] for label in best], probabilities)

    @property
    def hits(self) -> NDArray[np.bool_]:
        return np.array([label == answer for label, answer in zip(self.labels, self.predicted, strict=True)], bool)

    def mistakes(self, ids: Sequence[str], among: NDArray[np.bool_] | bool = True) -> list[Mistake]:
        rows = sorted(np.flatnonzero(~self.hits & among).tolist(), key=lambda row: -self.probabilities[row])
        return [
            Mistake(path=ids[r], label=self.labels[r], predicted=self.predicted[r], probability=self.probabilities[r])
            for r in rows
        ]


def assess(path: Path, against: Path | None, labelled: Labelled, device: torch.device) -> Assessment:
    model, older = load_model(path, device), load_model(against, device) if against else None
    lesson = labelled.to_test(model)
    now = Answers.of(model, lesson)
    found = assessment(path, model, lesson, now)
    if older is None:
        return found
    then = Answers.of(older, labelled.to_test(older))
    is_old, hits = np.isin(then.labels, older.all_names), now.hits
    is_new = ~is_old & np.isin(now.labels, model.all_names)
    new = NewClasses(images=int(is_new.sum()), accuracy=100 * hits[is_new].mean()) if is_new.any() else None
    return found.changed(
        against=_against(str(against), then, now, lesson.ids),
        old_classes=_old_classes(then.hits[is_old], hits[is_old]) if is_old.any() else None,
        new_classes=new,
    )


def assessment(path: Path, model: Model, lesson: Lesson, answers: Answers) -> Assessment:
    return Assessment(
        **dict(ByClass.of(model.all_names, answers.labels, answers.predicted)),
        model=str(path),
        images=len(answers.labels),
        accuracy=100 * answers.hits.mean(),
        mistakes=answers.mistakes(lesson.ids),
        unknown_classes=sorted(set(answers.labels) - set(model.all_names)),
        learned_images=int((lesson.learned_as(model.ledger) >= 0).sum()),
        against=None,
        old_classes=None,
        new_classes=None,
    )


def _old_classes(before: NDArray[np.bool_], after: NDArray[np.bool_]) -> OldClasses:
    low, high = bootstrap_interval(100 * (after.astype(float) - before) / len(after))
    return OldClasses(images=len(after), before=100 * before.mean(), after=100 * after.mean(), interval=(low, high))


def _against(path: str, then: Answers, now: Answers, ids: Sequence[str]) -> Against:
    earlier = then.hits
    rows = zip(now.labels, now.hits.tolist(), earlier.tolist(), strict=True)
    changes = Counter((label, hit) for label, hit, was_hit in rows if hit != was_hit)
    per_class = {name: Change(won=changes[name, True], lost=changes[name, False]) for name in dict.fromkeys(now.labels)}
    return Against(
        model=path,
        accuracy=100 * earlier.mean(),
        won=sum(change.won for change in per_class.values()),
        lost=sum(change.lost for change in per_class.values()),
        per_class=per_class,
        lost_images=now.mistakes(ids, earlier),
    )
