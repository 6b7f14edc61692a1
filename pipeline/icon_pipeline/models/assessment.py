"""`icon evaluate MODEL`: a model on labelled images or features, alone or against an older one."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.summary import announce
from icon_pipeline.models.images import image_tower_of
from icon_pipeline.models.lessons import Lesson, encoded_split, lesson_from_cache
from icon_pipeline.models.model import Model
from icon_pipeline.models.names import canonical
from icon_pipeline.schema.assessments import Against, Assessment, ByClass, Change, Mistake
from icon_pipeline.schema.features import FeatureSource


@dataclass(frozen=True)
class Examined:
    path: Path
    model: Model
    lesson: Lesson  # the images as this model's backbone sees them

    def answers(self) -> tuple[list[str], list[str], list[float]]:
        """Each image's label as the model spells it, the model's label for it, and that one's probability."""
        if not len(self.lesson.labels):
            raise IconError("There are no test rows to evaluate on. Give labelled images with --dataset.")
        spelling = {canonical(name): name for name in self.model.class_names}
        names = [spelling.get(canonical(name), name) for name in self.lesson.names]
        probabilities, best = (column[:, 0].tolist() for column in self.model.top(self.lesson.features))
        return [names[label] for label in self.lesson.labels], [self.model.class_names[c] for c in best], probabilities


@dataclass
class TestSet:
    """A cache's test split, a dataset's, or all of a dataset that has none."""

    dataset: str | None
    root: Path | None
    choices: ReadingChoices
    cache: Path | None
    weights: Path | None
    spec: str | None
    strict: bool
    _encoded: tuple[FeatureSource | None, Lesson] | None = None

    def examined(self, path: Path, model: Model) -> Examined:
        if bool(self.cache) == bool(self.dataset):
            raise IconError("To test a model, give either --dataset with labelled images or --cache with features.")
        if self.cache:
            return Examined(path, model, lesson_from_cache(model, self.cache, "test"))
        if self._encoded is None or self._encoded[0] != model.source:
            source, backbone = model.source, image_tower_of(model, self.weights, self.spec)
            images = load_dataset(str(self.dataset), self.root, test_share=0, choices=self.choices)
            if self._encoded is None:
                announce(images)
            split = images.test if images.test.ids else images.train
            self._encoded = source, encoded_split(model, images, split, backbone, self.strict)
        return Examined(path, model, self._encoded[1])


def assess(newer: Examined, older: Examined | None = None) -> Assessment:
    model, lesson = newer.model, newer.lesson
    labels, predicted, probabilities = newer.answers()
    hits = np.array(labels) == np.array(predicted)
    mistakes = [
        Mistake(path=lesson.ids[row], label=labels[row], predicted=predicted[row], probability=probabilities[row])
        for row in np.flatnonzero(~hits).tolist()
    ]
    assert lesson.keys is not None
    return Assessment(
        **dict(ByClass.of(model.class_names, labels, predicted)),
        model=str(newer.path),
        images=len(labels),
        accuracy=100 * hits.mean(),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.probability),
        unknown_classes=sorted(set(labels) - set(model.class_names)),
        learned_images=int((model.ledger.learned_as(lesson.keys) >= 0).sum()),
        against=_against(older, labels, hits.tolist()) if older else None,
    )


def _against(older: Examined, labels: list[str], hits: list[bool]) -> Against:
    truths, predicted, _ = older.answers()
    earlier = [truth == answer for truth, answer in zip(truths, predicted, strict=True)]
    changes = Counter((label, now) for label, now, then in zip(labels, hits, earlier, strict=True) if now != then)
    per_class = {name: Change(won=changes[name, True], lost=changes[name, False]) for name in labels}
    return Against(
        model=str(older.path),
        accuracy=100 * sum(earlier) / len(earlier),
        won=sum(change.won for change in per_class.values()),
        lost=sum(change.lost for change in per_class.values()),
        per_class=per_class,
    )
