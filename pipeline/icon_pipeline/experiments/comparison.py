"""`icon compare`: methods by class orders, for each cache and protocol."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icon_core.errors import IconError
from icon_core.metrics import Floats, bootstrap_interval, row_shares
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import ScenarioConfig
from icon_pipeline.environment.terminal import note
from icon_pipeline.experiments.variants import ComparisonPlan, PlannedGroup, planned_groups
from icon_pipeline.runs.folder import RUNS
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer
from icon_pipeline.schema.experiments import ComparedGroup, ComparedMethod, Comparison, Difference, Differences, Spread
from icon_pipeline.schema.runs import ConfigValues, Results
from icon_pipeline.storage.json_files import read_json, write_json
from icon_pipeline.storage.migrations import COMPARISON
from icon_pipeline.storage.ownership import claim_folder, sole_writer

METRICS = ("avg_accuracy", "last_accuracy", "forgetting", "train_seconds", "state_bytes")
FEW_SHOT_METRICS = ("base_accuracy", "novel_accuracy", "harmonic_accuracy")


@dataclass(frozen=True)
class ScoredRun:
    path: Path
    results: Results
    scenario: ScenarioConfig  # without its method
    device: str
    shares: Floats  # of Avg and Last, for each test row, in the cache's order


def compare(
    caches: Sequence[Cache], plan: ComparisonPlan, values: ConfigValues, device: torch.device, out: Path | None = None
) -> Comparison:
    planned = planned_groups(caches, plan, values)
    out = out or RUNS / f"compare-{'-'.join(cache.path.resolve().stem for cache in caches)[:200]}"
    with sole_writer(out):
        claim_folder(out, "comparison")
        scored = [_scored_runs(group, device) for group in planned]
        groups = [_group(group, runs, out) for group, runs in zip(planned, scored, strict=True)]
        firsts = [
            (f"{group.name}: " if len(caches) > 1 else "", own[0].results)
            for group, runs in zip(groups, scored, strict=True)
            for own in runs.values()
        ]
        comparison = Comparison(
            **COMPARISON.stamp,
            **{key: value for key, value in groups[0] if key != "name"},
            path=str(out),
            evaluated_on=firsts[0][1].evaluated_on,
            groups=groups,
            caveats=list(dict.fromkeys(where + text for where, one in firsts for text in one.feature_caveats)),
        )
        write_json(out / "comparison.json", comparison.as_json())
    return comparison


def read_comparison(folder: Path) -> Comparison:
    stored = read_json(folder / "comparison.json")
    current, _ = COMPARISON.migrated(COMPARISON.checked_version(stored.get("version"), folder), stored)
    try:
        return Comparison(**current)
    except ValueError as error:
        raise IconError(f"{folder / 'comparison.json'} is damaged or was edited. Repeat its icon compare.") from error


def _scored_runs(group: PlannedGroup, device: torch.device) -> dict[str, list[ScoredRun]]:
    trainer, scored = Trainer(group.cache, device), {variant: list[ScoredRun]() for variant in group.configs}
    # Orders outside, so that a machine whose speed drifts treats all methods alike.
    for configs in zip(*group.configs.values(), strict=True):
        for variant, config in zip(scored, configs, strict=True):
            scored[variant].append(run := _scored(trainer.train(config)))
            which = ", ".join(filter(None, (group.name, variant, f"seed {config.scenario.seed}")))
            note(f"{which}: Avg {run.results.avg_accuracy:.2f}, Last {run.results.last_accuracy:.2f}")
    return scored


def _scored(run: Run) -> ScoredRun:
    history = run.finished_history()
    rows = history.arrays["rows"]
    if not len(rows):
        raise IconError("There are no test rows to compare on. Use --validation 0.2.")
    shares = row_shares(history.hits(), len(rows))[np.argsort(rows)]
    return ScoredRun(run.path, run.results(), run.scenario.model_copy(update={"method": ""}), run.header.device, shares)


def _group(planned: PlannedGroup, scored: dict[str, list[ScoredRun]], out: Path) -> ComparedGroup:
    reference = "icon" if "icon" in scored else next(iter(scored))
    return ComparedGroup(
        name=planned.name,
        cache=str(planned.cache.path),
        seeds=[run.scenario.seed for run in scored[reference]],
        reference=reference,
        methods=[_summary(name, runs, scored[reference], out) for name, runs in scored.items()],
    )


def _summary(name: str, runs: list[ScoredRun], reference: list[ScoredRun], out: Path) -> ComparedMethod:
    values = {metric: [getattr(run.results, metric) for run in runs] for metric in (*METRICS, *FEW_SHOT_METRICS)}
    spreads: dict[str, Any] = {metric: None if None in found else Spread.of(found) for metric, found in values.items()}
    is_comparable = runs is not reference and runs[0].scenario == reference[0].scenario
    return ComparedMethod(
        method=name,
        upper_bound=runs[0].results.upper_bound,
        **spreads,
        difference=_differences(runs, reference) if is_comparable else None,
        devices=sorted({run.device for run in runs}),
        runs=[os.path.relpath(run.path.resolve(), out.resolve()) for run in runs],
    )


def _differences(runs: list[ScoredRun], reference: list[ScoredRun]) -> Differences:
    by_row = np.mean([own.shares - other.shares for own, other in zip(runs, reference, strict=True)], axis=0)
    means, intervals = by_row.sum(0).tolist(), bootstrap_interval(by_row).T.tolist()
    avg, last = (Difference(mean=mean, interval=interval) for mean, interval in zip(means, intervals, strict=True))
    return Differences(avg_accuracy=avg, last_accuracy=last)
