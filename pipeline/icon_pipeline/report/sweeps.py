"""A sweep's trials, for reading."""

from icon_pipeline.report.grids import Grid
from icon_pipeline.report.summaries import number
from icon_pipeline.schema.experiments import ScoredTrial, SweepResults


def sweep_grid(results: SweepResults) -> Grid:
    rows = []
    for trial in results.trials:
        settings = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in trial.settings.values()]
        scores = [number(None)] * 3
        if isinstance(trial, ScoredTrial):
            scores = [str(trial.tasks_done), number(trial.avg_accuracy), number(trial.last_accuracy)]
        rows.append([*settings, *scores, trial.state])
    return Grid([*results.best.settings, "Tasks", "Avg", "Last", "State"], {"": rows}, text_columns=())
