"""What `icon predict` found, as a grid and as CSV."""

from collections.abc import Sequence

from icon_pipeline.report.grids import Grid, as_csv
from icon_pipeline.report.summaries import number
from icon_pipeline.schema.models import Answer, CheckedPrediction, Prediction


def predictions_grid(entries: Sequence[Prediction]) -> Grid:
    rows = []
    for entry in entries:
        verdict = "unknown" if _is_unknown(entry) else ""
        rows.append(
            [entry.path or "", entry.label or "–", number(entry.probability, 3), number(entry.novelty, 3), verdict]
        )
        rows += [["", other.label, number(other.probability, 3), "", ""] for other in entry.top[1:]]
    shown = 3 + any(entry.novelty is not None for entry in entries) + any(map(_is_unknown, entries))
    header = ["Image", "Label", "Probability", "Novelty", "Rejected"]
    return Grid(header[:shown], {"": [row[:shown] for row in rows]}, text_columns=(0, 1, 4))


def predictions_csv(entries: Sequence[Prediction], with_rejection: bool) -> str:
    rows = []
    for entry in entries:
        rejection = {"novelty": entry.novelty, "unknown": _is_unknown(entry)} if with_rejection else {}
        answers: Sequence[Answer | Prediction] = entry.top or [entry]
        for rank, answer in enumerate(answers, 1):
            cells = {"path": entry.path, "rank": rank, "label": answer.label, "probability": answer.probability}
            rows.append(cells | rejection)
    return as_csv(rows)


def _is_unknown(entry: Prediction) -> bool | None:
    return entry.unknown if isinstance(entry, CheckedPrediction) else None
