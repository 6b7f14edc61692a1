"""Comparisons and sweeps, for reading and for spreadsheets, and the paper's simulation."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

import matplotlib
import numpy as np

from icon_core.errors import IconError
from icon_core.synthetic import Simulation, SyntheticSettings, simulate
from icon_pipeline.environment import progress
from icon_pipeline.io import results_folder, write_file, write_json
from icon_pipeline.records import ConfigValues, Frozen, validated
from icon_pipeline.report import figures
from icon_pipeline.report.tables import Best, Table, as_csv, as_latex, as_markdown, number
from icon_pipeline.runs.comparison import ComparedGroup, ComparedMethod, Comparison, Spread
from icon_pipeline.runs.sweep import ScoredTrial, SweepResults

NOT_CONTINUAL = "Not continual: these see the rows of other tasks"
TITLES = {
    "avg_accuracy": "Avg",
    "last_accuracy": "Last",
    "base_accuracy": "Base",
    "novel_accuracy": "Novel",
    "harmonic_accuracy": "Harmonic",
    "forgetting": "Forgetting",
}
IN_EVERY_GROUP = ("avg_accuracy", "last_accuracy", "harmonic_accuracy")
# The default keeps its own name everywhere, so that no reader takes it for the paper's method.
READINGS_OF_THE_PAPER = {"icon-paper": "ICON as published", "icon-joint": "ICON as published, all tasks at once"}
PUBLISHED_NAMES = READINGS_OF_THE_PAPER | {
    "zero-shot": "Zero-shot",
    "ncm": "Class means",
    "lda": "LDA",
    "fecam": "FeCAM",
    "ranpac": "RanPAC",
    "adapter": "CLIP-Adapter",
    "clap": "CLAP",
    "coop": "CoOp",
    "attriclip": "AttriCLIP",
    "logistic": "Logistic regression",
    "finetune": "Fine-tuning",
    "replay": "Replay",
    "joint": "Joint",
}
Namer = Callable[[str], str]
Column = tuple[str, dict[str, str]]
"""A title, and the cell of each method that has one."""

ARMS = {"without_kl": False, "with_kl": True}
SIMULATION_TITLES = {
    "pta_rmse": "RMSE of a PTA sample",
    "ata_rmse": "RMSE of an ATA sample",
    "cross_rmse": "Cross RMSE, PTA to ATA",
    "pta_nats": "PTA negative log-likelihood",
    "ata_nats": "ATA negative log-likelihood",
    "forgetting": "Forgetting F, nats",
    "r2_shared": "R², shared latents",
    "r2_specific": "R², task-specific latents",
    "mcc": "MCC",
}


def save_comparison(comparison: Comparison) -> None:
    folder = Path(comparison.path)
    bounds_last = attrgetter("upper_bound")
    rows = [_numbers(group, method) for group in comparison.groups for method in sorted(group.methods, key=bounds_last)]
    write_file(folder / "comparison.csv", as_csv(rows))
    write_file(folder / "comparison.md", as_markdown(comparison_table(comparison)))
    write_file(folder / "comparison.tex", as_latex(comparison_table(comparison, published_name)))


def published_name(variant: str) -> str:
    method, *assignments = variant.split(":")
    return PUBLISHED_NAMES.get(method, method) + (f" ({', '.join(assignments)})" if assignments else "")


def shown_name(name: str) -> str:
    """Of a variant or a run. Any method but the paper's stays as it is typed."""
    variant, comma, rest = name.partition(", ")
    return published_name(variant) + comma + rest if variant.split(":")[0] in READINGS_OF_THE_PAPER else name


def comparison_table(comparison: Comparison, name: Namer = shown_name) -> Table:
    """Mean ± standard deviation over the orders. Several groups get their accuracies alone."""
    if len(comparison.groups) == 1:
        return group_table(comparison.groups[0], comparison.caveats, name)
    columns = [(group.name, column) for group in comparison.groups for column in _scores(group, IN_EVERY_GROUP)]
    titles = ["", *(title for title, _ in columns)]
    return _table(comparison.groups, [column for _, column in columns], name, comparison.caveats, titles)


def group_table(group: ComparedGroup, notes: Sequence[str] = (), name: Namer = shown_name) -> Table:
    """With the costs, and each difference with its 95% interval."""
    methods = group.methods
    columns = _scores(group, list(TITLES))
    if len({device for method in methods for device in method.devices}) <= 1:
        columns.append(("Seconds", {one.method: f"{one.train_seconds.mean:.1f}" for one in methods}))
    else:
        notes = [*notes, "The runs were trained on different devices, so their times are left out."]
    columns.append(("State, MB", {one.method: f"{one.state_bytes.mean / 1e6:.1f}" for one in methods}))
    for metric in ("avg_accuracy", "last_accuracy"):
        found = {one.method: getattr(one.difference, metric) for one in methods if one.difference}
        cells = {key: "{:+.2f} [{:+.2f}, {:+.2f}]".format(one.mean, *one.interval) for key, one in found.items()}
        columns += [(f"{TITLES[metric]} − {name(group.reference)}", cells)] if cells else []
    return _table([group], columns, name, notes, ())


def _scores(group: ComparedGroup, metrics: Sequence[str]) -> list[Column]:
    """The best is among the continual learners that ran on the reference's tasks."""
    rivals = [m for m in group.methods if not m.upper_bound and (m.difference or m.method == group.reference)]
    columns = []
    for metric in metrics:
        spreads = {one.method: spread for one in group.methods if (spread := getattr(one, metric))}
        cells = {method: spread_cell(spread) for method, spread in spreads.items()}
        means = {one.method: round(spreads[one.method].mean, 2) for one in rivals if one.method in spreads}
        best = (min if metric == "forgetting" else max)(means.values(), default=None)
        cells |= {method: Best(cells[method]) for method, mean in means.items() if mean == best}
        columns += [(TITLES[metric], cells)] if cells else []
    return columns


def _table(
    groups: Sequence[ComparedGroup], columns: Sequence[Column], name: Namer, notes: Sequence[str], titles: Sequence[str]
) -> Table:
    ranked = [one for group in groups for one in sorted(group.methods, key=lambda one: -one.avg_accuracy.mean)]
    sections: dict[str, list[list[str]]] = {"": [], NOT_CONTINUAL: []}
    for method, is_bound in {one.method: one.upper_bound for one in ranked}.items():
        row = [name(method), *(cells.get(method, "") for _, cells in columns)]
        sections[NOT_CONTINUAL if is_bound else ""].append(row)
    header = ["Method", *(title for title, _ in columns)]
    return Table(header, {title: rows for title, rows in sections.items() if rows}, notes=notes, groups=titles)


def spread_cell(spread: Spread, digits: int = 2) -> str:
    return f"{spread.mean:.{digits}f}" + ("" if spread.std is None else f" ± {spread.std:.{digits}f}")


def _numbers(group: ComparedGroup, method: ComparedMethod) -> dict[str, object]:
    row: dict[str, object] = {"method": method.method, "upper_bound": method.upper_bound}

    def spreads(*metrics: str) -> dict[str, object]:
        found = {metric: getattr(method, metric) for metric in metrics}
        parts = {"": "mean", "_std": "std"}
        return {key + end: getattr(one, part, None) for key, one in found.items() for end, part in parts.items()}

    row |= spreads("avg_accuracy", "last_accuracy", "forgetting", "train_seconds", "state_bytes")
    for metric in ("avg_accuracy", "last_accuracy"):
        found = getattr(method.difference, metric, None)
        mean, low, high = (found.mean, *found.interval) if found else (None, None, None)
        row |= {f"{metric}_difference": mean, f"{metric}_difference_low": low, f"{metric}_difference_high": high}
    where = {"group": group.name, "cache": group.cache, "device": "; ".join(method.devices)}
    return row | spreads("base_accuracy", "novel_accuracy", "harmonic_accuracy") | where


def sweep_table(results: SweepResults) -> Table:
    rows = []
    for trial in results.trials:
        settings = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in trial.settings.values()]
        scores = [number(None)] * 3
        if isinstance(trial, ScoredTrial):
            scores = [str(trial.tasks_done), number(trial.avg_accuracy), number(trial.last_accuracy)]
        rows.append([*settings, *scores, trial.state])
    return Table([*results.best.settings, "Tasks", "Avg", "Last", "State"], {"": rows}, text_columns=())


class SimulationResults(Frozen):
    seeds: int
    settings: ConfigValues
    figure: str
    without_kl: dict[str, Spread]
    with_kl: dict[str, Spread]


@matplotlib.rc_context(figures.STYLE)
def run_simulation(seeds: int, changes: ConfigValues, out: Path) -> SimulationResults:
    if seeds < 1:
        raise IconError("--seeds must be 1 or more.")
    settings = validated(SyntheticSettings(), changes)
    simulations: dict[str, list[Simulation]] = {arm: [] for arm in ARMS}
    with results_folder(out, "simulation"), progress("Simulating", seeds * len(ARMS), "runs") as advance:
        for seed in range(1, seeds + 1):  # the defaults were chosen on seed 0
            for arm, with_kl in ARMS.items():
                simulations[arm].append(simulate(settings, seed, with_kl))
                advance(1)
        spreads = {
            arm: {name: Spread.of([one.metrics[name] for one in own]) for name in own[0].metrics}
            for arm, own in simulations.items()
        }
        png = out / "latents.png"
        results = SimulationResults(seeds=seeds, settings=settings.model_dump(), figure=str(png), **spreads)
        write_json(out / "synthetic.json", results.as_json())
        figure = figures.latents({arm.replace("_kl", " KL"): _clouds(own[0]) for arm, own in simulations.items()})
        for path in (png, png.with_suffix(".pdf")):
            figures.save(figure, path)
    return results


def simulation_table(results: SimulationResults) -> Table:
    rows = [
        [title, spread_cell(results.without_kl[name], 3), spread_cell(results.with_kl[name], 3)]
        for name, title in SIMULATION_TITLES.items()
    ]
    return Table([f"Mean of {results.seeds} seeds", "Without KL", "With KL"], {"": rows})


def _clouds(simulation: Simulation) -> figures.Clouds:
    """The tasks before the last, on each one's two principal PTA axes."""
    clouds = {}
    for task in figures.early_middle_late(len(simulation.pta_latents) - 1):
        pta = simulation.pta_latents[task].numpy()
        axes = np.linalg.svd(pta - pta.mean(0), full_matrices=False).Vh[:2].T
        clouds[task] = pta @ axes, simulation.ata_latents[task].numpy() @ axes
    return clouds
