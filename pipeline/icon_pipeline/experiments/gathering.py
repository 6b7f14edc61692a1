"""The runs that a report shows, with whatever must be scored or trained for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_core.stability.breakdown import Breakdown
from icon_pipeline.config.keys import make_config
from icon_pipeline.environment.terminal import note
from icon_pipeline.experiments.comparison import read_comparison
from icon_pipeline.experiments.worst_classes import WorstClass, worst_classes
from icon_pipeline.runs.evaluation import by_class, evaluate_run
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer
from icon_pipeline.schema.assessments import ByClass
from icon_pipeline.schema.experiments import Comparison
from icon_pipeline.schema.runs import Results

LONGEST_NAME = 48


@dataclass
class Subject:
    """One run, or the first of several class orders."""

    name: str
    run: Run
    results: Results
    factors: Mapping[str, Breakdown]
    curve: list[float | None]  # the accuracy after each step, as the mean over the orders
    classes: ByClass
    worst: list[WorstClass]


def gather(paths: Sequence[Path], device: torch.device, without_kl: bool) -> tuple[list[Subject], list[Comparison]]:
    """Each path is a run or a comparison's folder. `without_kl` adds the first run's twin, trained with the KL off."""
    subjects, comparisons = [], []
    runs = [Run(path) for path in paths if not (path / "comparison.json").is_file()]
    for folder in (path for path in paths if (path / "comparison.json").is_file()):
        comparisons.append(comparison := read_comparison(folder))
        for method in comparison.methods:
            subjects.append(_subject(method.method, [Run((folder / run).resolve()) for run in method.runs], device))
    subjects += [_subject(_name(run, runs), [run], device) for run in runs]
    uses = Counter(subject.name for subject in subjects)
    for position, subject in enumerate(subjects, 1):
        if uses[subject.name] > 1:
            subject.name += f" ({position})"
    if without_kl:
        twin = _twin_without_kl(subjects[0].run, device)
        subjects.append(_subject(f"{subjects[0].name}, kl_weight=0", [twin], device))
    return subjects, comparisons


def _name(run: Run, runs: list[Run]) -> str:
    """Runs of one method are told apart by the settings in which they differ."""
    others = [other.recipe.config for other in runs if other.scenario.method == run.scenario.method]
    changed = [f"{key}={value}" for key, value in run.recipe.config.items() if any(o.get(key) != value for o in others)]
    stabilizer = [run.recipe.stabilizer.objective] if run.recipe.stabilizer else []
    return ", ".join([run.scenario.method, *stabilizer, *changed[:2]])[:LONGEST_NAME]


def _subject(name: str, runs: list[Run], device: torch.device) -> Subject:
    curves = np.array([run.finished_history().counts.step_accuracies for run in runs], dtype=float)
    run, classes = runs[0], by_class(runs[0])
    factors, worst = _factors(run, device), worst_classes(run, classes)
    return Subject(name, run, run.results(), factors, curves.mean(0).tolist(), classes, worst)


def _factors(run: Run, device: torch.device) -> Mapping[str, Breakdown]:
    """These alone need the cache and the method's code. All else in a report is in the run."""
    try:
        cache = run.find_cache()
        has_factors = cache.views("test") or cache.table("train").has("factors")
        return evaluate_run(run, device).factors if has_factors else {}
    except IconError as error:
        note(f"The report shows no factors: {str(error).split('. ')[0]}.")
        return {}


def _twin_without_kl(run: Run, device: torch.device) -> Run:
    if not run.recipe.config.get("kl_weight") or run.recipe.stabilizer:
        raise IconError("--without-kl needs a plain run of icon or icon-paper that has the KL on.")
    return Trainer(run.open_cache(), device, run.path.parent).train(make_config(run.recipe.config | {"kl_weight": 0}))
