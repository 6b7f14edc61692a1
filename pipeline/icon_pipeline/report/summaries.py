"""Caches, models and runs in words and tables, for the terminal and the page alike. It needs no PyTorch."""

import shlex
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from icon_core.errors import plural, some
from icon_core.metrics import Breakdown
from icon_pipeline.cache.reader import CacheSummary
from icon_pipeline.description import BackboneIdentity
from icon_pipeline.model.records import Costs, Stabilization
from icon_pipeline.report.tables import Block, Table, number, size
from icon_pipeline.runs.folder import ModelSummary, Results

WIDEST_MATRIX = 10


def width_in_words(dimensions: int, backbone: BackboneIdentity | None) -> str:
    blocks = " and ".join(map(str, backbone.inner)) if backbone else ""
    return f"{dimensions} dimensions" + (f" with the inner tokens of block {blocks}" if blocks else "")


def cache_facts(summary: CacheSummary) -> dict[str, str]:
    settings = summary.settings
    backbone = summary.settings.backbone
    distillation = summary.settings.teaching
    facts = {
        "Cache": f"{summary.path} ({'complete' if summary.complete else 'incomplete'})",
        "Backbone": f"{backbone.spec} at {backbone.preprocessing.size} px" if backbone else "not recorded",
    }
    if distillation and distillation.fidelity:
        cosine = f"cosine {distillation.fidelity.mean_cosine:.4f} to {distillation.own_size} px on others"
        facts["Distilled"] = f"on {distillation.images:,} unlabelled training images; {cosine}"
    elif distillation:
        facts["Distilled"] = "no: every smaller size lost too much"
    if adaptation := settings.adaptation:
        facts["Adapted"] = "no: too few images"
        if adaptation.images:
            task = f" in {adaptation.task}" if adaptation.task is not None else ""
            facts["Adapted"] = f"on {adaptation.images:,} training images of {some(adaptation.classes)}{task}"
    if summary.own_size_fidelity:
        facts["Backbone"] += f", cosine {summary.own_size_fidelity.mean_cosine:.4f} to its own size"
    facts["Features"] = f"{width_in_words(summary.dimensions, backbone)}, {settings.precision}"
    if summary.fidelity:
        facts["Features"] += f", cosine {summary.fidelity.mean_cosine:.4f} to fp32"
    if reduced := summary.jpeg_fidelity:
        facts["JPEGs"] = f"large ones decoded at a reduced size, cosine {reduced.mean_cosine:.4f} to whole"
    facts["Tags" if summary.has_tags else "Classes"] = f"{summary.classes:,}" + (
        f": {counted(summary.class_counts)}" if summary.class_counts else ""
    )
    facts["Texts"] = "none"
    if settings.text:
        facts["Texts"] = "aligned with the images" if settings.text.aligned else "not aligned with the images"
    for name, table in summary.tables.items():
        missing = f", {table.chunks_missing} of {table.chunks} chunks missing" if table.chunks_missing else ""
        facts[name] = plural(table.rows, "row") + missing
    if summary.left_out:
        named = [f"{row.id} ({row.reason})" for row in summary.left_out]
        facts["Left out"] = f"{len(named):,}: {some(named)}"
    if reasons := Counter(row.reason for row in summary.set_aside):
        facts["Set aside"] = "; ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    if summary.damaged is not None:
        facts["Damaged"] = some(summary.damaged, 20) or "nothing"
    return facts


def model_facts(summary: ModelSummary) -> dict[str, str]:
    source = summary.source
    backbone = source.backbone if source else None
    unfinished = " (stopped early)" if summary.kind == "run" and not (summary.results or summary.has_tags) else ""
    facts = {
        summary.kind.capitalize(): summary.path + unfinished,
        "Method": f"{summary.method}, after {plural(summary.tasks_learned, 'task')}; {size(summary.state_bytes)}",
        "Backbone": f"{backbone.spec} at {backbone.preprocessing.size} px" if backbone else "not recorded",
        "Features": width_in_words(summary.dimensions, backbone) + (f", {source.precision}" if source else ""),
        "Tags" if summary.has_tags else "Classes": f"{summary.classes:,}: " + counted(summary.class_counts),
    }
    if backbone and backbone.update:
        facts["Backbone"] += ", tuned"
    if summary.named_classes:
        facts["By name alone"] = some(summary.named_classes, 20)
    if summary.costs:
        facts["Costs"] = costs_in_words(summary.costs)
    if summary.results:
        facts["Results"] = ", ".join(f"{name} {value}" for name, value in headline(summary.results).items())
    return facts


def costs_in_words(costs: Costs) -> str:
    cells = ((label, *cell) for label, row in costs.items() for cell in row.items())
    return some([f"{label} taken for {given or 'any other'} {cost:g}" for label, given, cost in cells], 8)


def history_table(summary: ModelSummary) -> Table:
    rows = []
    for step in summary.history:
        time = f"{datetime.fromisoformat(step.time).astimezone():%Y-%m-%d %H:%M}"
        rows.append([time, step.command, f"{step.images:,}", some(step.classes, 3), step.earlier_model or ""])
    header = ["When", "Command", "Images", "Classes", "The model before"]
    earlier = summary.history[-1].earlier_model
    notes = [f"To undo the last step: {shlex.join(['cp', earlier, summary.path])}"] if earlier else []
    return Table(header, {"": rows}, text_columns=(0, 1, 3, 4), notes=notes)


def counted(counts: dict[str, int] | dict[str, int | None]) -> str:
    return some((name if count is None else f"{name} ({plural(count, 'image')})" for name, count in counts.items()), 20)


def headline(results: Results) -> dict[str, str]:
    """The final accuracy, what there is to say of several tasks, and the two costs."""
    figures: dict[str, float | None] = {"Final accuracy": results.last_accuracy}
    if len(results.accuracy_matrix) > 1:
        few_shot = {name: getattr(results, f"{name.lower()}_accuracy") for name in ("Base", "Novel", "Harmonic")}
        figures |= {"Avg": results.avg_accuracy, "Forgetting": results.forgetting}
        figures |= {name: value for name, value in few_shot.items() if value is not None}
        figures["Backward transfer"] = results.backward_transfer
    costs = {"State": size(results.state_bytes), "Training": f"{results.train_seconds:.1f} s"}
    return {name: number(value) for name, value in figures.items()} | costs


def with_units(figures: Mapping[str, str]) -> dict[str, str]:
    """Those of `headline`. Papers give them bare, and so does the terminal."""
    units = dict.fromkeys(("Forgetting", "Backward transfer"), " points")
    units |= dict.fromkeys(("State", "Training", "Mistakes"), "")
    return {name: value + units.get(name, "%") * (value != number(None)) for name, value in figures.items()}


def meaning_of_avg(results: Results) -> list[str]:
    if (tasks := len(results.accuracy_matrix)) == 1:
        return []
    return [f"Avg is the mean of the accuracies after each of the {tasks} tasks. Last is the final accuracy."]


def runs_table(runs: Mapping[str, Results]) -> Table:
    rows = []
    for name, results in runs.items():
        sizes = len(results.class_order), len(results.classes_seen)
        figures = results.avg_accuracy, results.last_accuracy, results.forgetting
        rows.append([name, *map(str, sizes), *map(number, figures), size(results.state_bytes)])
    title = "Run" if results.evaluated_on == "test" else "Run, on validation rows"
    return Table([title, "Classes", "Tasks", "Avg", "Last", "Forgetting", "State"], {"": rows})


def matrix_table(results: Results) -> Table:
    """Accuracy on each task after each step. Of many tasks, some evenly spread ones get a column."""
    last = len(results.accuracy_matrix) - 1
    shown = sorted({round(column * last / (WIDEST_MATRIX - 1)) for column in range(WIDEST_MATRIX)})
    names = results.task_names or [some(classes, 3) for classes in results.task_classes]
    rows = []
    for step, accuracies in enumerate(results.accuracy_matrix):
        cells = [number(accuracies[task], 1) if task < len(results.counts.correct[step]) else "" for task in shown]
        rows.append([str(step + 1), *cells, number(results.step_accuracies[step], 1), names[step]])
    header = ["After", *(str(task + 1) for task in shown), "All", "Task" if results.task_names else "Classes"]
    notes = []
    if any(value is not None for value in results.novelty_auroc):
        for row, cell in zip([header, *rows], ["AUROC", *(number(v, 3) for v in results.novelty_auroc)], strict=True):
            row.insert(-1, cell)
        notes.append("AUROC: how well novelty tells the classes not yet seen from the known ones.")
    return Table(header, {"": rows}, text_columns=[len(header) - 1], notes=notes)


def levels_table(name: str, breakdown: Breakdown) -> Table:
    levels = breakdown.by_value
    rows = [
        ["Accuracy", *(number(level.accuracy, 1) for level in levels)],
        ["True class's score", *(number(level.true_class_score) for level in levels)],
    ]
    return Table([name, *(f"{level.value:.3g}" for level in levels)], {"": rows})


def factors_table(factors: Mapping[str, Breakdown]) -> Table:
    rows = [
        [name, number(found.seen.accuracy, 1), number(found.unseen.accuracy, 1), number(found.drop, 1)]
        for name, found in factors.items()
    ]
    return Table(["Factor", "Accuracy, central values", "Extreme values", "Drop"], {"": rows})


def geometry_table(stabilized: Stabilization) -> Table:
    rows = [
        [name.replace("_", " ").capitalize(), number(before, 3), number(stabilized.after[name], 3)]
        for name, before in stabilized.before.items()
    ]
    return Table([stabilized.objective, "Before", "After"], {"": rows})


def headline_blocks(results: Results) -> list[Block]:
    figures = [f"{name} {value}" for name, value in headline(results).items()]
    if len(results.accuracy_matrix) > 1:
        figures.insert(2, f"Last {number(results.last_accuracy)}")  # as papers give it, beside Avg
    lines = ("   ".join(line) for line in (figures[:1], figures[1:-2], figures[-2:]) if line)
    return [*lines, [*meaning_of_avg(results), *results.caveats]]
