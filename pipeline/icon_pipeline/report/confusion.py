"""A confusion matrix that stays readable, however many classes there are."""

from dataclasses import dataclass

from icon_pipeline.schema.assessments import ByClass

MOST_CLASSES = 20


@dataclass(frozen=True)
class Matrix:
    names: list[str]
    counts: list[list[int]]  # (true, predicted). If it is partial, a last column has all other classes
    is_partial: bool


def confusion_matrix(found: ByClass) -> Matrix:
    """Of many classes, it has those of the most frequent confusions."""
    names = [name for name, scores in found.per_class.items() if scores.images or scores.precision is not None]
    if is_partial := len(names) > MOST_CLASSES:
        confused = (name for pair in found.confusions for name in (pair.label, pair.predicted))
        names = list(dict.fromkeys([*confused, *names]))[:MOST_CLASSES]
    pairs, counts = {(pair.label, pair.predicted): pair.images for pair in found.confusions}, []
    for name in names:
        scores = found.per_class[name]
        pairs[name, name] = round(scores.images * (scores.recall or 0) / 100)
        row = [pairs.get((name, other), 0) for other in names]
        counts.append([*row, scores.images - sum(row)] if is_partial else row)
    return Matrix(names, counts, is_partial)
