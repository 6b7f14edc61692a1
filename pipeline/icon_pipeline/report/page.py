"""`icon report`: one self-contained HTML page about runs or a comparison."""

import base64
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np
import torch
from matplotlib.figure import Figure

from icon_core.errors import IconError, unknown
from icon_pipeline.files import Json, write_file
from icon_pipeline.progress import note
from icon_pipeline.report import figures
from icon_pipeline.runs.comparison import read_comparison
from icon_pipeline.runs.comparison_table import comparison_sections
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.evaluation import evaluate_run
from icon_pipeline.runs.record import Record
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.summaries import caveats, factor_table, headline, number
from icon_pipeline.runs.training import train

CONFUSIONS_SHOWN = 10
FIGURE_FORMATS = ("pdf", "png", "svg")
SIGNATURE = b'<meta name="generator" content="icon">'


@dataclass
class Entry:
    """One run on the page."""

    name: str
    run: Run
    results: Json
    record: Record
    curve: list[float | None]
    figures: dict[str, Figure] = field(default_factory=dict)


def write_report(
    paths: Sequence[Path],
    out: Path,
    device: torch.device,
    figure_folder: Path | None = None,
    figure_format: str = "pdf",
    without_kl: bool = False,
) -> Json:
    if figure_format not in FIGURE_FORMATS:
        raise unknown("figure format", figure_format, FIGURE_FORMATS)
    if out.is_file():
        with out.open("rb") as file:
            if SIGNATURE not in file.read(500):
                raise IconError(f"{out} exists and is not an icon report. Choose another --out.")
    entries, comparisons = _entries(paths, device)
    if without_kl:
        twin = _twin_without_kl(entries[0].run, device)
        entries.append(_entry(f"{entries[0].name}, kl_weight=0", [twin], device))

    bounds = [entry.name for entry in entries if entry.results["upper_bound"]]
    overview = {"Accuracy by step": figures.accuracy_by_step({entry.name: entry.curve for entry in entries}, bounds)}
    if clouds := _latent_rows(entries):
        overview["PTA against ATA latents"] = figures.latents(clouds)
    saved: list[str] = []
    if figure_folder:
        named = overview | {
            f"{n}-{entry.name} {title}": f for n, entry in enumerate(entries, 1) for title, f in entry.figures.items()
        }
        for title, figure in named.items():
            stem = re.sub(r"\W+", "-", title.lower()).strip("-")[:120]
            stem += f"-{len(saved)}" * (str(figure_folder / f"{stem}.{figure_format}") in saved)
            saved.append(str(path := figure_folder / f"{stem}.{figure_format}"))
            figures.save(figure, path)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        image=_data_url, number=number, pretty=lambda value: json.dumps(value, indent=1, ensure_ascii=False)
    )
    environment.globals.update(
        headline=headline,
        caveats=caveats,
        factor_table=factor_table,
        confusions=_confusions,
        comparison_sections=comparison_sections,
    )
    page = environment.get_template("report.html").render(
        entries=entries, comparisons=comparisons, overview=overview, one_arm=len(clouds) == 1
    )
    write_file(out, page)
    return {"report": str(out), "figures": saved}


def _entries(paths: Sequence[Path], device: torch.device) -> tuple[list[Entry], list[Json]]:
    entries, comparisons = [], []
    runs = [Run(path) for path in paths if not (path / "comparison.json").is_file()]
    for folder in (path for path in paths if (path / "comparison.json").is_file()):
        comparisons.append(comparison := read_comparison(folder))
        for method in comparison["methods"]:
            entries.append(_entry(method["method"], [Run((folder / run).resolve()) for run in method["runs"]], device))
    for run in runs:
        # Runs of one method are told apart by the settings in which they differ.
        others = [other for other in runs if other.scenario.method == run.scenario.method]
        changed = [f"{k}={v}" for k, v in run.config.items() if any(other.config.get(k) != v for other in others)]
        stabilizer = [run.recipe["stabilizer"]["objective"]] if run.recipe["stabilizer"] else []
        entries.append(_entry(", ".join([run.scenario.method, *stabilizer, *changed[:2]])[:48], [run], device))
    uses = Counter(entry.name for entry in entries)
    for position, entry in enumerate(entries, 1):
        entry.name += f" ({position})" * (uses[entry.name] > 1)
    return entries, comparisons


def _entry(name: str, runs: list[Run], device: torch.device) -> Entry:
    """The curve is the mean over `runs`, and the details are the first one's."""
    run, results = runs[0], runs[0].results()
    curves = np.array([other.finished_record().counts.step_accuracies for other in runs], dtype=float)
    entry = Entry(name, run, results | {"factors": _factors(run, device)}, run.record(), curves.mean(0).tolist())
    entry.figures["Accuracy matrix"] = figures.accuracy_matrix(results["accuracy_matrix"])
    if results["forgetting_by_task"]:
        entry.figures["Forgetting by task"] = figures.forgetting_by_task(results["forgetting_by_task"])
    if losses := [line for line in run.log() if "loss" in line]:
        entry.figures["Training loss"] = figures.training_curves(losses)
    for factor, breakdown in entry.results["factors"].items():
        entry.figures[f"Accuracy by {factor}"] = figures.factor(factor, breakdown)
    return entry


def _factors(run: Run, device: torch.device) -> Json:
    """These alone need the cache and the method's code. All else on the page is in the run."""
    try:
        cache = run.open_cache()
        has_factors = cache.views("test") or cache.table("train").has("factors")
        return dict(evaluate_run(run, device)["factors"]) if has_factors else {}
    except IconError as error:
        note(f"The report shows no factors: {str(error).split('. ')[0]}.")
        return {}


def _twin_without_kl(run: Run, device: torch.device) -> Run:
    if not run.config.get("kl_weight") or run.recipe["stabilizer"]:
        raise IconError("--without-kl needs a plain run of icon or icon-paper that has the KL on.")
    return train(run.open_cache(), make_config(run.config | {"kl_weight": 0}), device, runs=run.path.parent)


def _latent_rows(entries: list[Entry]) -> dict[str, figures.Clouds]:
    """For each method, its first run with the KL and its first without."""
    rows: dict[str, figures.Clouds] = {}
    for entry in entries:
        arrays = entry.record.arrays
        tasks = [task for task in range(entry.record.steps_done) if f"ata/{task}" in arrays]
        name = f"{entry.results['method']}, {'with' if entry.run.config.get('kl_weight') else 'without'} KL"
        if tasks and not entry.results["upper_bound"]:
            shown = [tasks[position] for position in figures.early_middle_late(len(tasks))]
            rows.setdefault(
                name, {task: (arrays[f"pta/{task}"].numpy(), arrays[f"ata/{task}"].numpy()) for task in shown}
            )
    return rows


def _confusions(entry: Entry) -> list[list[str]]:
    names, labels = entry.results["class_order"], entry.record.arrays["labels"].tolist()
    pairs = zip(labels, entry.record.arrays["predictions"].tolist(), strict=True)
    mistakes, rows = Counter(pair for pair in pairs if pair[0] != pair[1]), Counter(labels)
    return [
        [names[true], names[taken], f"{count} of {rows[true]}"]
        for (true, taken), count in mistakes.most_common(CONFUSIONS_SHOWN)
    ]


def _data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render(figure, "svg")).decode()
