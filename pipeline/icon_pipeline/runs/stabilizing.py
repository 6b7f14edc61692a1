"""`icon stabilize`: a new run, with a feature map before the learner."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from icon_core.classifier import predict_tested
from icon_core.errors import IconError, unknown
from icon_core.feature_maps import OBJECTIVES, STABLE_MAP, MapSettings, Pairs, describe, fit_map, has_collapsed
from icon_core.learner import seeded
from icon_core.methods import method_named
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment import log
from icon_pipeline.io import Json, sole_writer
from icon_pipeline.model.records import Stabilization, step_now
from icon_pipeline.records import ConfigValues, validated
from icon_pipeline.runs.config import CachedBenchmark, load_benchmark, make_config
from icon_pipeline.runs.folder import RUNS, MapRecipe
from icon_pipeline.runs.store import Run, default_folder, existing_run
from icon_pipeline.runs.training import FittedMap, Trainer, score_latest_step

FEWEST_IMAGES = 8


def stabilize(
    path: Path,
    objective: str,
    factors: Sequence[str],
    first_task_only: bool,
    changes: ConfigValues,
    device: torch.device,
    out: Path | None,
    cache_path: Path | None,
) -> Run:
    """With no `factors`, the map is fitted on all views."""
    run = Run(path)
    if objective not in OBJECTIVES:
        raise unknown("objective", objective, OBJECTIVES)
    settings = validated(MapSettings(), changes)
    run.finished_history()
    if run.recipe.stabilizer:
        raise IconError(f"{run.path} already has a feature map. Stabilize the run that it was made from.")
    if objective != STABLE_MAP and method_named(run.scenario.method).needs_aligned_text:
        raise IconError(f"{objective} moves features away from the texts of {run.scenario.method}. Use {STABLE_MAP}.")
    cache = run.open_cache(cache_path)
    benchmark = load_benchmark(cache, run.scenario, device)
    tables = _tables(cache, factors)
    pairs, saw_later_tasks = _pairs(cache, benchmark, tables, first_task_only)

    with seeded(run.scenario.seed), torch.no_grad():
        feature_map = fit_map(objective, pairs, settings)
        before = describe(pairs.clean[pairs.originals], pairs.views)
        after = describe(feature_map(pairs.clean)[pairs.originals], feature_map(pairs.views))
    if has_collapsed(before, after):
        changed = ", ".join(f"{name} {before[name]:.3g} → {after[name]:.3g}" for name in before)
        raise IconError(f"The {objective} map collapsed ({changed}), so no run was written. Lower lr or epochs.")
    sizes: Json = {"images": len(pairs.clean), "views": len(pairs.views), "before": before, "after": after}
    summary = Stabilization(objective=objective, tables=tables, continual=not saw_later_tasks, **sizes)
    fitted_on: Json = {"first_task_only": first_task_only, "views": cache.fingerprint(tables)}
    recipe = MapRecipe(objective=objective, settings=settings.model_dump(), **fitted_on)
    fitted = FittedMap(recipe, feature_map, summary)
    if feature_map.inference_only:
        return _with_map_at_the_end(run, fitted, cache, benchmark, out)
    return Trainer(cache, device).train(make_config(run.recipe.config), out, fitted)


def _with_map_at_the_end(
    plain: Run, fitted: FittedMap, cache: Cache, benchmark: CachedBenchmark, out: Path | None
) -> Run:
    """The learner and its earlier steps stay as they were. Only the last step is scored again, through the map."""
    recipe = plain.recipe.changed(stabilizer=fitted.recipe)
    out = out or default_folder(RUNS, cache, recipe)
    with sole_writer(out):
        run = existing_run(out, recipe)
        if run and run.checkpoint_path.exists() and run.history().finished:
            log.info(f"Reusing {out}, which already has this map.")
        else:
            model = plain.model(benchmark.train_features.device)
            history = plain.history()
            entries = plain.log()
            model.stabilize(fitted.feature_map, fitted.summary)
            model.record(step_now("stabilize"))
            score_latest_step(history, predict_tested(model, benchmark, history.steps_done - 1), model, benchmark)
            if entries:
                entries[-1]["accuracy"] = history.counts.last
            run = run or Run.create(out, recipe, cache, model.device)
            run.replace_log(entries)
            run.save(model, history)
        run.publish_results()
    return run


def _tables(cache: Cache, factors: Sequence[str]) -> list[str]:
    stored = {table.removeprefix("views/train-"): table for table in cache.views("train")}
    if not stored:
        raise IconError(f"{cache.path} has no views. Repeat its icon extract command with --views or --shifts.")
    if strangers := sorted(set(factors) - stored.keys()):
        raise unknown("factor among this cache's views", strangers[0], stored)
    return [table for factor, table in stored.items() if factor in factors or not factors]


def _pairs(cache: Cache, benchmark: CachedBenchmark, tables: list[str], first_task_only: bool) -> tuple[Pairs, bool]:
    """Views of the rows that the run trained on, and whether any of those rows is of a later task."""
    tasks = benchmark.scenario.train_rows
    allowed = tasks[0] if first_task_only else np.concatenate(tasks)
    row_of_number = np.full(cache.table("train").rows, -1)
    row_of_number[benchmark.train.numbers[allowed]] = allowed
    views = []
    rows = []
    for table in map(cache.load, tables):
        own_rows = row_of_number[table.source_rows]
        views.append(table.features[own_rows >= 0])
        rows.append(own_rows[own_rows >= 0])
    images, originals = np.unique(np.concatenate(rows), return_inverse=True)
    if len(images) < FEWEST_IMAGES:
        raise IconError(f"A map needs views of at least {FEWEST_IMAGES} training images, and there are {len(images)}.")
    device = benchmark.train_features.device
    shown = torch.from_numpy(np.concatenate(views)).to(device).float()
    pairs = Pairs(benchmark.train_features[images].float(), shown, torch.from_numpy(originals).to(device))
    return pairs, not np.isin(images, tasks[0]).all()
