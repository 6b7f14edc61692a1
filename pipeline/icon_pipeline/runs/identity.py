"""What makes two runs the same one, and where a run is kept."""

import functools
import glob
from pathlib import Path

from icon_core.errors import IconError
from icon_core.methods import method_named
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import Config
from icon_pipeline.config.plugins import plugin_digest
from icon_pipeline.environment.terminal import note
from icon_pipeline.runs.benchmarks import splits_read
from icon_pipeline.runs.store import Run
from icon_pipeline.schema.runs import ConfigValues, MapRecipe, MethodCode, Recipe
from icon_pipeline.schema.sameness import conflicts
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.migrations import FORMER_DEFAULTS, RUN
from icon_pipeline.storage.ownership import is_vacant


def code_of(method: str) -> MethodCode:
    return MethodCode(revision=method_named(method).revision, plugin=plugin_digest(method))


def recipe_of(cache: Cache, config: Config, stabilizer: MapRecipe | None = None) -> Recipe:
    return Recipe(
        config=config.flat(),
        code=code_of(config.scenario.method),
        upper_bound=method_named(config.scenario.method).upper_bound,
        cache_fingerprint=cache.fingerprint(splits_read(config.scenario)),
        backbone=cache.header.settings.backbone,
        stabilizer=stabilizer,
    )


def default_folder(runs: Path, cache: Cache, recipe: Recipe) -> Path:
    """Named by the recipe. An older format spelt the same recipe otherwise, so its runs are found by content."""
    prefix = f"{cache.path.resolve().stem}-{recipe.config['method']}-"
    named = runs / (prefix + digest(recipe.as_json())[:8])
    if named.exists():
        return named
    older = _older_recipes(runs.resolve(), prefix)
    return next((runs / name for name, stored in older.items() if not _conflicts(stored, recipe)), named)


def existing_run(out: Path, recipe: Recipe) -> Run | None:
    """The run of this recipe at `out`, or None if the place is free. Anything else there is left alone."""
    if is_vacant(out):
        return None
    if not (out / "run.json").is_file():
        raise IconError(f"{out} exists and is not an icon run. Choose another --out.")
    run = Run(out)
    stored, former = run.recipe, _former_defaults(run, recipe)
    recipe = recipe.changed(config=recipe.config | former)
    if stored.cache_fingerprint != recipe.cache_fingerprint and stored.config == recipe.config:
        raise IconError(f"The cache has changed since {out} was trained, or is another one. Choose another --out.")
    if changed := _conflicts(stored, recipe.changed(code=stored.code)):
        raise IconError(f"{out} holds a run with other settings ({'; '.join(changed[:4])}). Choose another --out.")
    if stored.code.plugin and stored.code != recipe.code:
        raise IconError(
            f"The code of {run.scenario.method} has been edited since {out} was trained. "
            "Choose another --out, or delete it."
        )
    # An upgrade of icon never locks a user out of the run that they name.
    warn_of_other_code(run)
    if former:
        kept = ", ".join(f"{key}={value}" for key, value in former.items())
        note(f"Warning: {out} keeps the defaults of its time ({kept}). For today's, train into another --out.")
    return run


def warn_of_other_code(run: Run) -> None:
    method = run.scenario.method
    if run.recipe.code != code_of(method):
        note(f"Warning: {run.path} may not be what today's code of {method} gives. For that, train into another --out.")


def _former_defaults(run: Run, wanted: Recipe) -> ConfigValues:
    """The run's settings that were the defaults then, where `wanted` has today's."""
    method = str(wanted.config["method"])
    today = method_named(method).defaults.model_dump(mode="json")
    return {
        key: run.recipe.config[key]
        for version, by_method in FORMER_DEFAULTS.items()
        for key, value in by_method.get(method, {}).items()
        if run.version <= version and run.recipe.config.get(key) == value and wanted.config[key] == today[key]
    }


def _conflicts(stored: Recipe, wanted: Recipe) -> list[str]:
    if stored.backbone and wanted.backbone and not conflicts(stored.backbone, wanted.backbone, within_a_cache=True):
        wanted = wanted.changed(backbone=stored.backbone)
    return stored.differences(wanted)


@functools.cache
def _older_recipes(runs: Path, prefix: str) -> dict[str, Recipe]:
    """By folder name. Read once, since this release writes no more of them."""
    recipes = {}
    for folder in sorted(runs.glob(glob.escape(prefix) + "*")):
        try:
            run = Run(folder)
        except IconError:
            continue
        if run.version < RUN.version:
            recipes[folder.name] = run.recipe
    return recipes
