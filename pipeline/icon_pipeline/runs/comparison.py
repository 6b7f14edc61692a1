"""`icon compare`: methods by class orders, for each cache and protocol."""

import os
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from icon_core.errors import IconError, some, unknown
from icon_core.methods import METHODS, method_named
from icon_core.methods.baselines.prompts import PromptLearner
from icon_core.metrics import Floats, bootstrap_interval, row_shares
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment import explained, log
from icon_pipeline.io import read_json, results_folder, write_json
from icon_pipeline.migrations import COMPARISON
from icon_pipeline.options import parse_assignments
from icon_pipeline.records import ConfigValues, Frozen
from icon_pipeline.runs.config import SCENARIO_KEYS, Config, ScenarioConfig, keys_of, make_config, splits_by_column
from icon_pipeline.runs.folder import RUNS, EvaluatedOn, Results
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer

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
KEYS_OF_ALL_VARIANTS = {"method", "seed", "classes", "order", "validation"}
KEYS_OF_ALL_PROTOCOLS = {"method", "validation"}
METRICS = ("avg_accuracy", "last_accuracy", "forgetting", "train_seconds", "state_bytes")
FEW_SHOT_METRICS = ("base_accuracy", "novel_accuracy", "harmonic_accuracy")


class Spread(Frozen):
    mean: float
    std: float | None  # None of a single value
    values: list[int | float]

    @classmethod
    def of(cls, values: list[float]) -> Self:
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), std=std, values=values)


class Difference(Frozen):
    mean: float
    interval: tuple[float, float]


class Differences(Frozen):
    avg_accuracy: Difference
    last_accuracy: Difference


class ComparedMethod(Frozen):
    method: str
    upper_bound: bool
    avg_accuracy: Spread
    last_accuracy: Spread
    base_accuracy: Spread | None  # these three with `shots` alone
    novel_accuracy: Spread | None
    harmonic_accuracy: Spread | None
    forgetting: Spread
    train_seconds: Spread
    state_bytes: Spread
    difference: Differences | None  # None of the reference itself, and of a variant with other tasks
    devices: list[str]  # that its runs were timed on
    runs: list[str]  # relative to the comparison's folder


class ComparedGroup(Frozen):
    """The methods on one cache, under one protocol."""

    name: str
    cache: str
    seeds: list[int]
    reference: str
    methods: list[ComparedMethod]


class Comparison(Frozen):
    format: str
    version: int
    path: str
    evaluated_on: EvaluatedOn
    groups: list[ComparedGroup]
    caveats: list[str]


class ComparisonPlan(NamedTuple):
    methods: Sequence[str] = ()  # each NAME or NAME:KEY=VALUE:…. By default all that fit a cache
    protocols: Sequence[str] = ()  # each KEY=VALUE:…, after a name if it is to have one
    orders: int = 3
    ablation: bool = False


class PlannedGroup(NamedTuple):
    name: str
    cache: Cache
    configs: dict[str, list[Config]]  # for each variant, one for each order


def planned_groups(caches: Sequence[Cache], plan: ComparisonPlan, values: ConfigValues) -> list[PlannedGroup]:
    """One for each cache and protocol, all validated. A key in `values` goes to every method that has it."""
    if plan.orders < 1:
        raise IconError("A comparison needs at least one order.")
    protocols = [_protocol(text) for text in dict.fromkeys(plan.protocols)] or [("", {})]
    names = cache_names([cache.path for cache in caches]) if len(caches) > 1 else [""]
    variants = [_variants(cache, plan, may_skip=any(one.text_aligned for one in caches)) for cache in caches]
    known = {key for own in variants for variant in own for key in keys_of(variant.split(":")[0])}
    if strangers := sorted(values.keys() - known):
        raise unknown("config key", strangers[0], known)
    groups = []
    for (name, cache, own), (protocol, keys) in product(zip(names, caches, variants, strict=True), protocols):
        configs = {variant: _configs(cache, variant, plan.orders, values | keys) for variant in own}
        groups.append(PlannedGroup(", ".join(filter(None, (name, protocol))), cache, configs))
    return groups


def cache_names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell them apart."""
    stems = [path.resolve().stem for path in paths]
    is_clear = len(set(stems)) == len({path.resolve() for path in paths})
    return stems if is_clear else [str(path) for path in paths]


def _protocol(text: str) -> tuple[str, ConfigValues]:
    first, *rest = text.split(":")
    name, keys = (text, parse_assignments([first, *rest])) if "=" in first else (first, parse_assignments(rest))
    allowed = SCENARIO_KEYS - KEYS_OF_ALL_PROTOCOLS
    if strangers := sorted(keys.keys() - allowed):
        raise unknown("key of a protocol", strangers[0], allowed)
    if not keys:
        raise IconError(f"--protocol {text} sets no key. Write it as in 'B50 Inc10:first_task=50:increment=10'.")
    return name, keys


def _variants(cache: Cache, plan: ComparisonPlan, may_skip: bool) -> list[str]:
    usual = []
    if plan.ablation:
        usual = ["icon", *ABLATIONS, *(["icon:zero_shot_head=false"] if cache.text_aligned else [])]
    elif not plan.methods:
        usual = [name for name, method in METHODS.items() if not issubclass(method, PromptLearner)]
    variants = list(dict.fromkeys([*usual, *plan.methods]))
    unfit = [one for one in variants if method_named(one.split(":")[0]).needs_aligned_text and not cache.text_aligned]
    if named := [name for name in unfit if name in plan.methods]:
        problem = f"{some(named)} needs class texts in the same space as the images, and {cache.path} has none"
        if not may_skip or unfit == variants:
            raise IconError(f"{problem}.")
        log.info(f"{problem}: its cells stay empty.")
    return [name for name in variants if name not in unfit]


def _configs(cache: Cache, variant: str, orders: int, values: ConfigValues) -> list[Config]:
    method, *assignments = variant.split(":")
    own = parse_assignments(assignments)
    if common := sorted(own.keys() & KEYS_OF_ALL_VARIANTS):
        raise IconError(f"{variant}: {common[0]} must be the same for all methods. Give it with --set.")
    # A config that names its method, as a sweep's does, must not retune the others.
    keys = keys_of(method) if values.get("method", method) == method else SCENARIO_KEYS
    chosen = {key: value for key, value in values.items() if key in keys} | own | {"method": method}
    first = make_config(chosen).scenario
    if orders > 1 and first.classes:
        chosen.setdefault("order", "seeded")
    if orders > 1 and splits_by_column(first, cache):
        chosen.setdefault("task_order", "seeded")
    return [make_config(chosen | {"seed": first.seed + order}, cache.header.exemplars) for order in range(orders)]


class ScoredRun(NamedTuple):
    path: Path
    results: Results
    scenario: ScenarioConfig  # without its method
    device: str
    shares: Floats  # of Avg and Last, for each test row, in the cache's order


def compare(
    paths: Sequence[Path], plan: ComparisonPlan, values: ConfigValues, device: torch.device, out: Path | None = None
) -> Comparison:
    caches = [Cache(path) for path in {path.resolve(): path for path in paths}.values()]
    planned = planned_groups(caches, plan, values)
    out = out or RUNS / f"compare-{'-'.join(cache.path.resolve().stem for cache in caches)[:200]}"
    with results_folder(out, "comparison"):
        scored = [_scored_runs(group, device) for group in planned]
        groups = [_group(group, runs, out) for group, runs in zip(planned, scored, strict=True)]
        firsts = [
            (f"{group.name}: " if len(caches) > 1 else "", own[0].results)
            for group, runs in zip(groups, scored, strict=True)
            for own in runs.values()
        ]
        comparison = Comparison(
            **COMPARISON.stamp,
            path=str(out),
            evaluated_on=firsts[0][1].evaluated_on,
            groups=groups,
            caveats=list(dict.fromkeys(where + text for where, one in firsts for text in one.feature_caveats)),
        )
        write_json(out / "comparison.json", comparison.as_json())
    return comparison


def read_comparison(folder: Path) -> Comparison:
    stored = read_json(folder / "comparison.json")
    version = COMPARISON.checked_version(stored.get("version"), folder)
    with explained(f"read {folder / 'comparison.json'}", "It is damaged or was edited. Repeat its icon compare."):
        return Comparison(**COMPARISON.migrated(version, stored)[0])


def _scored_runs(group: PlannedGroup, device: torch.device) -> dict[str, list[ScoredRun]]:
    trainer = Trainer(group.cache, device)
    scored = {variant: list[ScoredRun]() for variant in group.configs}
    # Orders outside, so that a machine whose speed drifts treats all methods alike.
    for configs in zip(*group.configs.values(), strict=True):
        for variant, config in zip(scored, configs, strict=True):
            scored[variant].append(run := _scored(trainer.train(config)))
            which = ", ".join(filter(None, (group.name, variant, f"seed {config.scenario.seed}")))
            log.info(f"{which}: Avg {run.results.avg_accuracy:.2f}, Last {run.results.last_accuracy:.2f}")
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
    seeds = [run.scenario.seed for run in scored[reference]]
    methods = [_summary(name, runs, scored[reference], out) for name, runs in scored.items()]
    cache = str(planned.cache.path)
    return ComparedGroup(name=planned.name, cache=cache, seeds=seeds, reference=reference, methods=methods)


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
    means = by_row.sum(0).tolist()
    intervals = bootstrap_interval(by_row).T.tolist()
    avg, last = (Difference(mean=mean, interval=interval) for mean, interval in zip(means, intervals, strict=True))
    return Differences(avg_accuracy=avg, last_accuracy=last)
