"""Names for runs that stand side by side."""

from collections.abc import Sequence
from pathlib import Path

from icon_pipeline.config.keys import scenario_keys
from icon_pipeline.experiments.variants import cache_names
from icon_pipeline.runs.store import Run

MOST_KEYS, LONGEST_VALUE = 4, 24


def run_names(runs: Sequence[Run]) -> list[str]:
    """Each is its method, and what sets it apart: its dataset, its backbone, its tasks and its settings."""
    origins = cache_names([Path(run.header.cache_paths[-1]) for run in runs]), [_backbone(run) for run in runs]
    telling = [names for names in origins if len(set(names)) > 1]
    return [
        ", ".join([run.scenario.method, *(names[position] for names in telling), *_own_settings(run, runs)])
        for position, run in enumerate(runs)
    ]


def _backbone(run: Run) -> str:
    if not (backbone := run.recipe.backbone):
        return "imported"
    library, _, name = backbone.spec.partition(":")
    name = Path(name).name if library == "hf" or name.startswith("local-dir:") else name
    return f"{name} at {backbone.preprocessing.size} px" + (" (tuned)" if backbone.update else "")


def _own_settings(run: Run, runs: Sequence[Run]) -> list[str]:
    """A key of the scenario is compared among all runs, and a method's among that method's."""
    method = run.scenario.method
    changed = [
        f"{key}={value!s:.{LONGEST_VALUE}}"
        for key, value in run.recipe.config.items()
        if key != "method" and value is not None
        if any(
            other.recipe.config.get(key) != value
            for other in runs
            if key in scenario_keys(method) or other.scenario.method == method
        )
    ]
    return [*([run.recipe.stabilizer.objective] if run.recipe.stabilizer else []), *changed[:MOST_KEYS]]
