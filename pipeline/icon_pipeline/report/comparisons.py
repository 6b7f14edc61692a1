"""A comparison, for reading and for spreadsheets."""

from pathlib import Path

from icon_pipeline.report.grids import Grid, as_csv, as_latex, as_markdown
from icon_pipeline.schema.experiments import ComparedMethod, Comparison, Difference, Spread
from icon_pipeline.storage.atomic import write_file

UPPER_BOUNDS = "Upper bounds (not continual learners)"


def save_comparison(comparison: Comparison) -> None:
    """Beside its JSON."""
    folder, grid = Path(comparison.path), comparison_grid(comparison)
    methods = sorted(comparison.methods, key=lambda method: method.upper_bound)
    write_file(folder / "comparison.csv", as_csv([_numbers(method) for method in methods]))
    write_file(folder / "comparison.md", as_markdown(grid))
    write_file(folder / "comparison.tex", as_latex(grid))


def comparison_grid(comparison: Comparison) -> Grid:
    """Mean ± standard deviation over the orders, and each difference with its 95% interval."""
    header = ["Method", "Avg", "Last", "Forgetting", "Seconds", "State, MB"]
    header += [f"Avg − {comparison.reference}", f"Last − {comparison.reference}"]
    sections: dict[str, list[list[str]]] = {"": [], UPPER_BOUNDS: []}
    for method in sorted(comparison.methods, key=lambda method: -method.avg_accuracy.mean):
        scores = map(spread_cell, (method.avg_accuracy, method.last_accuracy, method.forgetting))
        costs = f"{method.train_seconds.mean:.1f}", f"{method.state_bytes.mean / 1e6:.1f}"
        gaps = method.difference
        differences = map(_difference_cell, (gaps.avg_accuracy, gaps.last_accuracy)) if gaps else ("", "")
        sections[UPPER_BOUNDS if method.upper_bound else ""].append([method.method, *scores, *costs, *differences])
    return Grid(header, {title: rows for title, rows in sections.items() if rows}, notes=comparison.caveats)


def spread_cell(spread: Spread, digits: int = 2) -> str:
    return f"{spread.mean:.{digits}f}" + ("" if spread.std is None else f" ± {spread.std:.{digits}f}")


def _difference_cell(difference: Difference) -> str:
    low, high = difference.interval
    return f"{difference.mean:+.2f} [{low:+.2f}, {high:+.2f}]"


def _numbers(method: ComparedMethod) -> dict[str, object]:
    """One in each cell."""
    row: dict[str, object] = {"method": method.method, "upper_bound": method.upper_bound}
    for metric, value in method:
        if isinstance(value, Spread):
            row |= {metric: value.mean, f"{metric}_std": value.std}
    for metric in ("avg_accuracy", "last_accuracy"):
        found = getattr(method.difference, metric, None)
        mean, low, high = (found.mean, *found.interval) if found else (None, None, None)
        row |= {f"{metric}_difference": mean, f"{metric}_difference_low": low, f"{metric}_difference_high": high}
    return row
