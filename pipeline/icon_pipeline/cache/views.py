"""Which changed views of its images a cache is to hold. Those of an image last as long as the image does."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from icon_core.errors import IconError, check_limit, unknown
from icon_core.scenarios import ranks_within_class
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.updating import Revision
from icon_pipeline.cache.writer import TablePlan, refuse_changes
from icon_pipeline.data.images import RawImage, UnreadableImage, read_image
from icon_pipeline.digests import positions_of
from icon_pipeline.encode.pixels import AUGMENT, FACTORS, View
from icon_pipeline.io import Json
from icon_pipeline.options import ExtractOptions
from icon_pipeline.records import differences


def view_plans(cache: Cache | None, revision: Revision, options: ExtractOptions | None) -> dict[str, TablePlan]:
    """Training images get augmentations and one random value of each factor; test images get its whole grid.

    Without `options`, nothing can be encoded, and only what there is stays.
    """
    wanted = {name: cache.table(name).attributes for name in cache.views()} if cache else {}
    for name, asked in _asked_for(options) if options else ():
        stored = {key: wanted.get(name, asked).get(key, value) for key, value in asked.items()}
        refuse_changes(cache.path / name if cache else Path(), differences(stored, asked))
        wanted[name] = asked
    plans = {name: _plan(name, settings, cache, revision, options is not None) for name, settings in wanted.items()}
    plans = {name: plan for name, plan in plans.items() if len(plan.places)}
    if options and "background" in options.shifts and not any(name.endswith("background") for name in plans):
        raise IconError("The background shift needs images with an alpha mask, and these have none.")
    return plans


def _asked_for(options: ExtractOptions) -> Iterator[tuple[str, Json]]:
    common = {"seed": options.seed, "views_an_image": 1, "per_class": options.view_per_class}
    if options.views:
        yield f"views/train-{AUGMENT}", common | {"views_an_image": options.views}
    for factor in FACTORS if "all" in options.shifts else options.shifts:
        if factor not in FACTORS:
            raise unknown("shift", factor, (*FACTORS, "all"))
        per_class = options.shift_per_class or options.view_per_class
        yield f"views/train-{factor}", common
        yield f"views/test-{factor}", common | {"views_an_image": len(FACTORS[factor].grid), "per_class": per_class}


def _plan(name: str, settings: Json, cache: Cache | None, revision: Revision, can_encode: bool) -> TablePlan:
    split, _, factor = name.removeprefix("views/").partition("-")
    table = revision.table.split(split)
    count = settings["views_an_image"]
    check_limit("rows", count * len(table), "--views")
    known = revision.features[-1:]
    earlier = np.full(len(table), -1)  # where each image stands among those that have views
    earlier_values = np.zeros((0, count))
    reasons = {}
    if cache and name in cache.views() and not (old := cache.table(name)).damaged_columns():
        known = np.concatenate([old.read(verified=False), known])
        shown = np.flatnonzero(revision.stored.splits == split)[old.column("source_row")[::count]]
        earlier = positions_of(revision.places[revision.table.splits == split], shown)
        earlier_values = old.column("factors").reshape(-1, count)
        reasons = old.left_out()
    places = np.where(earlier[:, None] >= 0, count * earlier[:, None] + np.arange(count), -1)

    if can_encode and "per_class" in settings:  # which earlier formats did not record
        rows = np.flatnonzero(ranks_within_class(table.numbers) < (settings["per_class"] or len(table)))
        rows = rows[[factor != "background" or _has_a_mask(image) for image in table.images[rows]]]
    else:
        rows = np.flatnonzero((earlier >= 0) & (can_encode | ~np.isnan(known[places, 0]).any(1)))
    values = np.full((len(rows), count), np.nan)
    if factor != AUGMENT:
        grid = FACTORS[factor].grid
        random = np.random.default_rng([settings["seed"], zlib.crc32(factor.encode())])
        values[:] = grid if split == "test" else random.uniform(min(grid), max(grid), values.shape)
    values[earlier[rows] >= 0] = earlier_values[earlier[rows][earlier[rows] >= 0]]

    sources = rows.repeat(count)
    # A test image keeps its texture or background at every value, so that one thing moves.
    repeats = np.tile(np.arange(count) * (factor == AUGMENT), len(rows))
    views = (
        View(table.images[row], factor, value, (settings["seed"], zlib.crc32(name.encode()), row, repeat))
        for row, value, repeat in zip(sources.tolist(), values.ravel().tolist(), repeats.tolist(), strict=True)
    )
    columns = {
        "labels": table.numbers[sources],
        "source_row": sources,
        "factors": values.reshape(-1, 1),
        "repeat": repeats,
    }
    attributes: Json = {key: settings[key] for key in ("seed", "views_an_image", "per_class") if key in settings}
    places = places[rows].ravel()
    failed = (row for row, place in enumerate(places) if place in reasons)
    left_out = {row: reasons[places[row]] for row in failed if not _read(table.images[sources[row]])}
    attributes["factor_names"] = [factor]
    return TablePlan(columns, attributes, np.fromiter(views, object), known, places, left_out)


def _has_a_mask(raw: RawImage) -> bool:
    return bool((image := _read(raw)) and image.mode == "RGBA" and np.asarray(image)[..., 3].min() < 255)


def _read(raw: RawImage) -> Image.Image | None:
    with suppress(UnreadableImage):
        return read_image(raw)
    return None
