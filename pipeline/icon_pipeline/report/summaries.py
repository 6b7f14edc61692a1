"""The results of runs and sweeps in words and grids, for the terminal and the page alike."""

from collections.abc import Mapping

from icon_core.errors import some
from icon_core.metrics import Breakdown
from icon_pipeline.report.grids import Grid
from icon_pipeline.schema.experiments import ScoredTrial, SweepResults
from icon_pipeline.schema.runs import Results, Stabilization

WIDEST_MATRIX = 10


def number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def headline(results: Results) -> dict[str, str]:
    """The final accuracy, what there is to say of several tasks, and the two costs."""
    figures: dict[str, float | None] = {"Final accuracy": results.last_accuracy}
    if len(results.accuracy_matrix) > 1:
        few_shot = {
            "Base": results.base_accuracy,
            "Novel": results.novel_accuracy,
            "Harmonic": results.harmonic_accuracy,
        }
        figures |= {"Avg": results.avg_accuracy, "Forgetting": results.forgetting}
        figures |= {name: value for name, value in few_shot.items() if value is not None}
        figures["Backward transfer"] = results.backward_transfer
    costs = {"State": size(results.state_bytes), "Training": f"{results.train_seconds:.1f} s"}
    return {name: number(value) for name, value in figures.items()} | costs


def meaning_of_avg(results: Results) -> list[str]:
    if (tasks := len(results.accuracy_matrix)) == 1:
        return []
    return [
        f"Avg is the mean of the accuracies after each of the {tasks} tasks, on what had been learned by then. "
        "Last is the last of them, the final accuracy."
    ]


def runs_grid(runs: Mapping[str, Results]) -> Grid:
    rows = []
    for name, results in runs.items():
        sizes = len(results.class_order), len(results.classes_seen)
        figures = results.avg_accuracy, results.last_accuracy, results.forgetting
        rows.append([name, *map(str, sizes), *map(number, figures), size(results.state_bytes)])
    return Grid(["Run", "Classes", "Tasks", "Avg", "Last", "Forgetting", "State"], {"": rows})


def matrix_grid(results: Results) -> Grid:
    """Accuracy on each task after each step. Of many tasks, some evenly spread ones get a column."""
    last = len(results.accuracy_matrix) - 1
    shown = sorted({round(column * last / (WIDEST_MATRIX - 1)) for column in range(WIDEST_MATRIX)})
    names = results.task_names or [some(classes, 3) for classes in results.task_classes]
    rows = []
    for step, accuracies in enumerate(results.accuracy_matrix):
        cells = [number(accuracies[task], 1) if task <= step else "" for task in shown]
        rows.append([str(step + 1), *cells, number(results.step_accuracies[step], 1), names[step]])
    header = ["After", *(str(task + 1) for task in shown), "All", "Task" if results.task_names else "Classes"]
    notes = []
    if any(value is not None for value in results.novelty_auroc):
        for row, cell in zip([header, *rows], ["AUROC", *(number(v, 3) for v in results.novelty_auroc)], strict=True):
            row.insert(-1, cell)
        notes.append("AUROC: how well novelty tells the classes not yet seen from the known ones.")
    return Grid(header, {"": rows}, text_columns=[len(header) - 1], notes=notes)


def levels_grid(name: str, breakdown: Breakdown) -> Grid:
    levels = breakdown.by_value
    rows = [
        ["Accuracy", *(number(level.accuracy, 1) for level in levels)],
        ["True class's score", *(number(level.true_class_score) for level in levels)],
    ]
    return Grid([name, *(f"{level.value:.3g}" for level in levels)], {"": rows})


def factors_grid(factors: Mapping[str, Breakdown]) -> Grid:
    rows = [
        [name, number(found.seen.accuracy, 1), number(found.unseen.accuracy, 1), number(found.drop, 1)]
        for name, found in factors.items()
    ]
    return Grid(["Factor", "Accuracy, central values", "Extreme values", "Drop"], {"": rows})


def geometry_grid(stabilized: Stabilization) -> Grid:
    rows = [
        [name.replace("_", " ").capitalize(), number(before, 3), number(stabilized.after[name], 3)]
        for name, before in stabilized.before.items()
    ]
    return Grid([stabilized.objective, "Before", "After"], {"": rows})


def sweep_grid(results: SweepResults) -> Grid:
    rows = []
    for trial in results.trials:
        settings = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in trial.settings.values()]
        scores = [number(None)] * 3
        if isinstance(trial, ScoredTrial):
            scores = [str(trial.tasks_done), number(trial.avg_accuracy), number(trial.last_accuracy)]
        rows.append([*settings, *scores, trial.state])
    return Grid([*results.best.settings, "Tasks", "Avg", "Last", "State"], {"": rows}, text_columns=())
