"""From what a cache holds and what its dataset now has, to the images and the views that it is to hold.

A row is known by its image's digest, and else by its id. A new cache is one that holds nothing.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import IconError, check_limit, plural, some, unknown
from icon_core.scenarios import Indices, ranks_within_class
from icon_pipeline.cache.groups import Columns
from icon_pipeline.cache.reader import Cache, CacheHeader
from icon_pipeline.cache.writer import CachePlan, TablePlan, holds_splits, refuse_changes, root_columns, split_columns
from icon_pipeline.data import corrections as correcting
from icon_pipeline.data.correction_files import CorrectionFile
from icon_pipeline.data.corrections import Corrections, corrected, uncorrected
from icon_pipeline.data.images import UNREADABLE, RawImage, UnreadableImage, read_image
from icon_pipeline.data.table import ASIDE, UNLABELLED, ImageTable, Origin
from icon_pipeline.data.tags import labels_of
from icon_pipeline.digests import positions_of
from icon_pipeline.encode.pixels import AUGMENT, GRIDS, View
from icon_pipeline.encode.tuning import first_task
from icon_pipeline.environment import log, warn
from icon_pipeline.io import Json
from icon_pipeline.migrations import missing_digests
from icon_pipeline.options import ExtractOptions
from icon_pipeline.records import Frozen, differences

ESSENTIAL_COLUMNS = {"class_names", "source_id", "labels", "content", "split", "label", "reason"}
FIELDS = {"source_id": "ids", "content": "digests", "copy_of": "copy_of", "tuned_on": "tuned_on"}
FIELDS |= {name: name + "s" for name in ("task", "group", "split", "label", "reason")}


class Changes(Frozen):
    """How a dataset differs from what its cache held, in images."""

    added: int
    removed: int
    edited: int
    renamed: int
    relabelled: int
    set_aside: int
    brought_back: int
    classes_added: list[str]
    classes_removed: list[str]

    def in_words(self) -> str:
        counts = [f"{count:,} {kind.replace('_', ' ')}" for kind, count in self if isinstance(count, int) and count]
        parts = [f"images: {', '.join(counts)}"] if counts else []
        parts += [f"{kind.replace('_', ' ')}: {some(names)}" for kind, names in self if names and "classes" in kind]
        return "; ".join(parts) or "the rows' order or their other columns"


@dataclass(frozen=True)
class Revision:
    """A cache's rows, and those that are to follow them."""

    stored: ImageTable
    features: NDArray[np.float16]  # of the stored rows, with NaN where there are none, and a last row of NaN
    table: ImageTable
    places: Indices  # for each row of the table, the stored one of the same image, or -1
    corrections: Corrections
    pictures: dict[int, int]  # of the corrected files
    changes: Changes | None
    remembered: Json  # for the header

    def knowing(self, features: Mapping[int, NDArray[np.float16]]) -> "Revision":
        """Of a new cache, with the features of some of its table's rows."""
        if not features:
            return self
        known = np.pad(np.stack(list(features.values())), ((0, 1), (0, 0)), constant_values=np.nan)
        return replace(self, features=known, places=positions_of(range(len(self.table)), features))

    def header(self, header: CacheHeader) -> CacheHeader:
        if self.changes:
            train = self.table.split("train")
            adapted = [train.classes[label] for label in np.unique(train.numbers[train.tuned_on])]
            settings = header.settings.with_adapted_classes(adapted) if header.settings.adapted else header.settings
            header = header.changed(settings=settings, dataset_fingerprint=None)
        return header.changed(classes=len(self.table.classes), has_tags=self.table.has_tags, **self.remembered)

    def plan(self, header: CacheHeader, columns: Columns, tables: dict[str, TablePlan], *more: Any) -> CachePlan:
        return CachePlan(self.header(header), columns, self.corrections, self.pictures, tables, *more)

    def plans(self, reasons: Mapping[int, str]) -> dict[str, TablePlan]:
        """`reasons` say which rows of `features` are left out for good."""
        plans = {}
        for name, columns in split_columns(self.table).items():
            rows = self.table.tables == name
            left_out = {row: reasons[place] for row, place in enumerate(self.places[rows]) if place in reasons}
            attributes = {"factor_names": list(self.table.factors) if "factors" in columns else []}
            images = self.table.images[rows]
            plans[name] = TablePlan(columns, attributes, images, self.features, self.places[rows], left_out)
        return plans


def revise(cache: Cache | None, dataset: ImageTable | None, options: ExtractOptions) -> Revision:
    """Without a `dataset`, the cache stands for its own."""
    corrections = cache.corrections if cache else {}
    pictures = cache.corrected_pictures if cache else {}
    former = cache.header.former_names if cache else {}
    saves = cache.header.saves if cache else {}
    if cache and dataset is not None and any(one.damaged_columns() for one in (cache, *map(cache.table, cache.tables))):
        _repair(cache, corrected(_selected(dataset, options.per_class), corrections))
    stored, features = _stored_rows(cache, dataset) if cache else (ImageTable.of(), np.full((1, 1), np.nan, np.float16))
    before = uncorrected(stored, corrections)
    if dataset is None:
        dataset = before
    else:
        dataset = _with_sides_kept(dataset.with_digests(), stored) if cache and dataset.origin.is_drawn else dataset
        dataset = _selected(dataset, options.per_class)
        if cache:
            _require_its_dataset(cache.path, before, dataset)
            names = correcting.renamed_classes(before, dataset)
            former = {old: names.get(new, new) for old, new in former.items()} | names
            files = correcting.rewritten_files(pictures, before, dataset)
            corrections = correcting.in_force(corrections, dataset, names, files)
    if options.corrections:
        file = CorrectionFile(options.corrections, saves)
        other_names = {**(cache.header.renamed if cache else {}), **former}
        corrections = file.over(corrections, dataset, other_names, options.keep_label)
        saves = saves | file.save
    table = corrected(dataset, corrections)
    same_image, same_row = _matches(stored, table)
    table = table.changed(tuned_on=np.append(stored.tuned_on, False)[same_row] & (table.splits == "train"))
    changes = None
    if cache and not _holds(cache, stored, table):
        changes = _changes(stored, table)
        log.info(f"The dataset has changed ({changes.in_words()}).")
    pictures = correcting.pictures_of(corrections, dataset, pictures)
    remembered = {"former_names": former, "saves": saves}
    return Revision(stored, features, table, same_image, corrections, pictures, changes, remembered)


def stored_reasons(cache: Cache) -> dict[int, str]:
    """Why rows were left out, counted through all splits."""
    tables = list(map(cache.table, cache.tables))
    starts = accumulate((table.rows for table in tables), initial=0)
    return {at + row: why for at, table in zip(starts, tables, strict=False) for row, why in table.left_out().items()}


def _selected(dataset: ImageTable, per_class: int | None) -> ImageTable:
    """An unlabelled image that was copied into a class has its label."""
    table = dataset.in_order()
    table = table[table.are_first(per_class)].with_digests()
    is_labelled = (table.splits != UNLABELLED) | (not table.origin.has_images)
    return table[is_labelled | ~np.isin(table.digests, table.digests[is_labelled]) | (table.digests == UNREADABLE)]


def _repair(cache: Cache, table: ImageTable) -> None:
    """Where the dataset is as it was, it gives the damaged columns again."""
    if adapted := cache.description.adapted:
        with suppress(IconError):
            rows, _ = first_task(table.split("train"), None if adapted.task else adapted.classes, adapted.seed)
            table = table.changed(tuned_on=np.isin(np.arange(len(table)), rows))
    cache.repair(root_columns(table.classes))
    for name, columns in split_columns(table).items():
        if name in cache.tables:
            cache.table(name).repair(columns)
    if any(ESSENTIAL_COLUMNS & set(one.damaged_columns()) for one in (cache, *map(cache.table, cache.tables))):
        raise IconError(f"{cache.path} is damaged, and its dataset has changed since. Restore a copy, or delete it.")


def _stored_rows(cache: Cache, dataset: ImageTable | None) -> tuple[ImageTable, NDArray[np.float16]]:
    """What is missing or damaged is passed over, provided that there is a `dataset` to give it again."""
    names = np.array([*cache.class_names, ""], object)
    adapted = cache.description.adapted
    parts = []
    for split in cache.tables:
        table = cache.table(split)
        damaged = [] if dataset is None else table.damaged_columns()
        columns = {name: table.column(name) for name in table.attributes["columns"] if name not in damaged}
        labels = labels_of(columns["labels"], cache.class_names) if cache.has_tags else names[columns["labels"]]
        if "tuned_on" in damaged and adapted:
            columns["tuned_on"] = positions_of(labels, adapted.classes) >= 0
        given: Json = {"labels": labels, "splits": split}
        given |= {FIELDS[name]: values for name, values in columns.items() if name in FIELDS}
        factors = dict(zip(table.attributes["factor_names"], np.transpose(columns.get("factors", [])), strict=False))
        files = [os.path.normpath(cache.images_folder / name) if cache.images_folder else b"" for name in given["ids"]]
        parts.append(ImageTable.of(files, factors=factors, **given))
    origin = Origin(folder=cache.images_folder, tags=cache.class_names * cache.has_tags)
    stored = ImageTable.joined(parts).changed(classes=cache.class_names, origin=origin)
    blocks = [cache.table(split).read(verified=dataset is None) for split in cache.tables]
    features = np.concatenate([*blocks, np.full((1, cache.dimensions), np.nan, np.float16)])
    if cache.header.dataset_fingerprint:
        stored = stored.changed(digests=missing_digests(cache, stored, features[:-1], dataset))
    return stored, features


def _matches(stored: ImageTable, table: ImageTable) -> tuple[Indices, Indices]:
    """For each row: the stored one whose features it can have, and that or else the one that had its id. Or -1."""
    by_label = positions_of(zip(table.ids, table.labels, strict=True), zip(stored.ids, stored.labels, strict=True))
    by_id = np.where(by_label >= 0, by_label, positions_of(table.ids, stored.ids))  # a file may be listed twice
    is_in_place = np.append(stored.digests, 0)[by_id] == table.digests
    same_image = np.where(is_in_place, by_id, positions_of(table.digests, stored.digests))
    return same_image, np.where(same_image >= 0, same_image, by_id)


def _with_sides_kept(table: ImageTable, stored: ImageTable) -> ImageTable:
    """Only new pictures of new groups take part in the draw of a test split."""
    sides = np.append(stored.splits, UNLABELLED)[_matches(stored, table)[1]]
    has_side = (sides != UNLABELLED) & (table.splits != UNLABELLED)
    units = np.arange(len(table)) if (found := table.units) is None else found
    by_unit = dict(zip(units[has_side], sides[has_side], strict=True))
    drawn = [by_unit.get(unit, split) for unit, split in zip(units, table.splits, strict=True)]
    return table.changed(splits=np.where(has_side, sides, np.array(drawn, object)))


def _require_its_dataset(path: Path, before: ImageTable, dataset: ImageTable) -> None:
    if any(before.labels) and not dataset.classes:
        raise IconError(f"{path} holds a dataset's labelled images too. Give that --dataset as well.")
    shared = _matches(before, dataset)[0 if before.digests.any() else 1]
    shared = shared[(shared >= 0) & (dataset.digests != UNREADABLE)]
    if not (any(before.labels[shared]) if any(before.labels) else len(shared)):
        raise IconError(f"{path} holds another dataset: no image is the same. Choose another --out, or delete it.")


def _holds(cache: Cache, stored: ImageTable, table: ImageTable) -> bool:
    """A cache that lacks the digests is compared by those that its migration has found."""
    splits = split_columns(table)
    for columns in splits.values() if cache.header.dataset_fingerprint else ():
        del columns["content"]
    is_same = stored.classes == table.classes and np.array_equal(stored.digests, table.digests)
    has_its_factors = cache.table("train").attributes["factor_names"] == list(table.factors)
    return is_same and has_its_factors and holds_splits(cache, splits)


def _changes(stored: ImageTable, table: ImageTable) -> Changes:
    same_image, rows = _matches(stored, table)
    was = stored[rows]
    is_in_place = (rows >= 0) & (was.ids == table.ids)
    # A copy of an image is an addition, however little it costs.
    has_moved = (rows >= 0) & ~np.isin(rows, rows[is_in_place]) & (positions_of(rows, rows) == np.arange(len(rows)))
    is_known = is_in_place | has_moved
    is_relabelled = is_known & (was.labels != table.labels)
    if moved := int((is_known & (was.labels != "") & (table.labels != "") & (was.splits != table.splits)).sum()):
        warn(f"the dataset has moved {plural(moved, 'image')} between its splits. An earlier model may know them.")
    return Changes(
        added=int((~is_known).sum()),
        removed=len(stored) - int(is_known.sum()),
        edited=int((is_known & (same_image < 0) & (was.digests != 0)).sum()),
        renamed=int((has_moved & ~is_relabelled).sum()),
        relabelled=int(is_relabelled.sum()),
        set_aside=int(((table.tables == ASIDE) & ~(is_known & (was.tables == ASIDE))).sum()),
        brought_back=int((is_known & (was.tables == ASIDE) & (table.tables != ASIDE)).sum()),
        classes_added=sorted(set(table.classes) - set(stored.classes)),
        classes_removed=sorted(set(stored.classes) - set(table.classes)),
    )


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
    for factor in GRIDS if "all" in options.shifts else options.shifts:
        if factor not in GRIDS:
            raise unknown("shift", factor, (*GRIDS, "all"))
        per_class = options.shift_per_class or options.view_per_class
        yield f"views/train-{factor}", common
        yield f"views/test-{factor}", common | {"views_an_image": len(GRIDS[factor]), "per_class": per_class}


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
        shown = np.flatnonzero(revision.stored.tables == split)[old.column("source_row")[::count]]
        earlier = positions_of(revision.places[revision.table.tables == split], shown)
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
        grid = GRIDS[factor]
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
    columns: Columns = {"labels": table.numbers[sources], "source_row": sources}
    columns |= {"factors": values.reshape(-1, 1), "repeat": repeats}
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
