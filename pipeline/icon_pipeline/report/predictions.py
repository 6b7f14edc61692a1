"""A model's predictions, as a grid and as CSV."""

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


def predictions_csv(entries: Sequence[Prediction], with_rejection: bool, wide: bool) -> str:
    """One row for each label of each image, or if `wide` for each image."""
    rows, most = list[dict[str, object]](), max(len(entry.top) for entry in entries)
    for entry in entries:
        more: dict[str, object] = {"novelty": entry.novelty} if wide or with_rejection else {}
        more |= {"unknown": _is_unknown(entry)} if with_rejection else {}
        answers: Sequence[Answer | Prediction] = entry.top or [entry] * (most if wide else 1)
        if wide:
            rows.append({"path": entry.path} | _cells(entry) | more)
            for rank, answer in enumerate(answers[1:], 2):
                rows[-1] |= _cells(answer, f"_{rank}")
        else:
            rows += [{"path": entry.path, "rank": rank} | _cells(one) | more for rank, one in enumerate(answers, 1)]
    return as_csv(rows)


def _cells(answer: Answer | Prediction, suffix: str = "") -> dict[str, object]:
    return {f"label{suffix}": answer.label, f"probability{suffix}": answer.probability}


def _is_unknown(entry: Prediction) -> bool | None:
    return entry.unknown if isinstance(entry, CheckedPrediction) else None
