"""A model, its assessment and its predictions, in words and grids."""

from collections.abc import Sequence

from icon_core.errors import some
from icon_pipeline.report.caches import width_in_words
from icon_pipeline.report.grids import Grid, as_csv
from icon_pipeline.report.summaries import headline, number, size
from icon_pipeline.schema.assessments import Against, Assessment, ByClass
from icon_pipeline.schema.models import Answer, CheckedPrediction, ModelSummary, Prediction

ROWS_SHOWN = 10


def model_facts(summary: ModelSummary) -> dict[str, str]:
    source = summary.source
    backbone = source.backbone if source else None
    unfinished = " (stopped early)" if summary.kind == "run" and not summary.results else ""
    facts = {
        summary.kind.capitalize(): summary.path + unfinished,
        "Method": f"{summary.method}, after {summary.tasks_learned:,} tasks; {size(summary.state_bytes)}",
        "Backbone": f"{backbone.spec} at {backbone.preprocessing.size} px" if backbone else "not recorded",
        "Features": width_in_words(summary.dimensions, backbone) + (f", {source.precision}" if source else ""),
        "Classes": f"{summary.classes:,}: " + counted(summary.class_counts),
    }
    if backbone and backbone.update:
        facts["Backbone"] += ", tuned"
    if summary.results:
        facts["Results"] = ", ".join(f"{name} {value}" for name, value in list(headline(summary.results).items())[:3])
    return facts


def counted(counts: dict[str, int] | dict[str, int | None]) -> str:
    return some((name if count is None else f"{name} ({count:,} images)" for name, count in counts.items()), 20)


def classes_grid(found: ByClass, against: Against | None = None, most: int | None = None) -> Grid:
    """The classes that were tested, the lowest recall first."""
    tested = [(scores.recall, name) for name, scores in found.per_class.items() if scores.recall is not None]
    rows = []
    for _, name in sorted(tested)[:most]:
        scores = found.per_class[name]
        changes = [str(against.per_class[name].won), str(against.per_class[name].lost)] if against else []
        rows.append([name, f"{scores.images:,}", number(scores.recall, 1), number(scores.precision, 1), *changes])
    return Grid(["Class", "Images", "Recall", "Precision", *(["Won", "Lost"] if against else [])], {"": rows})


def confusions_grid(found: ByClass) -> Grid:
    rows = [
        [pair.label, pair.predicted, f"{pair.images} of {found.per_class[pair.label].images}"]
        for pair in found.confusions[:ROWS_SHOWN]
    ]
    return Grid(["Class", "Taken for", "Images"], {"": rows}, text_columns=(0, 1))


def mistakes_grid(found: Assessment) -> Grid:
    rows = [[one.path, one.label, one.predicted, number(one.probability, 3)] for one in found.mistakes[:ROWS_SHOWN]]
    notes = [f"--json lists all {len(found.mistakes):,} mistakes."] if len(found.mistakes) > ROWS_SHOWN else []
    return Grid(["Image", "Class", "Taken for", "Probability"], {"": rows}, text_columns=(0, 1, 2), notes=notes)


def verdict(found: Assessment) -> list[str]:
    lines = [f"Accuracy {found.accuracy:.2f} on {found.images:,} images."]
    if older := found.against:
        lines.append(f"{older.model} had {older.accuracy:.2f}: {older.won:,} images are won and {older.lost:,} lost.")
    if found.unknown_classes:
        lines.append(f"The model does not know {some(found.unknown_classes)}, whose images count as wrong.")
    if found.learned_images:
        lines.append(f"The model has learned {found.learned_images:,} of these images, which flatters it.")
    return lines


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
