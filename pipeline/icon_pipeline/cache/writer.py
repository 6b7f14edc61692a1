"""Writing a cache. Beginning, resuming, repairing and updating one are the same work: what is lacking is encoded.

A cache whose content is to change stays whole and usable. Its successor is filled beside it, and then takes its place.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_core.scenarios import Indices
from icon_pipeline.backbones.vit import Update
from icon_pipeline.cache.groups import Columns, FeatureTable, Group
from icon_pipeline.cache.reader import CLASS_COLUMNS, CORRECTION_COLUMNS, TESTED, Cache, CacheHeader, is_cache
from icon_pipeline.data.corrections import Corrections
from icon_pipeline.data.table import ASIDE, TABLES, UNLABELLED, Cells, ImageTable
from icon_pipeline.digests import row_digests
from icon_pipeline.encode.encoder import Images, Stream, report_unreadable
from icon_pipeline.environment import Advance, progress
from icon_pipeline.io import Json, appearing_whole, hidden_beside, is_vacant, naming, replace_folder
from icon_pipeline.migrations import CACHE

Encode = Callable[[Sequence[Images], int, Advance], Stream]
"""From chunks of images, and how many they are in all, to each chunk's features."""

OWN_MEMBERS = {"zarr.json", "update", "corrections", "views", "growth", *CLASS_COLUMNS, *TABLES}


@dataclass(frozen=True)
class TablePlan:
    """What a split or a group of views is to hold."""

    columns: Columns
    attributes: Json
    images: Cells  # each a `RawImage` or a `View`
    known: NDArray[np.float16]  # features that are at hand, and after them a row of NaN
    places: Indices  # of each row among those, or -1
    left_out: Mapping[int, str] = field(default_factory=dict)  # rows that have none, and are not to be encoded


class CachePlan(NamedTuple):
    header: CacheHeader
    columns: Columns
    corrections: Corrections
    pictures: Mapping[int, int]  # of the corrected files
    tables: dict[str, TablePlan]
    chunk_rows: int
    strict: bool = False  # whether an unreadable image is an error

    def is_in(self, cache: Cache) -> bool:
        """But for its views, and the features that are still to be written."""
        splits = {name: plan.columns for name, plan in self.tables.items() if name in TABLES}
        is_same = cache.holds(self.columns) and cache.corrections == self.corrections
        if cache.header.dataset_fingerprint:  # an early format is rewritten only once its rows or classes change
            return is_same and self.header.dataset_fingerprint is not None
        return is_same and cache.header == self.header and holds_splits(cache, splits)


def holds_splits(cache: Cache, splits: Mapping[str, Columns]) -> bool:
    return cache.tables == tuple(splits) and all(cache.table(name).holds(columns) for name, columns in splits.items())


def root_columns(names: Sequence[str], texts: NDArray[Any] | None = None, update: Update | None = None) -> Columns:
    """A tuned backbone's update is stored as the bytes of a safetensors file."""
    columns = {"class_names": np.array(names, object)}
    columns |= {} if texts is None else {"text_embeddings": texts.astype(np.float32)}
    return columns | ({"update": np.frombuffer(safetensors.torch.save(update), np.uint8)} if update else {})


def split_columns(table: ImageTable) -> dict[str, Columns]:
    found = {}
    for name in (name for name in TABLES if name in TESTED or name in table.tables):
        rows = table.split(name)
        found[name] = columns = {"labels": rows.targets, "source_id": rows.ids, "content": rows.digests}
        if name != UNLABELLED:
            columns |= {key: getattr(rows, key + "s") for key in ("task", "group") if any(getattr(table, key + "s"))}
            columns |= {"factors": np.stack(list(rows.factors.values()), 1)} if rows.factors else {}
        columns |= {"copy_of": rows.copy_of} if rows.copy_of.any() else {}
        columns |= {"tuned_on": rows.tuned_on} if rows.tuned_on.any() else {}
        columns |= {"split": rows.splits, "label": rows.labels, "reason": rows.reasons} if name == ASIDE else {}
    return found


def existing_cache(path: Path) -> Cache | None:
    """The cache at `path`, or None if the place is free. Anything else there is left alone."""
    if is_vacant(path):
        return None
    if not is_cache(path):
        raise IconError(f"{path} exists and is not an icon cache. Choose another --out.")
    return Cache(path, is_held=True)


def refuse_changes(path: Path, changed: list[str]) -> None:
    if changed:
        raise IconError(f"{path} was made with other settings ({'; '.join(changed)}). Choose another --out.")


def write_cache(path: Path, plan: CachePlan, encode: Encode | None, replaces: bool = False) -> int:
    """Returns how many rows it encoded. With `replaces`, even a cache that has the plan's rows gets a successor."""
    with naming(path):
        return _write(path, plan, encode, replaces)


def _write(path: Path, plan: CachePlan, encode: Encode | None, replaces: bool) -> int:
    old = existing_cache(path)
    successor = hidden_beside(path, "icon-next")
    target = successor if old and (replaces or not plan.is_in(old)) else path
    if target == path:
        shutil.rmtree(successor, ignore_errors=True)
    if not (is_cache(target) and plan.is_in(Cache(target, is_held=True))):
        with appearing_whole(target) as scratch:
            _write_empty(scratch, plan)
    encoded = _fill(Cache(target, is_held=True), plan, encode)
    if old and target == successor:
        _carry_over(old, Cache(successor, is_held=True))
        replace_folder(path, successor)
    return encoded


def _write_empty(path: Path, plan: CachePlan) -> None:
    Group.write(path, CACHE.stamp | plan.header.changed(dataset_fingerprint=None).as_json(), plan.columns)
    for name in plan.tables.keys() & TABLES:
        table = plan.tables[name]
        FeatureTable.create(path / name, table.attributes, table.columns, plan.header, plan.chunk_rows)
    if plan.corrections:
        digests, *texts = zip(*((*images, label) for images, label in plan.corrections.items()), strict=True)
        columns = np.array(digests, np.int64), *(np.array(column, object) for column in texts)
        pictures = {"picture": np.array([plan.pictures[image] for image in digests], np.int64)}
        Group.write(path / "corrections", {}, dict(zip(CORRECTION_COLUMNS, columns, strict=True)) | pictures)


def _opened(cache: Cache, name: str, plan: TablePlan, chunk_rows: int) -> FeatureTable:
    """A group of views is made, or made again, in the cache as it stands."""
    path = cache.path / name
    if name not in TABLES and not (path.exists() and cache.table(name).holds(plan.columns)):
        Group.write(path.parent, {}, {})
        with appearing_whole(path) as scratch:
            FeatureTable.create(scratch, plan.attributes, plan.columns, cache.header, chunk_rows)
    (table := cache.table(name)).repair(plan.columns)
    return table


def _fill(cache: Cache, whole: CachePlan, encode: Encode | None) -> int:
    cache.repair(whole.columns)
    pending = []
    for name, plan in whole.tables.items():
        table = _opened(cache, name, plan, whole.chunk_rows)
        is_lacking = np.isnan(plan.known[plan.places, 0])
        is_lacking[list(plan.left_out)] = False
        pending += [(table, plan, chunk, np.flatnonzero(is_lacking[table.span(chunk)])) for chunk in table.to_write()]
    chunks = [plan.images[table.span(chunk)][rows] for table, plan, chunk, rows in pending if len(rows)]
    lacking = sum(map(len, chunks))
    total = sum(len(plan.places) for plan in whole.tables.values())
    with progress("Extracting", total, "images", total - lacking) as advance, ExitStack() as stack:
        if chunks:
            assert encode
            results = stack.enter_context(closing(encode(chunks, lacking, advance)))
        for table, plan, chunk, rows in pending:
            span = table.span(chunk)
            features = np.full((span.stop - span.start, cache.dimensions), plan.known[plan.places[span]], np.float16)
            left_out = {row - span.start: why for row, why in plan.left_out.items() if span.start <= row < span.stop}
            if len(rows):
                features[rows], unreadable = next(results)
                left_out |= {int(rows[row]): why for row, why in unreadable.items()}
                if "source_id" in plan.columns:  # and not for each view of it again
                    report_unreadable(plan.columns["source_id"][span][rows], unreadable, whole.strict)
            table.write_chunk(chunk, features, left_out)
    for name in cache.tables:
        cache.table(name).publish_left_out()
    return lacking


def _carry_over(old: Cache, new: Cache) -> None:
    """Whatever the user has put into the folder, the earlier records, and one of the state that now ends."""
    ignored = {str(old.path): OWN_MEMBERS}
    shutil.copytree(old.path, new.path, True, lambda folder, _: ignored.get(str(folder), ()), dirs_exist_ok=True)
    with suppress(IconError):  # no model can have learned from an incomplete cache
        new.annotate(identity=old.identity)
    has_other_classes = (old.attributes["columns"], old.text_aligned) != (new.attributes["columns"], new.text_aligned)
    # A run was trained on both splits, or with `validation` on the training split alone.
    for read in (TESTED, TESTED[:1]):
        with suppress(IconError):  # no run can have been trained on an incomplete or damaged cache
            columns = {name: old.column(name) for name in CLASS_COLUMNS if has_other_classes and old.has(name)}
            columns[read[-1]] = row_digests(old.load(read[-1]).features)
            if (fingerprint := old.fingerprint(read)) != new.fingerprint(read):
                Group.write(new.path / "earlier", {}, {})
                header = {"root": old.attributes} if has_other_classes else {}
                Group.write(new.path / "earlier" / fingerprint, header, columns)
