"""`icon report`: one self-contained HTML page about runs, models, comparisons or sweeps."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from icon_core.errors import unknown
from icon_pipeline.experiments.gathering import Gathered, Subject
from icon_pipeline.report import figures
from icon_pipeline.report.comparisons import TITLES, comparison_grid, group_grid, shown_name
from icon_pipeline.report.confusion import confusion_matrix
from icon_pipeline.report.html import data_url, require_free, templates
from icon_pipeline.report.models import caveats_of, classes_grid, confusions_grid, history_grid, model_facts
from icon_pipeline.report.summaries import factors_grid, headline, meaning_of_avg, runs_grid, sweep_grid
from icon_pipeline.schema.experiments import ScoredTrial, SweepResults
from icon_pipeline.schema.frozen import Frozen
from icon_pipeline.storage.atomic import write_file

FIGURE_FORMATS = ("pdf", "png", "svg")
HELPERS = (
    *(headline, meaning_of_avg, shown_name, caveats_of, model_facts, confusion_matrix),
    *(factors_grid, confusions_grid, classes_grid, comparison_grid, group_grid, sweep_grid, history_grid),
)

Figures = dict[str, Figure]
"""By title."""


@dataclass(frozen=True)
class ReportTarget:
    """Checked when it is made, before anything is scored or trained for it."""

    page: Path
    figure_folder: Path | None = None
    figure_format: str = "pdf"

    def __post_init__(self) -> None:
        if self.figure_format not in FIGURE_FORMATS:
            raise unknown("figure format", self.figure_format, FIGURE_FORMATS)
        require_free(self.page)


class ReportFiles(Frozen):
    report: str
    figures: list[str]


def write_report(gathered: Gathered, target: ReportTarget) -> ReportFiles:
    subjects, overview = gathered.subjects, dict[str, Figure]()
    for position, sweep in enumerate(gathered.sweeps, 1):
        overview |= _sweep_figures(sweep, f" (sweep {position})" if len(gathered.sweeps) > 1 else "")
    for group in dict.fromkeys(subject.group for subject in subjects if subject.curves.shape[1] > 1):
        # In the order of the table.
        ranked = sorted(subjects, key=lambda one: (one.results.upper_bound, -np.nanmean(one.curves)))
        curves = {
            shown_name(one.name.removesuffix(f", {group}")): figures.Curve(
                one.results.classes_seen, one.curves, one.results.upper_bound
            )
            for one in ranked
            if one.group == group
        }
        overview["Accuracy by step" + (f": {group}" if group else "")] = figures.accuracy_by_step(curves)
    clouds = _latent_rows(subjects)
    latents = {"PTA against ATA latents": figures.latents(clouds)} if clouds else {}
    details = [(subject, _figures_of(subject), _losses_of(subject)) for subject in subjects]
    named = overview | latents
    for position, (subject, own, losses) in enumerate(details, 1):
        named |= {f"{position}-{subject.name} {title}": figure for title, figure in (own | losses).items()}
    saved = _save(named, target.figure_folder, target.figure_format) if target.figure_folder else []

    environment = templates()
    environment.filters.update(image=lambda figure: data_url(figures.render(figure, "svg"), "svg+xml"), pretty=_pretty)
    environment.globals.update({helper.__name__: helper for helper in HELPERS})
    environment.globals["runs"] = runs_grid({shown_name(subject.name): subject.results for subject in subjects})
    page = environment.get_template("report.html").render(
        **vars(gathered), details=details, overview=overview, latents=latents, one_arm=len(clouds) == 1
    )
    write_file(target.page, page)
    return ReportFiles(report=str(target.page), figures=[str(path) for path in saved])


def _sweep_figures(sweep: SweepResults, suffix: str) -> Figures:
    drawn, metric = {}, TITLES[sweep.metric]
    for key in sweep.best.settings:
        points: dict[int, list[tuple[object, float]]] = {}
        for trial in (trial for trial in sweep.trials if isinstance(trial, ScoredTrial)):
            points.setdefault(trial.tasks_done, []).append((trial.settings[key], getattr(trial, sweep.metric)))
        drawn[f"{metric} by {key}{suffix}"] = figures.trials(key, metric, points)
    return drawn


def _figures_of(subject: Subject) -> Figures:
    results = subject.results
    drawn = {}
    if len(results.accuracy_matrix) > 1:
        drawn["Accuracy matrix"] = figures.accuracy_matrix(results.accuracy_matrix)
        drawn["Forgetting by task"] = figures.forgetting_by_task(results.forgetting_by_task)
    for factor, breakdown in subject.factors.items():
        drawn[f"Accuracy by {factor}"] = figures.factor(factor, breakdown)
    return drawn


def _losses_of(subject: Subject) -> Figures:
    losses = [entry for entry in subject.run.log() if "loss" in entry]
    return {"Training loss": figures.training_curves(losses)} if losses and subject.curves.shape[1] > 1 else {}


def _save(named: Figures, folder: Path, file_format: str) -> list[Path]:
    saved: list[Path] = []
    for title, figure in named.items():
        stem = re.sub(r"\W+", "-", title.lower()).strip("-")[:120]
        if folder / f"{stem}.{file_format}" in saved:
            stem += f"-{len(saved)}"
        saved.append(folder / f"{stem}.{file_format}")
        figures.save(figure, saved[-1])
    return saved


def _latent_rows(subjects: Sequence[Subject]) -> dict[str, figures.Clouds]:
    """For each method, its first run with the KL and its first without."""
    rows: dict[str, figures.Clouds] = {}
    for subject in subjects:
        results, history = subject.results, subject.run.history()
        arrays = history.arrays
        tasks = [task for task in range(history.steps_done) if f"ata/{task}" in arrays]
        name = f"{shown_name(results.method)}, {'with' if results.config.get('kl_weight') else 'without'} KL"
        if tasks and history.steps_done > 1 and not results.upper_bound and name not in rows:
            shown = [tasks[position] for position in figures.early_middle_late(len(tasks))]
            rows[name] = {task: (arrays[f"pta/{task}"], arrays[f"ata/{task}"]) for task in shown}
    return rows


def _pretty(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, default=Frozen.as_json)
