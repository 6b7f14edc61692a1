"""A comparison as rows of a table."""

from icon_pipeline.files import Json
from icon_pipeline.tables import Sections

UPPER_BOUNDS = "Upper bounds (not continual learners)"


def comparison_sections(comparison: Json) -> tuple[list[str], Sections]:
    """For reading: mean ± standard deviation over the orders, and each difference with its 95% interval."""

    def spread(summary: Json) -> str:
        return f"{summary['mean']:.2f}" + ("" if summary["std"] is None else f" ± {summary['std']:.2f}")

    def difference(method: Json, metric: str) -> str:
        if not method["difference"]:
            return ""
        found = method["difference"][metric]
        return "{:+.2f} [{:+.2f}, {:+.2f}]".format(found["mean"], *found["interval"])

    reference = comparison["reference"]
    header = [
        "Method",
        "Avg",
        "Last",
        "Forgetting",
        "Seconds",
        "State, MB",
        f"Avg − {reference}",
        f"Last − {reference}",
    ]
    sections: Sections = {"": [], UPPER_BOUNDS: []}
    for method in sorted(comparison["methods"], key=lambda method: -method["avg_accuracy"]["mean"]):
        sections[UPPER_BOUNDS if method["upper_bound"] else ""].append(
            [
                method["method"],
                *(spread(method[metric]) for metric in ("avg_accuracy", "last_accuracy", "forgetting")),
                f"{method['train_seconds']['mean']:.1f}",
                f"{method['state_bytes']['mean'] / 1e6:.1f}",
                *(difference(method, metric) for metric in ("avg_accuracy", "last_accuracy")),
            ]
        )
    return header, {title: rows for title, rows in sections.items() if rows}


def comparison_values(comparison: Json) -> list[Json]:
    """For spreadsheets: one number in each cell."""
    rows = []
    for method in sorted(comparison["methods"], key=lambda method: method["upper_bound"]):
        row = {"method": method["method"], "upper_bound": method["upper_bound"]}
        for metric in ("avg_accuracy", "last_accuracy", "forgetting", "train_seconds", "state_bytes"):
            row |= {metric: method[metric]["mean"], f"{metric}_std": method[metric]["std"]}
        for metric in ("avg_accuracy", "last_accuracy"):
            found: Json = (
                method["difference"][metric] if method["difference"] else {"mean": None, "interval": (None, None)}
            )
            low, high = found["interval"]
            row |= {
                f"{metric}_difference": found["mean"],
                f"{metric}_difference_low": low,
                f"{metric}_difference_high": high,
            }
        rows.append(row)
    return rows
