"""What a cache keeps of its earlier states, so that the runs that were trained on them still evaluate."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.group import Group
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.writer import CLASS_COLUMNS, make_parent_group
from icon_pipeline.storage.digests import keys_of_rows


def record_state(cache: Cache, successor: Path, with_classes: bool) -> None:
    """Which rows a run was tested on, and perhaps the classes' names and texts, under the run's fingerprint."""
    kept = [name for name in CLASS_COLUMNS if with_classes and cache.has(name)]
    # A run was trained on both splits, or with `validation` on the training split alone.
    for read, tested in ((SPLITS, "test"), (("train",), "train")):
        with contextlib.suppress(IconError):  # no run can have been trained on an incomplete or damaged cache
            record = successor / "earlier" / cache.fingerprint(read)
            columns = {tested: keys_of_rows(cache.load(tested).features)} | {name: cache.column(name) for name in kept}
            make_parent_group(record)
            Group.write(record, {"root": cache.attributes} if with_classes else {}, columns)


def as_it_was(cache: Cache, fingerprint: str, splits: Sequence[str]) -> Cache:
    """With the names and texts that it had under `fingerprint`, if its rows are still the same. Else as it is."""
    path = cache.path / "earlier" / fingerprint
    if path.exists() and "root" in (record := Group(path)).attributes:
        earlier = _WithEarlierClasses(cache.path, record)
        if earlier.fingerprint(splits) == fingerprint:
            return earlier
    return cache


class _WithEarlierClasses(Cache):
    def __init__(self, path: Path, record: Group) -> None:
        self.path, self.record, self.attributes = path, record, record.attributes["root"]
        self._read_header()

    def column(self, name: str) -> NDArray[Any]:
        return self.record.column(name) if name in CLASS_COLUMNS else super().column(name)
