"""What a report shows of a classifier's answers: each class's scores, and the mistakes with their pictures."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.operations.assessment import Answers, assessment
from icon_pipeline.operations.lessons import lesson_in
from icon_pipeline.operations.pictures import thumbnail
from icon_pipeline.runs.evaluation import tested_rows
from icon_pipeline.runs.folder import summary_of
from icon_pipeline.runs.store import Run, load_model
from icon_pipeline.schema.assessments import Assessment, ByClass
from icon_pipeline.schema.models import ModelSummary

PICTURE_SIDE = 224
SHOWN_ALONE, SHOWN_AMONG_OTHERS = 12, 4  # classes, and mistakes of each

Image = Callable[[int], tuple[str | None, bytes | None]]
"""From a row to its image's name and picture, as far as they are at hand."""


@dataclass(frozen=True)
class ShownMistake:
    predicted: str
    probability: float
    path: str | None
    jpeg: bytes | None


@dataclass(frozen=True)
class Findings:
    classes: ByClass
    mistakes: dict[str, list[ShownMistake]]  # the most confident ones, of the classes of the lowest recall
    wrong: int

    @classmethod
    def of(cls, names: list[str], answers: Answers, image: Image, most: int) -> "Findings":
        classes, wrong = ByClass.of(names, answers.labels, answers.predicted), np.flatnonzero(~answers.hits).tolist()
        recalls = sorted((one.recall, name) for name, one in classes.per_class.items() if one.recall is not None)
        mistakes: dict[str, list[ShownMistake]] = {name: [] for recall, name in recalls[:most] if recall < 100}
        for row in sorted(wrong, key=lambda row: -answers.probabilities[row]):
            if (shown := mistakes.get(answers.labels[row])) is not None and len(shown) < most:
                shown.append(ShownMistake(answers.predicted[row], answers.probabilities[row], *image(row)))
        return cls(classes, mistakes, len(wrong))


@dataclass(frozen=True)
class TestedModel:
    summary: ModelSummary
    assessment: Assessment
    findings: Findings


def tested_model(path: Path, cache: Path, device: torch.device) -> TestedModel:
    model = load_model(path, device)
    lesson = lesson_in(cache, "test", model)
    answers, keys = Answers.of(model, lesson), lesson.keys
    assert keys is not None

    def image(row: int) -> tuple[str, bytes | None]:
        return lesson.ids[row], thumbnail(lesson.paths[row], keys[row], PICTURE_SIDE)

    findings = Findings.of(model.all_names, answers, image, SHOWN_ALONE)
    return TestedModel(summary_of(path), assessment(path, model, lesson, answers), findings)


def findings_of(run: Run, cache: Path | None, is_alone: bool) -> Findings:
    names, arrays = run.results().class_order, run.history().arrays
    labels, predicted = ([names[label] for label in arrays[key].tolist()] for key in ("labels", "predictions"))
    answers = Answers(labels, predicted, arrays["confidences"].tolist())
    return Findings.of(names, answers, _images_of(run, cache), SHOWN_ALONE if is_alone else SHOWN_AMONG_OTHERS)


def _images_of(run: Run, cache: Path | None) -> Image:
    try:
        tested = tested_rows(run, run.find_cache(cache))
        rows, ids = tested.rows, tested.cache.ids(tested.split, tested.rows.numbers)
    except IconError:
        return lambda row: (None, None)

    def image(row: int) -> tuple[str | None, bytes | None]:
        if (at := tested.positions[row]) < 0:
            return None, None
        return ids[at], None if rows.contents is None else thumbnail(rows.paths[at], rows.contents[at], PICTURE_SIDE)

    return image
