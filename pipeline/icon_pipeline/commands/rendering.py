"""Results on stdout. No text is read as markup."""

import json
import shutil
from dataclasses import replace
from typing import TYPE_CHECKING

from icon_core.errors import plural
from icon_pipeline.environment.terminal import printable
from icon_pipeline.report.caches import cache_facts
from icon_pipeline.report.grids import Grid
from icon_pipeline.report.terminal import as_text, wrapped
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


def explain(*texts: str, indent: int = 0) -> None:
    say(*(line for text in texts for line in wrapped(text, shutil.get_terminal_size().columns, indent)))


def show_grid(grid: Grid) -> None:
    say(*as_text(grid, shutil.get_terminal_size().columns))


def show_cache(summary: CacheSummary) -> None:
    show_facts(cache_facts(summary))


def show_facts(facts: dict[str, str]) -> None:
    widest = max(map(len, facts))
    explain(*(f"{name:<{widest}}  {value}" for name, value in facts.items()), indent=widest + 2)


def show_headline(results: "Results") -> None:
    from icon_pipeline.report.summaries import headline, meaning_of_avg, number

    figures = [f"{name} {value}" for name, value in headline(results).items()]
    if len(results.accuracy_matrix) > 1:
        figures.insert(2, f"Last {number(results.last_accuracy)}")  # as papers give it, beside Avg
    say(*("   ".join(line) for line in (figures[:1], figures[1:-2], figures[-2:]) if line))
    explain(*meaning_of_avg(results), *results.caveats)


def show_evaluation(results: "Evaluation") -> None:
    from icon_pipeline.report.models import classes_grid
    from icon_pipeline.report.summaries import WIDEST_MATRIX, factors_grid, levels_grid, matrix_grid

    tasks = len(results.accuracy_matrix)
    say(f"{results.method}, {plural(len(results.class_order), 'class')} in {plural(tasks, 'task')}: {results.run}", "")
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
    from icon_pipeline.report.models import caveats_of, changes_in_words, classes_grid, confusions_grid, mistakes_grid

    grids = [classes_grid(found, found.against)]
    if found.against:
        explain(*changes_in_words(found), "")
        grids[:0] = [mistakes_grid(found.against.lost_images, "Lost image")] if found.against.lost else []
    elif found.mistakes:
        grids += [confusions_grid(found), mistakes_grid(found.mistakes)]
    for grid in grids:
        show_grid(grid)
        say("")
    say(f"Accuracy {found.accuracy:.2f} on {plural(found.images, 'image')}.", *caveats_of(found))
