"""A model and its assessment, in words and grids."""

import shlex
from collections.abc import Sequence
from datetime import datetime

from icon_core.errors import plural, some
from icon_pipeline.report.caches import width_in_words
from icon_pipeline.report.grids import Grid
from icon_pipeline.report.summaries import headline, number, size
from icon_pipeline.schema.assessments import Against, Assessment, ByClass, Mistake
from icon_pipeline.schema.models import ModelSummary

ROWS_SHOWN = 10


def model_facts(summary: ModelSummary) -> dict[str, str]:
    source = summary.source
    backbone = source.backbone if source else None
    unfinished = " (stopped early)" if summary.kind == "run" and not summary.results else ""
    facts = {
        summary.kind.capitalize(): summary.path + unfinished,
        "Method": f"{summary.method}, after {plural(summary.tasks_learned, 'task')}; {size(summary.state_bytes)}",
        "Backbone": f"{backbone.spec} at {backbone.preprocessing.size} px" if backbone else "not recorded",
        "Features": width_in_words(summary.dimensions, backbone) + (f", {source.precision}" if source else ""),
        "Classes": f"{summary.classes:,}: " + counted(summary.class_counts),
    }
    if backbone and backbone.update:
        facts["Backbone"] += ", tuned"
    if summary.named_classes:
        facts["By name alone"] = some(summary.named_classes, 20)
    if summary.results:
        facts["Results"] = ", ".join(f"{name} {value}" for name, value in headline(summary.results).items())
    return facts


def history_grid(summary: ModelSummary) -> Grid:
    rows = []
    for step in summary.history:
        time = f"{datetime.fromisoformat(step.time).astimezone():%Y-%m-%d %H:%M}"
        rows.append([time, step.command, f"{step.images:,}", some(step.classes, 3), step.earlier_model or ""])
    header, earlier = ["When", "Command", "Images", "Classes", "The model before"], summary.history[-1].earlier_model
    notes = [f"To undo the last step: {shlex.join(['cp', earlier, summary.path])}"] if earlier else []
    return Grid(header, {"": rows}, text_columns=(0, 1, 3, 4), notes=notes)


def counted(counts: dict[str, int] | dict[str, int | None]) -> str:
    return some((name if count is None else f"{name} ({plural(count, 'image')})" for name, count in counts.items()), 20)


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


def mistakes_grid(mistakes: Sequence[Mistake], title: str = "Image") -> Grid:
    rows = [[one.path, one.label, one.predicted, number(one.probability, 3)] for one in mistakes[:ROWS_SHOWN]]
    notes = [f"--json lists all {len(mistakes):,}."] if len(mistakes) > ROWS_SHOWN else []
    return Grid([title, "Class", "Taken for", "Probability"], {"": rows}, text_columns=(0, 1, 2), notes=notes)


def changes_in_words(found: Assessment) -> list[str]:
    """Since the older model. An accuracy over all classes would credit this one with those that the other lacked."""
    older, old, new = found.against, found.old_classes, found.new_classes
    assert older
    lines = [f"No image is of a class that {older.model} knows."]
    if old:
        low, high = old.interval
        lines = [
            f"Old classes: {old.before:.2f} before, {old.after:.2f} now, on {plural(old.images, 'image')}. "
            f"The change is {old.after - old.before:+.2f}, with a 95% interval of {low:+.2f} to {high:+.2f}."
        ]
    if new:
        lines.append(f"New classes: {new.accuracy:.2f} on {plural(new.images, 'image')}.")
    return [*lines, f"Lost: {plural(older.lost, 'image')} that {older.model} had right."]


def caveats_of(found: Assessment) -> list[str]:
    lines = []
    if found.unknown_classes:
        lines.append(f"The model does not know {some(found.unknown_classes)}, whose images count as wrong.")
    if found.learned_images:
        lines.append(f"The model has learned {found.learned_images:,} of these images, which flatters it.")
    return lines
