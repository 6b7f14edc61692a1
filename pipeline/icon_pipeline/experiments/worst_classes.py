"""A run's worst classes, with their most confident mistakes."""

import io
from dataclasses import dataclass

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.datasets.images import content_key, flatten, read_image
from icon_pipeline.encoding.pixels import fit
from icon_pipeline.runs.evaluation import TestedRows, tested_rows
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.assessments import ByClass, ClassScores
from icon_pipeline.schema.features import Preprocessing

CLASSES_SHOWN, MISTAKES_SHOWN = 6, 6
THUMBNAIL = Preprocessing(size=128, interpolation="bicubic", mean=(), std=())


@dataclass(frozen=True)
class ShownMistake:
    predicted: str
    probability: float
    path: str | None  # this and the thumbnail, where the image is at hand
    jpeg: bytes | None


@dataclass(frozen=True)
class WorstClass:
    name: str
    scores: ClassScores
    mistakes: list[ShownMistake]


def worst_classes(run: Run, classes: ByClass) -> list[WorstClass]:
    names, arrays = run.results().class_order, run.history().arrays
    labels, predicted, confidences = (arrays[key].numpy() for key in ("labels", "predictions", "confidences"))
    try:
        tested = tested_rows(run, run.find_cache())
    except IconError:
        tested = None
    recalls = [(found.recall, name) for name, found in classes.per_class.items() if found.recall is not None]
    worst = []
    for name in [name for recall, name in sorted(recalls) if recall < 100][:CLASSES_SHOWN]:
        wrong = np.flatnonzero((labels == names.index(name)) & (predicted != labels))
        mistakes = [
            ShownMistake(names[predicted[row]], float(confidences[row]), *_image(tested, row))
            for row in wrong[np.argsort(-confidences[wrong])][:MISTAKES_SHOWN]
        ]
        worst.append(WorstClass(name, classes.per_class[name], mistakes))
    return worst


def _image(tested: TestedRows | None, row: int) -> tuple[str | None, bytes | None]:
    """A file that has been edited since is not the image that was mistaken."""
    if tested is None or (position := tested.positions[row]) < 0:
        return None, None
    cache, rows = tested.cache, tested.rows
    if cache.header.images_folder is None or rows.contents is None:
        return None, None
    name = str(cache.table(tested.split).column("source_id")[rows.numbers[position]])
    path, jpeg = str(cache.path / cache.header.images_folder / name), io.BytesIO()
    if content_key(path) != rows.contents[position]:
        return None, None
    fit(flatten(read_image(path)), THUMBNAIL).save(jpeg, "JPEG", quality=80)
    return name, jpeg.getvalue()
