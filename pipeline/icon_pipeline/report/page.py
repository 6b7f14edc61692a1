"""`icon report`: one self-contained HTML page about runs, models, comparisons or sweeps."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

from icon_core.errors import IconError, unknown
from icon_core.learner import ROWS_SCORED_AT_ONCE
from icon_core.metrics import Breakdown, Floats, precisions_and_recalls, reliability
from icon_core.scenarios import Indices
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.images import thumbnail
from icon_pipeline.encode.encoder import Encoded
from icon_pipeline.environment import log
from icon_pipeline.io import Json, write_file
from icon_pipeline.model.costs import cost_of
from icon_pipeline.model.model import Model
from icon_pipeline.operations.evaluation import (
    Answers,
    Assessment,
    ByClass,
    assessment,
    evaluate_run,
    tested_rows,
    unseen_rows,
)
from icon_pipeline.operations.explaining import Explanation, explanations
from icon_pipeline.operations.prediction import rows_in
from icon_pipeline.records import Frozen
from icon_pipeline.report import experiments, figures, models, summaries, tags
from icon_pipeline.report.experiments import TITLES, names_in, shown_name
from icon_pipeline.report.tables import data_url, require_free, templates
from icon_pipeline.runs.comparison import Comparison, RunRecord, StoredComparison
from icon_pipeline.runs.comparison_plan import cache_names
from icon_pipeline.runs.config import SCENARIO_KEYS, make_config
from icon_pipeline.runs.folder import ModelSummary, Results, RunHeader, summary_of
from icon_pipeline.runs.store import Run, load_model
from icon_pipeline.runs.sweep import ScoredTrial, SweepResults, best_run, read_sweep
from icon_pipeline.runs.training import Trainer

MOST_CLASSES = 20
MOST_CURVES = 200
MOST_EXPLAINED = 4
FIGURE_FORMATS = ("pdf", "png", "svg")
Figures = dict[str, Figure]
"""By title."""

SHOWN_ALONE = 12  # classes, and mistakes of each
SHOWN_AMONG_OTHERS = 4
MOST_KEYS = 4
NOT_IN_NAMES = ("method", "validation")
LONGEST_VALUE = 24


@dataclass
class ShownMistake:
    predicted: str
    probability: float
    path: str | None = None
    jpeg: bytes | None = None


class Findings(NamedTuple):
    classes: ByClass
    mistakes: dict[str, list[ShownMistake]]  # the most confident ones, of the classes of the lowest recall
    wrong: int

    @classmethod
    def of(cls, names: list[str], answers: Answers, rows: Rows | None, positions: Indices, most: int) -> "Findings":
        """`positions` say where each answer's image is among the `rows`, or are -1."""
        classes = ByClass.of(names, answers.labels, answers.predicted)
        wrong = np.flatnonzero(~answers.hits).tolist()
        recalls = sorted((one.recall, name) for name, one in classes.per_class.items() if one.recall is not None)
        mistakes: dict[str, list[ShownMistake]] = {name: [] for recall, name in recalls[:most] if recall < 100}
        for row in sorted(wrong, key=lambda row: -answers.probabilities[row]):
            if (shown := mistakes.get(answers.labels[row])) is not None and len(shown) < most:
                shown.append(ShownMistake(answers.predicted[row], answers.probabilities[row]))
                if rows and rows.digests is not None and (at := positions[row]) >= 0:
                    shown[-1].path = rows.ids[at]
                    shown[-1].jpeg = thumbnail(rows.paths[at], rows.digests[at])
        return cls(classes, mistakes, len(wrong))


class TestedModel(NamedTuple):
    summary: ModelSummary
    assessment: Assessment | None  # None without test images
    findings: Findings | None
    reliability: Sequence[tuple[float, float, int]] = ()
    curves: Mapping[str, tuple[Floats, Floats]] = {}  # each class's precisions and recalls
    explanations: Sequence[tuple[Explanation, str]] = ()  # of the worst mistakes, with their true classes


@dataclass
class Subject:
    """One run, or the first of several class orders."""

    name: str
    run: Run | None  # None where a comparison has been moved away from its runs
    header: RunHeader
    results: Results
    factors: Mapping[str, Breakdown]
    curves: Floats  # the accuracy after each step, (orders, steps)
    group: str  # of a comparison that has several
    findings: Findings
    is_compared: bool = False


@dataclass(frozen=True)
class Gathered:
    subjects: list[Subject]
    comparisons: list[Comparison]
    sweeps: list[SweepResults]
    models: list[TestedModel]
    explanations: Sequence[Explanation] = ()
    tagged: Sequence[tags.TestedTags] = ()

    def comparable(self) -> dict[tuple[str, str], list[Subject]]:
        """By their group and the rows that they were scored on. No plot or column mixes two of these."""
        found: dict[tuple[str, str], list[Subject]] = {}
        for subject in self.subjects:
            found.setdefault((subject.group, subject.results.evaluated_on), []).append(subject)
        return found


class Matrix(NamedTuple):
    names: list[str]
    counts: list[list[int]]  # (true, predicted). If it is partial, a last column has all other classes
    is_partial: bool


def confusion_matrix(found: ByClass) -> Matrix:
    """Of many classes, it has those of the most frequent confusions."""
    names = [name for name, scores in found.per_class.items() if scores.images or scores.precision is not None]
    if is_partial := len(names) > MOST_CLASSES:
        confused = (name for pair in found.confusions for name in (pair.label, pair.predicted))
        names = list(dict.fromkeys([*confused, *names]))[:MOST_CLASSES]
    pairs = {(pair.label, pair.predicted): pair.images for pair in found.confusions}
    counts = []
    for name in names:
        scores = found.per_class[name]
        pairs[name, name] = round(scores.images * (scores.recall or 0) / 100)
        row = [pairs.get((name, other), 0) for other in names]
        counts.append([*row, scores.images - sum(row)] if is_partial else row)
    return Matrix(names, counts, is_partial)


def write_report(
    paths: Sequence[Path],
    device: torch.device,
    out: Path,
    without_kl: bool = False,
    cache: Path | None = None,
    figure_folder: Path | None = None,
    figure_format: str = "pdf",
) -> Json:
    if figure_format not in FIGURE_FORMATS:
        raise unknown("figure format", figure_format, FIGURE_FORMATS)
    require_free(out)
    return write_page(gather(paths, device, without_kl, cache), out, figure_folder, figure_format)


@matplotlib.rc_context(figures.STYLE)
def write_page(gathered: Gathered, out: Path, figure_folder: Path | None = None, figure_format: str = "pdf") -> Json:
    subjects = gathered.subjects
    overview = dict[str, Figure]()
    for position, sweep in enumerate(gathered.sweeps, 1):
        overview |= _sweep_figures(sweep, f" (sweep {position})" if len(gathered.sweeps) > 1 else "")
    for (group, rows), alike in gathered.comparable().items():
        # In the order of the table.
        ranked = sorted(alike, key=lambda one: (one.results.upper_bound, -np.nanmean(one.curves)))
        names = {shown_name(one.name.removesuffix(f", {group}")): one for one in ranked}
        curves = {name: (one.results.classes_seen, one.curves, one.results.upper_bound) for name, one in names.items()}
        title = "Accuracy by step" + (f": {group}" if group else "") + ", on validation rows" * (rows != "test")
        if any(one.curves.shape[1] > 1 for one in alike):
            overview[title] = figures.accuracy_by_step(curves, rows)
    clouds = _latent_rows(subjects)
    latents = {"PTA against ATA latents": figures.latents(clouds)} if clouds else {}
    details = [(subject, _figures_of(subject), _losses_of(subject)) for subject in subjects]
    named = overview | latents
    for position, (subject, own, losses) in enumerate(details, 1):
        named |= {f"{position}-{subject.name} {title}": figure for title, figure in (own | losses).items()}
    plots = [figures.reliability(one.reliability) if one.reliability else None for one in gathered.models]
    named |= {f"{position} Reliability": plot for position, plot in enumerate(plots, 1) if plot}
    findings = [(Path(one.summary.path).stem, one.findings) for one in gathered.models if one.findings]
    findings = [(one.name, one.findings) for one in subjects] + findings
    for position, (name, found) in enumerate(findings if figure_folder else (), 1):  # the page has each as a table
        if (matrix := confusion_matrix(found.classes)).names:
            named[f"{position}-{name} Confusion matrix"] = figures.confusion_matrix(matrix.names, matrix.counts)
    saved = _save(named, figure_folder, figure_format) if figure_folder else []

    environment = templates()
    environment.filters.update(image=lambda figure: data_url(figures.render(figure, "svg"), "svg+xml"))
    environment.filters["pretty"] = partial(json.dumps, indent=1, ensure_ascii=False, default=Frozen.as_json)
    environment.globals.update(
        vars(experiments) | vars(models) | vars(summaries) | vars(tags), confusion_matrix=confusion_matrix
    )
    alone = ([one for one in own if not one.is_compared] for own in gathered.comparable().values())
    tables = [summaries.runs_table({shown_name(one.name): one.results for one in own}) for own in alone if own]
    page = environment.get_template("report.html").render(
        **vars(gathered),
        leaders=list(_leaders(gathered)),
        runs_tables=tables,
        details=details,
        reliabilities=plots,
        overview=overview,
        latents=latents,
        one_arm=len(clouds) == 1,
    )
    write_file(out, page)
    return {"report": str(out), "figures": list(map(str, saved))}


def _leaders(gathered: Gathered) -> Iterator[str]:
    """What a page of several runs opens with."""
    for (_, rows), own in gathered.comparable().items():
        ranked = [one for one in own if np.isfinite(one.curves[:, -1]).all()]
        ranked.sort(key=lambda one: (one.results.upper_bound, -one.curves[:, -1].mean()))
        ends = [(shown_name(one.name), one.curves[:, -1].mean()) for one in ranked]
        behind = "".join(f", before {name} at {last:.1f}%" for name, last in ends[1:2])
        yield from (f"{name} ends at {last:.1f}% on {rows} rows{behind}." for name, last in ends[:1])


def _sweep_figures(sweep: SweepResults, suffix: str) -> Figures:
    drawn = {}
    metric = TITLES[sweep.metric]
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
        names = results.task_names or [", ".join(classes) for classes in results.task_classes]
        drawn["Forgetting by task"] = figures.forgetting_by_task(results.forgetting_by_task, names)
    for factor, breakdown in subject.factors.items():
        drawn[f"Accuracy by {factor}"] = figures.factor(factor, breakdown)
    return drawn


def _losses_of(subject: Subject) -> Figures:
    losses = [entry for entry in subject.run.log() if "loss" in entry] if subject.run else []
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
        if subject.run is None:
            continue
        results = subject.results
        history = subject.run.history()
        arrays = history.arrays
        tasks = [task for task in range(history.steps_done) if f"ata/{task}" in arrays]
        name = f"{shown_name(results.method)}, {'with' if results.config.get('kl_weight') else 'without'} KL"
        if tasks and history.steps_done > 1 and not results.upper_bound and name not in rows:
            shown = [tasks[position] for position in figures.early_middle_late(len(tasks))]
            rows[name] = {task: (arrays[f"pta/{task}"], arrays[f"ata/{task}"]) for task in shown}
    return rows


def tested_model(path: Path, cache: Path, device: torch.device) -> TestedModel:
    model = load_model(path, device)
    (rows,), left_out = unseen_rows((model, rows_in(cache, "test", model)))
    answers = Answers.of(model, rows)
    findings = Findings.of(model.all_names, answers, rows, np.arange(len(rows.labels)), SHOWN_ALONE)
    found = assessment(path, model, rows, answers, left_out)
    curves = _curves(model, rows, answers, found)
    bins = reliability(np.array(answers.probabilities), answers.hits)
    return TestedModel(summary_of(path), found, findings, bins, curves, _worst_explained(model, rows, found, cache))


def _curves(model: Model, rows: Rows, answers: Answers, found: ByClass) -> dict[str, tuple[Floats, Floats]]:
    """Those of the classes that have costs come first, and then those of the lowest recall."""
    tested = [name for name in model.all_names if found.per_class[name].images]
    names = sorted(tested, key=lambda name: (name not in model.costs, found.per_class[name].recall))[:MOST_CURVES]
    columns = list(map(model.all_names.index, names))
    batches = torch.from_numpy(rows.features).split(ROWS_SCORED_AT_ONCE)
    scores = torch.cat([model.probabilities(batch)[:, columns] for batch in batches]).numpy()
    labels = np.array(answers.labels, object)
    return {name: precisions_and_recalls(own, labels == name) for name, own in zip(names, scores.T, strict=True)}


def _worst_explained(model: Model, rows: Rows, found: Assessment, cache: Path) -> list[tuple[Explanation, str]]:
    """The costliest, and of those the most confident, whose files are as they were."""
    places = {name: row for row, name in enumerate(rows.ids)}
    worst = sorted(found.mistakes, key=lambda one: -cost_of(model.costs, one.label, one.predicted))[:MOST_EXPLAINED]
    labels = {places[one.path]: one.label for one in worst}
    at = [row for row in labels if rows.digests is not None and thumbnail(rows.paths[row], rows.digests[row], 1)]
    try:
        encoded = Encoded(rows.features[at], {})
        shown = (
            explanations(model, [rows.paths[row] for row in at], encoded, rows_in(cache, "train", model)) if at else []
        )
    except IconError as error:
        log.info(f"The report has no heat maps: {str(error).splitlines()[0]}")
        return []
    return [(one.changed(path=rows.ids[row]), labels[row]) for one, row in zip(shown, at, strict=False)]


def _findings_of(run: Run, cache: Path | None, most: int) -> Findings:
    labels, predicted = run.labels_and_predictions()
    answers = Answers(labels, predicted, run.history().arrays["confidences"].tolist())
    with suppress(IconError):  # the pictures alone need the cache
        return Findings.of(run.results().class_order, answers, *tested_rows(run, run.find_cache(cache)), most)
    return Findings.of(run.results().class_order, answers, None, np.full(len(labels), -1), most)


def gather(paths: Sequence[Path], device: torch.device, without_kl: bool, cache: Path | None = None) -> Gathered:
    """Each path is a run, a comparison, a sweep, or a model to test on `cache`.

    `without_kl` adds the first run's twin, trained with the KL off.
    """
    subjects: list[Subject] = []
    comparisons = []
    sweeps = []
    tested = []
    tagged = []
    runs = list[Run]()
    for path in paths:
        if (path / "comparison.json").is_file():
            comparisons.append((stored := StoredComparison(path)).comparison)
            subjects += _compared(stored, device, cache)
        elif (path / "sweep.json").is_file():
            sweeps.append(read_sweep(path))
            runs += filter(None, [best_run(path, sweeps[-1])])
        elif path.is_file() and not cache:
            summary_of(path)  # a file that is no model gets its own message
            raise IconError(f"A model's report shows it on a cache's test split. Give {path} a --cache.")
        elif summary_of(path).has_tags:
            tagged.append(tags.tested_tags(path, cache))
        elif cache and (path.is_file() or not Run(path).was_trained_on(Run(path).find_cache(cache))):
            tested.append(tested_model(path, cache, device))  # on another cache, a run is tested as a model is
        else:
            runs.append(Run(path))
    is_alone = len(runs) == 1 and not subjects
    for name, run in zip(run_names(runs), runs, strict=True):
        subjects.append(_subject(name, run, device, cache, is_alone))
    uses = Counter(subject.name for subject in subjects)
    for position, subject in enumerate(subjects, 1):
        if uses[subject.name] > 1:
            subject.name += f" ({position})"
    if without_kl and subjects:
        twin = _twin_without_kl(subjects[0].run, device, cache)
        subjects.append(_subject(f"{subjects[0].name}, kl_weight=0", twin, device, cache))
    return Gathered(subjects, comparisons, sweeps, tested, tagged=tagged)


def _subject(name: str, run: Run, device: torch.device, cache: Path | None, is_alone: bool = False) -> Subject:
    results = run.results()
    findings = _findings_of(run, cache, SHOWN_ALONE if is_alone else SHOWN_AMONG_OTHERS)
    curves = np.array([results.step_accuracies], float)
    return Subject(name, run, run.header, results, _factors(run, device, cache), curves, "", findings)


def _compared(stored: StoredComparison, device: torch.device, cache: Path | None) -> Iterator[Subject]:
    """Pictures, losses and latents are there only while the runs are."""
    for group in stored.comparison.groups:
        names = names_in(group)
        for method in group.methods:
            name = ", ".join(filter(None, (names[method.method], group.name)))
            first, *_ = records = [stored.records[link] for link in method.runs]
            run = stored.run(method.runs[0])
            findings = _findings_of(run, cache, SHOWN_AMONG_OTHERS) if run else _counted_findings(first)
            curves = np.array([record.results.step_accuracies for record in records], float)
            factors = _factors(run, device, cache) if run else {}
            yield Subject(name, run, first.header, first.results, factors, curves, group.name, findings, True)


def _counted_findings(record: RunRecord) -> Findings:
    labels, predicted = zip(*(pair for *pair, count in record.answers for _ in range(count)), strict=True)
    wrong = sum(count for label, given, count in record.answers if label != given)
    return Findings(ByClass.of(record.results.class_order, labels, predicted), {}, wrong)


def _factors(run: Run, device: torch.device, cache_path: Path | None) -> Mapping[str, Breakdown]:
    """These alone need the cache and the method's code. All else in a report is in the run."""
    try:
        cache = run.find_cache(cache_path)
        has_factors = cache.views("test") or cache.table("train").has("factors")
        return evaluate_run(run, device, cache_path).factors if has_factors else {}
    except IconError as error:
        log.info(f"The report shows no factors: {str(error).split('. ')[0]}.")
        return {}


def _twin_without_kl(run: Run | None, device: torch.device, cache: Path | None) -> Run:
    if not run or not run.recipe.config.get("kl_weight") or run.recipe.stabilizer:
        raise IconError("--without-kl needs a plain run of icon or icon-paper that has the KL on.")
    config = make_config(run.recipe.config | {"kl_weight": 0})
    return Trainer(run.open_cache(cache), device, run.path.parent).train(config)


def run_names(runs: Sequence[Run]) -> list[str]:
    """Each is its method, and what sets it apart: its dataset, its backbone, its tasks and its settings."""
    origins = cache_names([Path(run.header.cache_paths[-1]) for run in runs]), [_backbone(run) for run in runs]
    telling = [names for names in origins if len(set(names)) > 1]
    parts = ([*(names[at] for names in telling), *_own_settings(run, runs)] for at, run in enumerate(runs))
    return [", ".join([run.scenario.method, *own]) for run, own in zip(runs, parts, strict=True)]


def _backbone(run: Run) -> str:
    if not (backbone := run.recipe.backbone):
        return "imported"
    library, _, name = backbone.spec.partition(":")
    name = Path(name).name if library == "hf" or name.startswith("local-dir:") else name
    return f"{name} at {backbone.preprocessing.size} px" + (" (tuned)" if backbone.update else "")


def _own_settings(run: Run, runs: Sequence[Run]) -> list[str]:
    """A key of the scenario is compared among all runs, and a method's among that method's."""
    alike = [other for other in runs if other.scenario.method == run.scenario.method]
    changed = []
    for key, value in run.recipe.config.items():
        differs = any(other.recipe.config.get(key) != value for other in (runs if key in SCENARIO_KEYS else alike))
        changed += (
            [f"{key}={value!s:.{LONGEST_VALUE}}"] if differs and key not in NOT_IN_NAMES and value is not None else []
        )
    return [*([run.recipe.stabilizer.objective] if run.recipe.stabilizer else []), *changed[:MOST_KEYS]]
