"""Tags: how people save several labels for an image, and how the table of images holds them.

There an image's label is its tags, as `cars; trees`. Where some were not asked it is `cars; ¬trees; …`, which lists the
absent ones too. Everything that compares, stores or corrects labels thus serves for tags as it is.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.data.labels import NESTED, canonical, items_of, plainly

Marks = NDArray[np.int8]
"""(rows, tags): 1, 0, or -1 where the tag was not asked."""

NO_TAG = "(no tag)"
ABSENT = "¬"
OTHERS_NOT_ASKED = "…"
FEW_DISAGREEMENTS = 5


def label_of(present: Iterable[str], absent: Iterable[str] | None = None) -> str:
    """With `absent`, no other tag was asked."""
    items = [*present, *(() if absent is None else (*(ABSENT + name for name in absent), OTHERS_NOT_ASKED))]
    return "" if items == [OTHERS_NOT_ASKED] else "; ".join(map(tag_name, items)) or NO_TAG


def tag_name(name: str) -> str:
    return canonical(name).replace(";", ",").strip()


def _answers(label: str) -> dict[str, bool]:
    items = (item.strip() for item in label.split(";"))
    return {
        item.removeprefix(ABSENT): item[0] != ABSENT for item in items if item not in ("", NO_TAG, OTHERS_NOT_ASKED)
    }


def tags_in(labels: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for label in dict.fromkeys(labels) for name in _answers(label)))


def renamed_tags(labels: Iterable[str], names: Mapping[str, str]) -> list[str]:
    def renamed(item: re.Match[str]) -> str:
        return tag_name(names.get(item[0], item[0]))

    return [re.sub(f"[^; {ABSENT}][^;]*", renamed, label) for label in labels]


def marks_of(labels: Iterable[str], names: Sequence[str]) -> Marks:
    """A tag is found in any case or spacing. One that is not among the `names` is passed over."""
    places = {spell(name): at for spell in (plainly, str) for at, name in enumerate(names)}
    distinct: dict[str, int] = {}
    rows = [distinct.setdefault(label, len(distinct)) for label in labels]
    marks = np.zeros((len(distinct), len(names) + 1), np.int8)
    for row, label in zip(marks, distinct, strict=True):
        row -= not label or label.endswith(OTHERS_NOT_ASKED)
        for name, is_present in _answers(label).items():
            at = places.get(name, places.get(plainly(name), -1))
            row[at] = max(row[at], is_present)
    return marks[rows, :-1]


def labels_of(marks: Marks, names: Sequence[str]) -> NDArray[np.object_]:
    distinct, rows = np.unique(marks, axis=0, return_inverse=True)
    found = (label_of(compress(names, row == 1), compress(names, row == 0) if -1 in row else None) for row in distinct)
    return np.fromiter(found, object)[rows]


def checked_marks(values: NDArray[Any], called: str) -> Marks:
    if values.dtype.kind not in "biuf" or not np.isin(values := np.nan_to_num(values, nan=-1), (-1, 0, 1)).all():
        raise IconError(f"{called} is a matrix, so it must hold 1, 0, and -1 or NaN where a tag was not asked.")
    if (values < 0).any() and values.all():
        raise IconError(f"{called} has no 0. Write 0 where a tag is absent, and -1 only where it was not asked.")
    return values.astype(np.int8)


def joined_rows(marks: Marks, firsts: NDArray[np.int64]) -> Marks:
    """`firsts` has each row's first one of the same image, which gets all that they say."""
    joined = marks.copy()
    np.maximum.at(joined, firsts, marks)
    return joined


def tags_in_cells(cells: Sequence[str], images: Sequence[object], column: str, wanted: bool | None) -> list[str] | None:
    """Each row's label if this column holds tags: in lists, between separators, or in several rows for an image."""
    lists = list(map(items_of, cells))
    if wanted is False or any(item.startswith(NESTED) for items in lists for item in items):
        return None
    is_named = plainly(column) in ("tag", "tags")
    if any(len(items) > 1 for items in lists) or (wanted and "[]" in cells):
        filled = list(compress(lists, cells))
        if len(set(map(len, filled))) == 1 and all(item in ("0", "1", "0.0", "1.0") for one in filled for item in one):
            lists = [[str(at) for at, item in enumerate(items) if item and float(item)] for items in lists]
        return [label_of(items) if cell else "" for cell, items in zip(cells, lists, strict=True)]
    cells = list(map("".join, lists))
    said = Counter(image for image, _ in set(zip(images, cells, strict=True)))
    differing = sum(count > 1 for count in said.values())
    # Annotators would agree more often than not.
    is_long = differing > (0 if is_named else max(len(cells) - said.total(), len(said) / 10, FEW_DISAGREEMENTS))
    joiners = [joiner for joiner in (";", "|", ",", "+", " ") if _parts_recur(set(cells), joiner)]
    if not (wanted or is_long or (joiners and (is_named or joiners[0] in ";|"))):
        return None
    joiner = (
        "[;|]" if re.search("[;|]", "".join(cells)) else re.escape(joiners[0]) if joiners and not differing else ";"
    )
    joiner = "," if joiner == ";" and not differing else joiner
    parts = (re.split(joiner, re.sub(r"^\[(.*)\]$", r"\1", cell)) for cell in cells)
    return [label_of(filter(str.strip, own)) for own in parts]


def _parts_recur(cells: set[str], joiner: str) -> bool:
    """Names such as `tench, Tinca tinca` have parts of their own, and those such as `pear|ripe` all as many."""
    parts = [set(map(plainly, cell.split(joiner))) for cell in cells if cell]
    uses = Counter(part for own in parts for part in own)
    recurring = [min(map(uses.__getitem__, own)) > 1 for own in parts if len(own) > 1]
    return len(set(map(len, parts))) > 1 and 2 * sum(recurring) >= len(recurring)
