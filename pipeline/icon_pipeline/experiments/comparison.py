"""`icon compare`: methods by class orders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, unknown
from icon_core.methods import METHODS, method_named
from icon_core.scenarios.metrics import Floats, bootstrap_interval, row_shares
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import Config, ScenarioConfig, keys_of, make_config
from icon_pipeline.config.parsing import parse_assignments
from icon_pipeline.environment.terminal import note
from icon_pipeline.runs.store import RUNS, Run
from icon_pipeline.runs.training import Trainer
from icon_pipeline.schema.experiments import ComparedMethod, Comparison, Difference, Differences, Spread
from icon_pipeline.schema.runs import ConfigValues, Results
from icon_pipeline.storage.json_files import read_json, write_json
from icon_pipeline.storage.migrations import COMPARISON
from icon_pipeline.storage.ownership import claim_folder, sole_writer

METRICS = ("avg_accuracy", "last_accuracy", "forgetting", "train_seconds", "state_bytes")
ABLATIONS = (
    "icon:kl_weight=0",
    "icon:likelihood_epochs=0",
    "icon:flow_blocks=0:kl_weight=0",
    "icon:nce_head=false",
    "icon:likelihood_head=false",
    "icon:centre_head=false",
    "icon:statistical_replay=false:memory=2000",
    "icon:clusters=1",
    "icon:similarity=cosine",
    "icon:latent_dim=24",
    "icon:input_map=false",
    "icon:adjust_logits=false",
    "icon:fit_head_weights=false",
    "icon:memory=2000",
)


@dataclass(frozen=True)
class ScoredRun:
    path: Path
    results: Results
    shares: Floats  # of Avg and Last, for each test row, in the cache's order


def default_methods(cache: Cache, ablation: bool) -> list[str]:
    if ablation:
        return ["icon", *ABLATIONS, *(["icon:zero_shot_head=false"] if cache.text_aligned else [])]
    return [name for name, method in METHODS.items() if cache.text_aligned or not method.needs_aligned_text]


def compare(
    cache: Cache,
    variants: Sequence[str],
    orders: int,
    values: ConfigValues,
    device: torch.device,
    out: Path | None = None,
) -> Comparison:
    """Each variant is NAME or NAME:KEY=VALUE:…. A key in `values` goes to every method that has it."""
    if orders < 1 or not variants:
        raise IconError("A comparison needs at least one method and one order.")
    configs = _configs(cache, list(dict.fromkeys(variants)), orders, values)
    out = out or RUNS / f"compare-{cache.path.resolve().stem}"
    with sole_writer(out):
        claim_folder(out, "comparison")
        trainer, scored = Trainer(cache, device), {variant: list[ScoredRun]() for variant in configs}
        # Orders outside, so that a machine whose speed drifts treats all methods alike.
        for order in range(orders):
            for variant, by_order in configs.items():
                scored[variant].append(_scored(trainer.train(by_order[order])))
                results, seed = scored[variant][-1].results, by_order[order].scenario.seed
                note(f"{variant}, seed {seed}: Avg {results.avg_accuracy:.2f}, Last {results.last_accuracy:.2f}")
        reference = "icon" if "icon" in scored else next(iter(scored))
        caveats = [caveat for own in scored.values() for caveat in own[0].results.feature_caveats]
        comparison = Comparison(
            **COMPARISON.stamp,
            path=str(out),
            cache=str(cache.path),
            evaluated_on=scored[reference][0].results.evaluated_on,
            seeds=[config.scenario.seed for config in configs[reference]],
            reference=reference,
            methods=[
                _summary(name, own, None if name == reference else scored[reference], out)
                for name, own in scored.items()
            ],
            caveats=list(dict.fromkeys(caveats)),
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


def _configs(cache: Cache, variants: list[str], orders: int, values: ConfigValues) -> dict[str, list[Config]]:
    """All are validated before the first is trained."""
    methods = {variant.split(":")[0] for variant in variants}
    known = {key for method in methods for key in keys_of(method)}
    if strangers := sorted(values.keys() - known):
        raise unknown("config key", strangers[0], known)
    configs = {}
    for variant in variants:
        method, *assignments = variant.split(":")
        if method_named(method).needs_aligned_text and not cache.text_aligned:
            raise IconError(f"{method} needs class texts in the same space as the images, and {cache.path} has none.")
        own = parse_assignments(assignments)
        if common := sorted(own.keys() & ScenarioConfig.model_fields.keys() - {"tasks", "first_task"}):
            raise IconError(f"{variant}: {common[0]} must be the same for all methods. Give it with --set.")
        # A config that names its method, as a sweep's does, must not retune the others.
        keys = keys_of(method) if values.get("method", method) == method else ScenarioConfig.model_fields
        chosen = {key: value for key, value in values.items() if key in keys} | own | {"method": method}
        first = make_config(chosen).scenario
        if orders > 1 and first.classes:
            chosen.setdefault("order", "seeded")
        configs[variant] = [make_config(chosen | {"seed": first.seed + i}, cache.exemplars) for i in range(orders)]
    return configs


def _scored(run: Run) -> ScoredRun:
    history = run.finished_history()
    rows = history.arrays["rows"].numpy()
    if not len(rows):
        raise IconError("There are no test rows to compare on. Use --validation 0.2.")
    return ScoredRun(run.path, run.results(), row_shares(history.hits(), len(rows))[np.argsort(rows)])


def _summary(name: str, runs: list[ScoredRun], reference: list[ScoredRun] | None, out: Path) -> ComparedMethod:
    return ComparedMethod(
        method=name,
        upper_bound=runs[0].results.upper_bound,
        **{metric: Spread.of([getattr(run.results, metric) for run in runs]) for metric in METRICS},
        difference=_differences(runs, reference) if reference else None,
        runs=[os.path.relpath(run.path.resolve(), out.resolve()) for run in runs],
    )


def _differences(runs: list[ScoredRun], reference: list[ScoredRun]) -> Differences:
    by_row = np.mean([own.shares - other.shares for own, other in zip(runs, reference, strict=True)], axis=0)
    means, intervals = by_row.sum(0).tolist(), bootstrap_interval(by_row).T.tolist()
    avg, last = (Difference(mean=mean, interval=interval) for mean, interval in zip(means, intervals, strict=True))
    return Differences(avg_accuracy=avg, last_accuracy=last)
