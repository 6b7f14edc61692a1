"""`icon evaluate MODEL`: a model on labelled images or features, alone or against an older one."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_core.metrics import bootstrap_interval
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.labels import canonical
from icon_pipeline.model.model import Model
from icon_pipeline.operations.features import LabelledSource
from icon_pipeline.records import Frozen
from icon_pipeline.runs.evaluation import ByClass
from icon_pipeline.runs.store import load_model


class Mistake(Frozen):
    path: str
    label: str
    predicted: str
    probability: float


class Change(Frozen):
    """Images that only the newer model gets right, and that only the older does."""

    won: int
    lost: int


class Against(Change):
    model: str
    accuracy: float
    per_class: dict[str, Change]
    lost_images: list[Mistake]  # the most confident first


class OldClasses(Frozen):
    """The accuracy on the images of the classes that the older model knows."""

    images: int
    before: float
    after: float
    interval: tuple[float, float]  # of after less before: 95%, by a paired bootstrap over the images


class NewClasses(Frozen):
    """The same for the classes that only the newer model knows."""

    images: int
    accuracy: float


class Assessment(ByClass):
    """What `icon evaluate` prints of a model."""

    model: str
    images: int
    accuracy: float
    mistakes: list[Mistake]  # the most confident first
    unknown_classes: list[str]  # to the model, so that their images count as wrong
    learned_images: int  # which the model was trained on
    against: Against | None = None
    old_classes: OldClasses | None = None
    new_classes: NewClasses | None = None


@dataclass(frozen=True)
class Answers:
    """For each image: its label as the model spells it, the model's label for it, and that one's probability."""

    labels: list[str]
    predicted: list[str]
    probabilities: list[float]

    @classmethod
    def of(cls, model: Model, rows: Rows) -> "Answers":
        if not len(rows.labels):
            raise IconError("There are no test rows to evaluate on. Give labelled images with --dataset.")
        known = model.all_names
        spelling = {canonical(name): name for name in known}
        names = [spelling.get(canonical(name), name) for name in rows.class_names]
        probabilities, best = (column[:, 0].tolist() for column in model.top(torch.from_numpy(rows.features)))
        return cls([names[label] for label in rows.labels], [known[label] for label in best], probabilities)

    @property
    def hits(self) -> NDArray[np.bool_]:
        return np.array([label == answer for label, answer in zip(self.labels, self.predicted, strict=True)], bool)

    def mistakes(self, ids: NDArray[Any], among: NDArray[np.bool_] | bool = True) -> list[Mistake]:
        rows = sorted(np.flatnonzero(~self.hits & among).tolist(), key=lambda row: -self.probabilities[row])
        return [
            Mistake(path=ids[r], label=self.labels[r], predicted=self.predicted[r], probability=self.probabilities[r])
            for r in rows
        ]


def assess(path: Path, against: Path | None, labelled: LabelledSource, device: torch.device) -> Assessment:
    model = load_model(path, device)
    older = load_model(against, device) if against else None
    rows = labelled.to_test(model)
    now = Answers.of(model, rows)
    found = assessment(path, model, rows, now)
    if older is None:
        return found
    then = Answers.of(older, labelled.to_test(older))
    is_old = np.isin(then.labels, older.all_names)
    hits = now.hits
    is_new = ~is_old & np.isin(now.labels, model.all_names)
    new = NewClasses(images=int(is_new.sum()), accuracy=100 * hits[is_new].mean()) if is_new.any() else None
    return found.changed(
        against=_against(str(against), then, now, rows.ids),
        old_classes=_old_classes(then.hits[is_old], hits[is_old]) if is_old.any() else None,
        new_classes=new,
    )


def assessment(path: Path, model: Model, rows: Rows, answers: Answers) -> Assessment:
    return Assessment(
        **dict(ByClass.of(model.all_names, answers.labels, answers.predicted)),
        model=str(path),
        images=len(answers.labels),
        accuracy=100 * answers.hits.mean(),
        mistakes=answers.mistakes(rows.ids),
        unknown_classes=sorted(set(answers.labels) - set(model.all_names)),
        learned_images=int((model.ledger.learned_as(rows) >= 0).sum()),
    )


def _old_classes(before: NDArray[np.bool_], after: NDArray[np.bool_]) -> OldClasses:
    low, high = bootstrap_interval(100 * (after.astype(float) - before) / len(after))
    return OldClasses(images=len(after), before=100 * before.mean(), after=100 * after.mean(), interval=(low, high))


def _against(path: str, then: Answers, now: Answers, ids: NDArray[Any]) -> Against:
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
