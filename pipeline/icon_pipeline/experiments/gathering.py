"""The runs that a report shows, with whatever must be scored or trained for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_core.scenarios.metrics import Floats
from icon_core.stability.breakdown import Breakdown
from icon_pipeline.config.keys import make_config
from icon_pipeline.environment.terminal import note
from icon_pipeline.experiments.comparison import read_comparison
from icon_pipeline.experiments.naming import run_names
from icon_pipeline.experiments.sweep import best_run, read_sweep
from icon_pipeline.experiments.worst_classes import WorstClass, worst_classes
from icon_pipeline.runs.evaluation import by_class, evaluate_run
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer
from icon_pipeline.schema.assessments import ByClass
from icon_pipeline.schema.experiments import Comparison, SweepResults
from icon_pipeline.schema.runs import Results


@dataclass
class Subject:
    """One run, or the first of several class orders."""

    name: str
    run: Run
    results: Results
    factors: Mapping[str, Breakdown]
    curves: Floats  # the accuracy after each step, (orders, steps)
    group: str  # of a comparison that has several
    classes: ByClass
    worst: list[WorstClass]


@dataclass(frozen=True)
class Gathered:
    subjects: list[Subject]
    comparisons: list[Comparison]
    sweeps: list[SweepResults]


def gather(paths: Sequence[Path], device: torch.device, without_kl: bool) -> Gathered:
    """Each path is a run, a comparison or a sweep. `without_kl` adds the first run's twin, trained with the KL off."""
    subjects, comparisons, sweeps, runs = [], [], [], list[Run]()
    for path in paths:
        if (path / "comparison.json").is_file():
            comparisons.append(comparison := read_comparison(path))
            for group in comparison.groups:
                for method in group.methods:
                    orders = [Run((path / run).resolve()) for run in method.runs]
                    name = ", ".join(filter(None, (method.method, group.name)))
                    subjects.append(_subject(name, orders, device, group.name))
        elif (path / "sweep.json").is_file():
            sweeps.append(read_sweep(path))
            runs += filter(None, [best_run(path, sweeps[-1])])
        else:
            runs.append(Run(path))
    subjects += [_subject(name, [run], device) for name, run in zip(run_names(runs), runs, strict=True)]
    uses = Counter(subject.name for subject in subjects)
    for position, subject in enumerate(subjects, 1):
        if uses[subject.name] > 1:
            subject.name += f" ({position})"
    if without_kl and subjects:
        twin = _twin_without_kl(subjects[0].run, device)
        subjects.append(_subject(f"{subjects[0].name}, kl_weight=0", [twin], device))
    return Gathered(subjects, comparisons, sweeps)


def _subject(name: str, runs: list[Run], device: torch.device, group: str = "") -> Subject:
    curves = np.array([run.finished_history().counts.step_accuracies for run in runs], dtype=float)
    run, classes = runs[0], by_class(runs[0])
    factors, worst = _factors(run, device), worst_classes(run, classes)
    return Subject(name, run, run.results(), factors, curves, group, classes, worst)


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
