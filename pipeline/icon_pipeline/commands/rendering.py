"""Results on stdout. No text is read as markup."""

import json
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from icon_core.errors import some
from icon_pipeline.progress import printable

WIDEST_MATRIX = 12


def show_json(result: object) -> None:
    print(json.dumps(result, indent=1))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def show_table(header: Sequence[str], sections: dict[str, list[list[str]]], text_columns: Sequence[int] = (0,)) -> None:
    """Never wraps or cuts a cell, so that the output can be piped."""
    rows = [header, *(row for rows in sections.values() for row in rows)]
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = []
        for column, (cell, width) in enumerate(zip(map(printable, cells), widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if column in text_columns else padding + cell)
        return "  ".join(padded).rstrip()

    say(line(header), line(["-" * width for width in widths]))
    for title, body in sections.items():
        say(*(["", title] if title else []), *map(line, body))


def show_cache(summary: dict[str, Any]) -> None:
    settings, fidelity = summary["settings"], summary["fidelity"]
    backbone, text = settings["backbone"], settings["text"]
    facts = {
        "Cache": f"{summary['path']} ({'complete' if summary['complete'] else 'incomplete'})",
        "Backbone": f"{backbone['spec']} at {backbone['preprocessing']['size']} px" if backbone else "not recorded",
        "Features": f"{summary['dimensions']} dimensions, {settings['precision']}"
        + (f", cosine {fidelity['mean_cosine']:.4f} to fp32" if fidelity else ""),
        "Classes": f"{summary['classes']:,}",
        "Texts": "none"
        if not text
        else "aligned with the images"
        if text["aligned"]
        else "not aligned with the images",
    }
    for name, table in summary["tables"].items():
        missing = f", {table['chunks_missing']} of {table['chunks']} chunks missing" if table["chunks_missing"] else ""
        facts[name] = f"{table['rows']:,} rows{missing}"
    if left_out := summary["left_out"]:
        facts["Left out"] = f"{len(left_out):,}: " + some(f"{row['id']} ({row['reason']})" for row in left_out)
    if summary["damaged"] is not None:
        facts["Damaged"] = some(summary["damaged"], 20) or "nothing"
    say(*(f"{name:<{max(map(len, facts))}}  {value}" for name, value in facts.items()))


def show_headline(results: dict[str, Any]) -> None:
    from icon_pipeline.runs.summaries import caveats, headline

    say("   ".join(f"{name} {value}" for name, value in headline(results).items()), *caveats(results))


def show_evaluation(results: dict[str, Any]) -> None:
    from icon_pipeline.runs.summaries import factor_table, number

    matrix, tasks = results["accuracy_matrix"], len(results["accuracy_matrix"])
    shown = sorted({round(n * (tasks - 1) / (WIDEST_MATRIX - 1)) for n in range(WIDEST_MATRIX)})
    say(f"{results['method']}, {len(results['class_order'])} classes in {tasks} tasks: {results['run']}", "")
    say(f"Accuracy in % on {'each task' if len(shown) == tasks else 'some tasks (--json has all)'}, after each task")
    names = results["task_names"] or [some(classes, 3) for classes in results["task_classes"]]
    rows = [
        [
            str(step + 1),
            *(number(row[task], 1) if task <= step else "" for task in shown),
            number(pooled, 1),
            name,
        ]
        for step, (row, pooled, name) in enumerate(zip(matrix, results["step_accuracies"], names, strict=True))
    ]
    header = [
        "After",
        *(str(task + 1) for task in shown),
        "All",
        "Task" if results["task_names"] else "New classes",
    ]
    show_table(header, {"": rows}, text_columns=[len(header) - 1])
    for name, found in results["factors"].items():
        points = found["by_value"]
        cells = [
            ["Accuracy", *(number(p["accuracy"], 1) for p in points)],
            ["True class's score", *(number(p["true_class_score"]) for p in points)],
        ]
        say("")
        show_table([name, *(f"{point['value']:.3g}" for point in points)], {"": cells})
    if results["factors"]:
        say("")
        show_table(*factor_table(results["factors"]))
    say("")
    show_headline(results)
