"""Results on stdout. No text is read as markup."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.cells import cell_len

from icon_pipeline.environment.terminal import printable
from icon_pipeline.report.caches import cache_facts
from icon_pipeline.report.grids import Grid
from icon_pipeline.schema.assessments import Assessment
from icon_pipeline.schema.caches import CacheSummary
from icon_pipeline.schema.frozen import Frozen

if TYPE_CHECKING:
    from icon_pipeline.schema.runs import Evaluation, Results


WORST_SHOWN = 5


def show_json(result: object) -> None:
    print(json.dumps(result, indent=1, default=Frozen.as_json))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def show_grid(grid: Grid) -> None:
    """Never wraps or cuts a cell, so that the output can be piped."""
    rows = [grid.header, *(row for rows in grid.sections.values() for row in rows)]
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = []
        for column, (cell, width) in enumerate(zip(map(printable, cells), widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if column in grid.text_columns else padding + cell)
        return "  ".join(padded).rstrip()

    say(line(grid.header), line(["-" * width for width in widths]))
    for title, body in grid.sections.items():
        say(*(["", title] if title else []), *map(line, body))
    if grid.notes:
        say("", *grid.notes)


def show_cache(summary: CacheSummary) -> None:
    show_facts(cache_facts(summary))


def show_facts(facts: dict[str, str]) -> None:
    say(*(f"{name:<{max(map(len, facts))}}  {value}" for name, value in facts.items()))


def show_headline(results: "Results") -> None:
    from icon_pipeline.report.summaries import headline

    say("   ".join(f"{name} {value}" for name, value in headline(results).items()), *results.caveats)


def show_evaluation(results: "Evaluation") -> None:
    from icon_pipeline.report.models import classes_grid
    from icon_pipeline.report.summaries import WIDEST_MATRIX, factors_grid, levels_grid, matrix_grid

    tasks = len(results.accuracy_matrix)
    say(f"{results.method}, {len(results.class_order)} classes in {tasks} tasks: {results.run}", "")
    say(f"Accuracy in % on {'each task' if tasks <= WIDEST_MATRIX else 'some tasks (--json has all)'}, after each task")
    grids = [matrix_grid(results), *(levels_grid(name, found) for name, found in results.factors.items())]
    if results.confusions:
        grids.append(replace(classes_grid(results, most=WORST_SHOWN), notes=["The classes of the lowest recall."]))
    if results.factors:
        grids.append(factors_grid(results.factors))
    for grid in grids:
        show_grid(grid)
        say("")
    show_headline(results)


def show_assessment(found: Assessment) -> None:
    from icon_pipeline.report.models import classes_grid, confusions_grid, mistakes_grid, verdict

    wrong = [confusions_grid(found), mistakes_grid(found)] if found.mistakes else []
    for grid in (classes_grid(found, found.against), *wrong):
        show_grid(grid)
        say("")
    say(*verdict(found))
