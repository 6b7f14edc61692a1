"""`icon compare`: methods by class orders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, unknown
from icon_core.methods import METHODS, method_named
from icon_core.metrics import Floats, bootstrap_interval, row_shares
from icon_pipeline.cache.reader import Cache
from icon_pipeline.files import (
    Json,
    check_version,
    claim_folder,
    read_json,
    sole_writer,
    write_file,
    write_json,
)
from icon_pipeline.progress import note
from icon_pipeline.runs.comparison_table import comparison_sections, comparison_values
from icon_pipeline.runs.config import Config, ScenarioConfig, keys_of, make_config, parse_assignments
from icon_pipeline.runs.store import RUNS, Run
from icon_pipeline.runs.training import train
from icon_pipeline.tables import as_csv, as_latex, as_markdown

FORMAT, VERSION = "icon-comparison", 1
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
class Outcome:
    path: Path
    results: Json
    shares: Floats  # of Avg and Last, for each test row, in the cache's order


def default_methods(cache: Cache, ablation: bool) -> list[str]:
    if ablation:
        return ["icon", *ABLATIONS, *(["icon:zero_shot_head=false"] if cache.text_aligned else [])]
    return [name for name, method in METHODS.items() if cache.text_aligned or not method.needs_aligned_text]


def compare(
    cache: Cache,
    variants: Sequence[str],
    orders: int,
    values: Json,
    device: torch.device,
    out: Path | None = None,
) -> Json:
    """Each variant is NAME or NAME:KEY=VALUE:…. A key in `values` goes to every method that has it."""
    if orders < 1 or not variants:
        raise IconError("A comparison needs at least one method and one order.")
    configs = _configs(cache, list(dict.fromkeys(variants)), orders, values)
    out = out or RUNS / f"compare-{cache.path.resolve().stem}"
    with sole_writer(out):
        claim_folder(out, "comparison")
        outcomes: dict[str, list[Outcome]] = {variant: [] for variant in configs}
        # Orders outside, so that a machine whose speed drifts treats all methods alike.
        for order in range(orders):
            for variant, by_order in configs.items():
                outcome = _outcome(train(cache, by_order[order], device))
                outcomes[variant].append(outcome)
                scores = "Avg {avg_accuracy:.2f}, Last {last_accuracy:.2f}".format(**outcome.results)
                note(f"{variant}, seed {by_order[order].scenario.seed}: {scores}")
        reference = "icon" if "icon" in outcomes else next(iter(outcomes))
        comparison = {
            "format": FORMAT,
            "version": VERSION,
            "path": str(out),
            "cache": str(cache.path),
            "evaluated_on": outcomes[reference][0].results["evaluated_on"],
            "seeds": [config.scenario.seed for config in configs[reference]],
            "reference": reference,
            "methods": [
                _summary(name, own, None if name == reference else outcomes[reference], out)
                for name, own in outcomes.items()
            ],
        }
        write_json(out / "comparison.json", comparison)
        write_file(out / "comparison.csv", as_csv(comparison_values(comparison)))
        write_file(out / "comparison.md", as_markdown(*comparison_sections(comparison)))
        write_file(out / "comparison.tex", as_latex(*comparison_sections(comparison)))
    return comparison


def read_comparison(folder: Path) -> Json:
    comparison = read_json(folder / "comparison.json")
    check_version(comparison.get("version"), VERSION, folder)
    return comparison


def _configs(cache: Cache, variants: list[str], orders: int, values: Json) -> dict[str, list[Config]]:
    """All are validated before the first is trained."""
    methods = {variant.split(":")[0] for variant in variants}
    known = {key for method in methods for key in keys_of(method)}
    for key in values.keys() - known:
        raise unknown("config key", key, known)
    configs = {}
    for variant in variants:
        method, *assignments = variant.split(":")
        if method_named(method).needs_aligned_text and not cache.text_aligned:
            raise IconError(f"{method} needs class texts in the same space as the images, and {cache.path} has none.")
        own = parse_assignments(assignments)
        if shared := sorted(own.keys() & ScenarioConfig.model_fields.keys() - {"tasks", "first_task"}):
            raise IconError(f"{variant}: {shared[0]} must be the same for all methods. Give it with --set.")
        # A config that names its method, as a sweep's does, must not retune the others.
        keys = keys_of(method) if values.get("method", method) == method else ScenarioConfig.model_fields
        chosen = {key: value for key, value in values.items() if key in keys} | own | {"method": method}
        first = make_config(chosen).scenario
        if orders > 1 and first.classes:
            chosen.setdefault("order", "seeded")
        configs[variant] = [make_config(chosen | {"seed": first.seed + i}, cache.exemplars) for i in range(orders)]
    return configs


def _outcome(run: Run) -> Outcome:
    record = run.finished_record()
    rows = record.arrays["rows"].numpy()
    if not len(rows):
        raise IconError("There are no test rows to compare on. Use --validation 0.2.")
    return Outcome(run.path, run.results(), row_shares(record.hits(), len(rows))[np.argsort(rows)])


def _summary(name: str, outcomes: list[Outcome], reference: list[Outcome] | None, out: Path) -> Json:
    def spread(values: list[float]) -> Json:
        return {
            "mean": float(np.mean(values)),
            "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "values": values,
        }

    difference = None
    if reference:
        by_row = np.mean([own.shares - other.shares for own, other in zip(outcomes, reference, strict=True)], axis=0)
        interval = bootstrap_interval(by_row)
        difference = {
            metric: {"mean": float(by_row[:, column].sum()), "interval": interval[:, column].tolist()}
            for column, metric in enumerate(METRICS[:2])
        }
    return {
        "method": name,
        "upper_bound": outcomes[0].results["upper_bound"],
        **{metric: spread([outcome.results[metric] for outcome in outcomes]) for metric in METRICS},
        "difference": difference,
        "runs": [os.path.relpath(outcome.path.resolve(), out.resolve()) for outcome in outcomes],
    }
