"""`icon stabilize`: a new run, with a feature map before the learner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, unknown
from icon_core.feature_maps import OBJECTIVES, STABLE_MAP, MapSettings, Pairs, describe, fit_map, has_collapsed
from icon_core.learner import seeded
from icon_core.loop import predict_tested
from icon_core.methods import method_named
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import make_config
from icon_pipeline.config.validation import validated
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.history import step_now
from icon_pipeline.runs.benchmarks import CachedBenchmark, load_benchmark
from icon_pipeline.runs.folder import RUNS
from icon_pipeline.runs.identity import default_folder, existing_run
from icon_pipeline.runs.recording import score_latest_step
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import FittedMap, Trainer
from icon_pipeline.schema.runs import ConfigValues, MapRecipe, Stabilization
from icon_pipeline.storage.ownership import sole_writer

FEWEST_IMAGES = 8


@dataclass(frozen=True)
class MapPlan:
    objective: str = STABLE_MAP
    factors: Sequence[str] = ()  # by default, all views
    first_task_only: bool = False
    settings: ConfigValues = field(default_factory=dict)


def stabilize(
    run: Run, plan: MapPlan, device: torch.device, out: Path | None = None, cache_path: Path | None = None
) -> Run:
    objective = plan.objective
    if objective not in OBJECTIVES:
        raise unknown("objective", objective, OBJECTIVES)
    settings = validated(MapSettings(), plan.settings)
    run.finished_history()
    if run.recipe.stabilizer:
        raise IconError(f"{run.path} already has a feature map. Stabilize the run that it was made from.")
    if objective != STABLE_MAP and method_named(run.scenario.method).needs_aligned_text:
        raise IconError(
            f"{objective} moves features away from the texts that {run.scenario.method} needs. Use {STABLE_MAP}."
        )
    cache = run.open_cache(cache_path)
    benchmark, tables = load_benchmark(cache, run.scenario, device), _tables(cache, plan.factors)
    pairs, saw_later_tasks = _pairs(cache, benchmark, tables, plan.first_task_only)

    with seeded(run.scenario.seed), torch.no_grad():
        feature_map = fit_map(objective, pairs, settings)
        before = describe(pairs.clean[pairs.originals], pairs.views)
        after = describe(feature_map(pairs.clean)[pairs.originals], feature_map(pairs.views))
    if has_collapsed(before, after):
        changed = ", ".join(f"{name} {before[name]:.3g} → {after[name]:.3g}" for name in before)
        raise IconError(f"The {objective} map collapsed ({changed}), so no run was written. Lower lr or epochs.")
    summary = Stabilization(
        objective=objective,
        tables=tables,
        images=len(pairs.clean),
        views=len(pairs.views),
        continual=not saw_later_tasks,
        before=before,
        after=after,
    )
    recipe = MapRecipe(
        objective=objective,
        settings=settings.model_dump(),
        first_task_only=plan.first_task_only,
        views=cache.fingerprint(tables),
    )
    fitted = FittedMap(recipe, feature_map, summary)
    if feature_map.inference_only:
        return _with_map_at_the_end(run, fitted, cache, benchmark, out)
    return Trainer(cache, device).train(make_config(run.recipe.config), out, fitted)


def _with_map_at_the_end(
    plain: Run, fitted: FittedMap, cache: Cache, benchmark: CachedBenchmark, out: Path | None
) -> Run:
    """The learner and its earlier steps stay as they were. Only the last step is scored again, through the map."""
    recipe, device = plain.recipe.changed(stabilizer=fitted.recipe), benchmark.train_features.device
    out = out or default_folder(RUNS, cache, recipe)
    with sole_writer(out):
        run = existing_run(out, recipe)
        if run and run.checkpoint_path.exists() and run.history().finished:
            note(f"Reusing {out}, which already has this map.")
        else:
            model, history, log = plain.model(device), plain.history(), plain.log()
            model.feature_map, model.stabilized = fitted.feature_map, fitted.summary
            model.history += (step_now("stabilize"),)
            score_latest_step(history, predict_tested(model, benchmark, history.steps_done - 1), model, benchmark)
            if log:
                log[-1]["accuracy"] = history.counts.last
            run = run or Run.create(out, recipe, cache, device)
            run.replace_log(log)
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
    views, rows = [], []
    for table in map(cache.load, tables):
        own_rows = row_of_number[table.source_rows]
        views.append(table.features[own_rows >= 0])
        rows.append(own_rows[own_rows >= 0])
    images, originals = np.unique(np.concatenate(rows), return_inverse=True)
    if len(images) < FEWEST_IMAGES:
        raise IconError(f"A map needs views of at least {FEWEST_IMAGES} training images, and there are {len(images)}.")
    device = benchmark.train_features.device
    pairs = Pairs(
        benchmark.train_features[images].float(),
        torch.from_numpy(np.concatenate(views)).to(device).float(),
        torch.from_numpy(originals).to(device),
    )
    return pairs, not np.isin(images, tasks[0]).all()
