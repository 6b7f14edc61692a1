"""Comparisons and sweeps, for reading and for spreadsheets, and the paper's simulation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from icon_pipeline.runs.comparison import ComparedGroup, ComparedMethod, Comparison, Difference, Repeated, Spread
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
COLUMNS = (*(title.lower() for title in TITLES.values()), "seconds", "state", "avg-difference", "last-difference")
IN_EVERY_GROUP = ("avg", "last", "harmonic")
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
    for suffix, written, name in ((".md", as_markdown, shown_name), (".tex", as_latex, published_name)):
        table = comparison_table(comparison, name)
        notes = [meaning_of(comparison), *table.notes]
        write_file(folder / f"comparison{suffix}", written(replace(table, notes=notes)))


def published_name(variant: str) -> str:
    method, *assignments = variant.split(":")
    return PUBLISHED_NAMES.get(method, method) + (f" ({', '.join(assignments)})" if assignments else "")


def shown_name(name: str) -> str:
    """Of a variant or a run. Any method but the paper's stays as it is typed."""
    variant, comma, rest = name.partition(", ")
    return published_name(variant) + comma + rest if variant.split(":")[0] in READINGS_OF_THE_PAPER else name


def names_in(group: ComparedGroup, name: Namer = shown_name) -> dict[str, str]:
    """A variant of a method that has a display name goes by that too."""
    given = {one.method: one.display_name for one in group.methods if one.display_name}

    def of(variant: str) -> str:
        base = max((one for one in given if variant.startswith(f"{one}:")), key=len, default=None)
        return f"{given[base]} ({variant.removeprefix(f'{base}:').replace(':', ', ')})" if base else name(variant)

    return {one.method: given.get(one.method) or of(one.method) for one in group.methods}


def checked_columns(keys: list[str]) -> list[str] | None:
    if strangers := [key for key in keys if key not in COLUMNS]:
        raise IconError(f"There is no column {strangers[0]!r}. Choose among {', '.join(COLUMNS)}.")
    return keys or None


def meaning_of(comparison: Comparison) -> str:
    seeds = comparison.groups[0].seeds
    what = f"Accuracy in % on the {comparison.evaluated_on} rows"
    if len(seeds) == 1:
        return f"{what}, in one class order. One run says nothing of how runs vary, so no difference has an interval."
    cells = (cell for rows in comparison_table(comparison).sections.values() for row in rows for cell in row[1:])
    has_brackets = any("[" in cell for cell in cells)
    brackets = " Brackets are paired 95% intervals, over both the runs and the rows." if has_brackets else ""
    return f"{what}: mean ± standard deviation over {len(seeds)} class orders.{brackets}"


def agreement_in_words(repeated: Repeated) -> str:
    changed = f" Not as it was then: {'; '.join(repeated.causes)}." if repeated.causes else ""
    if not repeated.largest_difference:
        return f"The numbers agree with {repeated.of} exactly."
    gap = f"The largest difference is {repeated.largest_difference:.2f} points, of {repeated.where}."
    return f"The numbers {'agree' if repeated.agrees else 'do not agree'} with {repeated.of}. {gap}{changed}"


def comparison_table(comparison: Comparison, name: Namer = shown_name) -> Table:
    """Unless columns were chosen, several groups get their accuracies alone."""
    usual = list(COLUMNS) if len(comparison.groups) == 1 else IN_EVERY_GROUP
    return groups_table(comparison.groups, comparison.columns or usual, comparison.caveats, name)


def groups_table(
    groups: Sequence[ComparedGroup], keys: Sequence[str] = COLUMNS, notes: Sequence[str] = (), name: Namer = shown_name
) -> Table:
    if "seconds" in keys and len({one for group in groups for method in group.methods for one in method.devices}) > 1:
        keys = [key for key in keys if key != "seconds"]
        notes = [*notes, "The runs were trained on different devices, so their times are left out."]
    names = {variant: shown for group in groups for variant, shown in names_in(group, name).items()}
    every = ((group.name, *_column(group, key, names[group.reference])) for group in groups for key in keys)
    columns = [(over, title, cells) for over, title, cells in every if cells]
    ranked = [one for group in groups for one in sorted(group.methods, key=lambda one: -one.avg_accuracy.mean)]
    sections: dict[str, list[list[str]]] = {"": [], NOT_CONTINUAL: []}
    for method, is_bound in {one.method: one.upper_bound for one in ranked}.items():
        row = [names[method], *(cells.get(method, "") for *_, cells in columns)]
        sections[NOT_CONTINUAL if is_bound else ""].append(row)
    header = ["Method", *(title for _, title, _ in columns)]
    titles = ["", *(over for over, *_ in columns)] if len(groups) > 1 else []
    return Table(header, {title: rows for title, rows in sections.items() if rows}, notes=notes, groups=titles)


def _column(group: ComparedGroup, key: str, reference: str) -> tuple[str, dict[str, str]]:
    """Its title, and the cell of each method that has one."""
    methods = group.methods
    if key == "seconds":
        return "Seconds", {one.method: f"{one.train_seconds.mean:.1f}" for one in methods}
    if key == "state":
        return "State, MB", {one.method: f"{one.state_bytes.mean / 1e6:.1f}" for one in methods}
    metric = next(metric for metric in TITLES if metric.startswith(key.removesuffix("-difference")))
    if key.endswith("-difference"):
        found = {one.method: getattr(one.difference, metric) for one in methods if one.difference}
        return f"{TITLES[metric]} − {reference}", {method: _difference_cell(one) for method, one in found.items()}
    spreads = {one.method: spread for one in methods if (spread := getattr(one, metric))}
    cells = {method: spread_cell(spread) for method, spread in spreads.items()}
    # The best is among the continual learners that ran on the reference's tasks.
    alike = (one for one in methods if one.difference or one.method == group.reference)
    rivals = [one.method for one in alike if not one.upper_bound]
    means = {method: round(spreads[method].mean, 2) for method in rivals if method in spreads}
    best = (min if metric == "forgetting" else max)(means.values(), default=None)
    return TITLES[metric], cells | {method: Best(cells[method]) for method, mean in means.items() if mean == best}


def _difference_cell(difference: Difference) -> str:
    bracket = " [{:+.2f}, {:+.2f}]".format(*difference.interval) if difference.interval else ""
    return f"{difference.mean:+.2f}{bracket}"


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
        mean, low, high = (found.mean, *(found.interval or (None, None))) if found else (None, None, None)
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
