"""The runs and models that a report shows, with whatever must be scored or trained for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_core.metrics import Breakdown, Floats
from icon_pipeline.config.keys import make_config
from icon_pipeline.environment.terminal import note
from icon_pipeline.experiments.comparison import read_comparison
from icon_pipeline.experiments.findings import Findings, TestedModel, findings_of, tested_model
from icon_pipeline.experiments.naming import run_names
from icon_pipeline.experiments.sweep import best_run, read_sweep
from icon_pipeline.runs.evaluation import evaluate_run
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer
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
    findings: Findings


@dataclass(frozen=True)
class Gathered:
    subjects: list[Subject]
    comparisons: list[Comparison]
    sweeps: list[SweepResults]
    models: list[TestedModel]


def gather(paths: Sequence[Path], device: torch.device, without_kl: bool, cache: Path | None = None) -> Gathered:
    """Each path is a run, a comparison, a sweep, or a model to test on `cache`.

    `without_kl` adds the first run's twin, trained with the KL off.
    """
    subjects, comparisons, sweeps, models, runs = [], [], [], [], list[Run]()
    for path in paths:
        if (path / "comparison.json").is_file():
            comparisons.append(comparison := read_comparison(path))
            for group in comparison.groups:
                for method in group.methods:
                    orders = [Run((path / run).resolve()) for run in method.runs]
                    name = ", ".join(filter(None, (method.method, group.name)))
                    subjects.append(_subject(name, orders, device, cache, group.name))
        elif (path / "sweep.json").is_file():
            sweeps.append(read_sweep(path))
            runs += filter(None, [best_run(path, sweeps[-1])])
        elif not path.is_file() and _is_its_own(Run(path), cache):
            runs.append(Run(path))
        elif cache:
            models.append(tested_model(path, cache, device))
        else:
            raise IconError(f"A model's report shows it on a cache's test split. Give {path} a --cache.")
    is_alone = len(runs) == 1 and not subjects
    for name, run in zip(run_names(runs), runs, strict=True):
        subjects.append(_subject(name, [run], device, cache, is_alone=is_alone))
    uses = Counter(subject.name for subject in subjects)
    for position, subject in enumerate(subjects, 1):
        if uses[subject.name] > 1:
            subject.name += f" ({position})"
    if without_kl and subjects:
        twin = _twin_without_kl(subjects[0].run, device, cache)
        subjects.append(_subject(f"{subjects[0].name}, kl_weight=0", [twin], device, cache))
    return Gathered(subjects, comparisons, sweeps, models)


def _is_its_own(run: Run, cache: Path | None) -> bool:
    """On another cache, a run is tested as a model is."""
    return cache is None or run.was_trained_on(run.find_cache(cache))


def _subject(
    name: str, runs: list[Run], device: torch.device, cache: Path | None, group: str = "", is_alone: bool = False
) -> Subject:
    curves = np.array([run.finished_history().counts.step_accuracies for run in runs], dtype=float)
    run, factors = runs[0], _factors(runs[0], device, cache)
    return Subject(name, run, run.results(), factors, curves, group, findings_of(run, cache, is_alone))


def _factors(run: Run, device: torch.device, cache_path: Path | None) -> Mapping[str, Breakdown]:
    """These alone need the cache and the method's code. All else in a report is in the run."""
    try:
        cache = run.find_cache(cache_path)
        has_factors = cache.views("test") or cache.table("train").has("factors")
        return evaluate_run(run, device, cache_path).factors if has_factors else {}
    except IconError as error:
        note(f"The report shows no factors: {str(error).split('. ')[0]}.")
        return {}


def _twin_without_kl(run: Run, device: torch.device, cache: Path | None) -> Run:
    if not run.recipe.config.get("kl_weight") or run.recipe.stabilizer:
        raise IconError("--without-kl needs a plain run of icon or icon-paper that has the KL on.")
    return Trainer(run.open_cache(cache), device, run.path.parent).train(
        make_config(run.recipe.config | {"kl_weight": 0})
    )
