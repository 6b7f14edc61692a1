"""`icon stabilize`: a new run, with a feature map before the learner."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, unknown
from icon_core.learner import seeded
from icon_core.methods import method_named
from icon_core.stability.fitting import OBJECTIVES, STABLE_MAP, MapSettings, Pairs, fit_map
from icon_core.stability.geometry import describe, has_collapsed
from icon_pipeline.cache.reader import Cache
from icon_pipeline.files import Json
from icon_pipeline.runs.benchmarks import CachedBenchmark, load_benchmark
from icon_pipeline.runs.config import make_config, validated
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Stabilizer, train

FEWEST_IMAGES = 8


def stabilize(
    run: Run,
    device: torch.device,
    out: Path | None = None,
    objective: str = STABLE_MAP,
    factors: Sequence[str] = (),
    first_task_only: bool = False,
    changes: Json | None = None,
    cache_path: Path | None = None,
) -> Run:
    if objective not in OBJECTIVES:
        raise unknown("objective", objective, OBJECTIVES)
    settings = validated(MapSettings(), changes or {})
    run.finished_record()
    if run.recipe["stabilizer"]:
        raise IconError(f"{run.path} already has a feature map. Stabilize the run that it was made from.")
    if objective != STABLE_MAP and method_named(run.scenario.method).needs_aligned_text:
        raise IconError(
            f"{objective} moves features away from the texts that {run.scenario.method} needs. Use {STABLE_MAP}."
        )
    cache = run.open_cache(cache_path)
    benchmark, tables = load_benchmark(cache, run.scenario, device), _tables(cache, factors)
    pairs, saw_later_tasks = _pairs(cache, benchmark, tables, first_task_only)

    with seeded(run.scenario.seed), torch.no_grad():
        feature_map = fit_map(objective, pairs, settings)
        before = describe(pairs.clean[pairs.sources], pairs.views)
        after = describe(feature_map(pairs.clean)[pairs.sources], feature_map(pairs.views))
    if has_collapsed(before, after):
        changed = ", ".join(f"{name} {before[name]:.3g} → {after[name]:.3g}" for name in before)
        raise IconError(f"The {objective} map collapsed ({changed}), so no run was written. Lower lr or epochs.")
    summary = {
        "objective": objective,
        "tables": tables,
        "images": len(pairs.clean),
        "views": len(pairs.views),
        "continual": not saw_later_tasks,
        "before": before,
        "after": after,
    }
    recipe = {
        "objective": objective,
        "settings": settings.model_dump(),
        "first_task_only": first_task_only,
        "views": cache.fingerprint(tables),
    }
    final_state = run.model(device).classifier.learner.state() if feature_map.inference_only else None
    return train(
        cache,
        make_config(run.config),
        device,
        out,
        stabilizer=Stabilizer(recipe, feature_map, summary, final_state),
    )


def _tables(cache: Cache, factors: Sequence[str]) -> list[str]:
    stored = {table.removeprefix("views/train-"): table for table in cache.views("train")}
    if not stored:
        raise IconError(f"{cache.path} has no views. Repeat its icon extract command with --views or --shifts.")
    for factor in set(factors) - stored.keys():
        raise unknown("factor among this cache's views", factor, stored)
    return [table for factor, table in stored.items() if factor in factors or not factors]


def _pairs(cache: Cache, benchmark: CachedBenchmark, tables: list[str], first_task_only: bool) -> tuple[Pairs, bool]:
    """Views of the rows that the run trained on, and whether any of those rows is of a later task."""
    tasks = benchmark.scenario.train_rows
    allowed = tasks[0] if first_task_only else np.concatenate(tasks)
    row_of_number = np.full(cache.table("train").rows, -1)
    row_of_number[benchmark.train.numbers[allowed]] = allowed
    views, rows = [], []
    for table in map(cache.load, tables):
        own_rows = row_of_number[table.source_rows]
        views.append(table.features[own_rows >= 0])
        rows.append(own_rows[own_rows >= 0])
    images, sources = np.unique(np.concatenate(rows), return_inverse=True)
    if len(images) < FEWEST_IMAGES:
        raise IconError(f"A map needs views of at least {FEWEST_IMAGES} training images, and there are {len(images)}.")
    device = benchmark.train_features.device
    pairs = Pairs(
        benchmark.train_features[images].float(),
        torch.from_numpy(np.concatenate(views)).to(device).float(),
        torch.from_numpy(sources).to(device),
    )
    return pairs, not np.isin(images, tasks[0]).all()
