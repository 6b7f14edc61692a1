"""Before a batch is learned: does the model take much of it for another class?"""

import numpy as np

from icon_core.scenarios import Indices
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Lesson
from icon_pipeline.schema.models import Doubt

CONFIDENT, FAMILIAR = 0.7, 0.75  # a probability, and a novelty
FEWEST_IMAGES, SHARE = 3, 1 / 3


def doubts_about(model: Model, lesson: Lesson, rows: Indices) -> list[Doubt]:
    """Any new class is taken for some known one, so its images count only where they also look familiar."""
    if len(rows) < FEWEST_IMAGES or not model.class_names:
        return []
    features, labels = lesson.features[rows], lesson.labels[rows]
    own = lesson.places_in(model.all_names)[labels]
    probabilities, best = (column[:, 0].numpy() for column in model.top(features))
    is_other = (best != own) & (best < len(model.class_names))
    if model.learner.calibrated:
        is_other &= probabilities >= CONFIDENT
    if (is_new := (own < 0) | (own >= len(model.class_names))).any():
        novelty = model.novelty(features)
        is_other &= ~is_new if novelty is None else ~is_new | (novelty.numpy() <= FAMILIAR)
    sizes, doubts = np.bincount(labels), []
    pairs, counts = np.unique(np.stack([labels, best], 1)[is_other], axis=0, return_counts=True)
    for label, other in pairs[counts >= np.maximum(FEWEST_IMAGES, SHARE * sizes[pairs[:, 0]])].tolist():
        paths = [lesson.ids[row] for row in rows[is_other & (labels == label) & (best == other)]]
        doubts.append(
            Doubt(label=lesson.names[label], images=int(sizes[label]), taken_for=model.class_names[other], paths=paths)
        )
    return doubts
