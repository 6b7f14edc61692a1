"""A model of tags in words and tables, and what its page shows."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icon_core.errors import plural, some
from icon_pipeline.data.images import thumbnail
from icon_pipeline.model.tags import TagModel
from icon_pipeline.operations.evaluation import unseen_rows
from icon_pipeline.operations.prediction import rows_in
from icon_pipeline.operations.tagging import TagAssessment, TagResults, results_of
from icon_pipeline.report.models import left_out_lines
from icon_pipeline.report.tables import Block, Table, number
from icon_pipeline.runs.folder import ModelSummary, summary_of
from icon_pipeline.runs.store import Run, load_model

TAGS_SHOWN = 12
MISTAKES_SHOWN = 3  # of each kind, for a tag


class TagMistake(NamedTuple):
    kind: str
    probability: float
    path: str
    jpeg: bytes | None


class TestedTags(NamedTuple):
    summary: ModelSummary
    assessment: TagAssessment
    results: TagResults | None  # of a run
    mistakes: dict[str, list[TagMistake]]  # the surest ones, of the tags of the lowest F1


def tested_tags(path: Path, cache: Path | None) -> TestedTags:
    model = load_model(path)
    assert isinstance(model, TagModel)
    (rows,), left_out = unseen_rows((model, rows_in(cache or Run(path).find_cache().path, "test", model)))
    found = TagAssessment.of(path, model, rows).changed(already_learned=left_out)
    probabilities, passes = model.answers_to(rows.features)
    marks = model.marks_in(rows)
    mistakes: dict[str, list[TagMistake]] = {}
    for name in weakest_first(found)[:TAGS_SHOWN]:
        at = model.class_names.index(name)
        order = np.argsort(probabilities[:, at])
        for kind, mark, surest in (("missed", 1, order), ("a false alarm", 0, order[::-1])):
            for row in surest[(marks[surest, at] == mark) & (passes[surest, at] != mark)][:MISTAKES_SHOWN]:
                jpeg = thumbnail(rows.paths[row], np.asarray(rows.digests)[row])
                mistakes.setdefault(name, []).append(TagMistake(kind, probabilities[row, at], rows.ids[row], jpeg))
    return TestedTags(summary_of(path), found, results_of(Run(path)) if path.is_dir() else None, mistakes)


def weakest_first(found: TagAssessment) -> list[str]:
    return sorted(found.per_tag, key=lambda name: (found.per_tag[name].f1 is None, found.per_tag[name].f1 or 0))


def tags_table(found: TagAssessment) -> Table:
    rows = []
    for name in weakest_first(found):
        one = found.per_tag[name]
        shares = (number(share, 1) for share in (one.average_precision, one.precision, one.recall, one.f1))
        rows.append([name, f"{one.images:,}", *shares, number(one.threshold)])
    return Table(["Tag", "Images", "AP, %", "Precision, %", "Recall, %", "F1, %", "Threshold"], {"": rows})


def steps_table(results: TagResults) -> Table:
    steps = enumerate(zip(results.step_maps, results.task_classes, strict=True), 1)
    rows = [[str(step), number(score), some(tags)] for step, (score, tags) in steps]
    rows.append(["Avg", number(results.avg_map), ""])
    return Table(["After task", "mAP of the tags so far", "New tags"], {"": rows}, text_columns=(2,))


def tags_verdict(found: TagAssessment) -> list[str]:
    if not found.interval:
        return ["No test image has a tag, so nothing says how good it is."]
    images = plural(found.images, f"{getattr(found, 'evaluated_on', 'test')} image")
    lines = [
        f"mAP {found.map:.2f} on {images} (95% interval: {found.interval[0]:.1f} to {found.interval[1]:.1f}).",
        f"F1 is {found.class_f1:.2f} per tag, and {found.overall_f1:.2f} overall.",
        *left_out_lines(found.already_learned),
    ]
    if old := found.old_classes:
        lines.append(f"The older model's tags: mAP {old.before:.2f} before, and {old.after:.2f} now.")
    if getattr(found, "upper_bound", False):
        lines.append(f"{found.method} keeps more than a continual learner may.")
    return lines


def tag_blocks(found: TagAssessment) -> Iterator[Block]:
    yield from (tags_table(found), "")
    yield from (steps_table(found), "") if isinstance(found, TagResults) and len(found.step_maps) > 1 else ()
    yield tags_verdict(found)
