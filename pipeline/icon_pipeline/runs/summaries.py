"""A run's results in words, for the terminal and the report alike."""

from icon_pipeline.files import Json
from icon_pipeline.tables import Sections


def number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def headline(results: Json) -> dict[str, str]:
    return {
        "Avg": number(results["avg_accuracy"]),
        "Last": number(results["last_accuracy"]),
        "Forgetting": number(results["forgetting"]),
        "Backward transfer": number(results["backward_transfer"]),
        "State": size(results["state_bytes"]),
        "Training": f"{results['train_seconds']:.1f} s",
    }


def caveats(results: Json) -> list[str]:
    """What a reader must know before quoting the figures."""
    stabilized, untested = results["stabilized"], results["counts"]["totals"].count(0)
    applies = {
        f"{results['method']} is an upper bound, not a continual learner.": results["upper_bound"],
        "These figures are on validation rows, cut from the training split.": results["evaluated_on"] == "validation",
        "The feature map saw images of later tasks, so this is not a continual result.": stabilized
        and not stabilized["continual"],
        f"Tasks with no test rows are left out of the figures: {untested} here.": untested,
    }
    return [text for text, holds in applies.items() if holds]


def factor_table(factors: Json) -> tuple[list[str], Sections]:
    header = ["Factor", "Accuracy, central values", "Extreme values", "Drop"]
    rows = [
        [
            name,
            *(number(value, 1) for value in (found["seen"]["accuracy"], found["unseen"]["accuracy"], found["drop"])),
        ]
        for name, found in factors.items()
    ]
    return header, {"": rows}
