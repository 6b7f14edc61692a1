"""A table's cells as text, whatever kind of file they came from."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.datasets.images import RawImage

# Where a table has several of a role's names, the first here is taken.
ALIASES = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image", "filepaths", "imgpath", "img", "fname"),
        *("imagename", "imagefile", "imageid", "imgid", "idcode", "id"),
    ),
    "label": (
        *("label", "class", "classname", "category", "labels", "labelname", "finelabel", "target", "classid"),
        *("labelid", "categoryid", "species", "breed", "diagnosis"),
    ),
    "task": ("task",),
}
BLANKS = ("", "nan", "na", "n/a")


class NoManifest(IconError):
    """A file that is no table of images and labels, as against one that has a fault."""


def key_of_column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def column_for(role: str, header: Sequence[str], chosen: Mapping[str, str]) -> str | None:
    """The column that `--column` names for a role, or else the one that has a usual name for it."""
    by_key = {key_of_column(name): name for name in reversed(header)}
    if role in chosen:
        return by_key.get(key_of_column(chosen[role]))
    taken = set(map(key_of_column, chosen.values()))
    return next((by_key[key] for key in ALIASES.get(role, ()) if key in by_key and key not in taken), None)


@dataclass
class Sheet:
    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: Sequence[int]  # that each row stands on
    kind: str
    embedded: list[RawImage] | None = None  # where the images are in the file itself
    remarks: list[str] = field(default_factory=list)
    unlabelled: "Sheet | None" = None  # the rows that have left it for lack of a label

    def __post_init__(self) -> None:
        keys = [" ".join(name.casefold().split()) for name in self.header]
        if twice := {key for key in keys if key and keys.count(key) > 1}:
            raise IconError(f"{self.path} has more than one column named {some(sorted(twice))}.")
        if not self.rows:
            raise NoManifest(f"{self.path} has a header and no rows.")

    def fault(self, row: int, problem: str) -> IconError:
        return IconError(f"{self.path}, {'row' if self.kind == 'parquet' else 'line'} {self.lines[row]}: {problem}.")

    def keep(self, rows: Sequence[int]) -> None:
        self.rows, self.lines = [self.rows[row] for row in rows], [self.lines[row] for row in rows]
        self.embedded = self.embedded and [self.embedded[row] for row in rows]

    def cells(self, column: str) -> list[str]:
        position = self.header.index(column)
        return [row[position] for row in self.rows]

    def filled(self, column: str, role: str) -> list[str]:
        cells = self.cells(column)
        for row, cell in enumerate(cells):
            if not cell or "\n" in cell:
                raise self.fault(row, f"the {role} " + ("has a line break or an open quote" if cell else "is empty"))
        return cells

    def names(self, column: str, role: str) -> list[str]:
        """A column of names, in which two spellings of one name are taken for a slip."""
        cells, spellings = [unicodedata.normalize("NFC", cell) for cell in self.filled(column, role)], dict[str, str]()
        for row, cell in enumerate(cells):
            other = spellings.setdefault(" ".join(cell.casefold().split()), cell)
            if other != cell and len(cell) > 1:  # "a" and "A" are different letters to a classifier
                raise self.fault(row, f"the {role} {cell!r} differs from {other!r} only in case or spacing")
        return cells

    def numbers(self, column: str) -> NDArray[np.float64] | None:
        """The column's values, with NaN for blanks. None, with a remark, if it is not a column of numbers."""
        values, cells = [], self.cells(column)
        decimal_mark = "." if any("." in cell for cell in cells) else ","  # beside 0.5, 1,200 is not 1.2
        for cell in cells:
            try:
                values.append(float(cell.replace(decimal_mark, ".").replace("−", "-")))
            except ValueError:
                values.append(math.nan)
        found = np.where(np.isfinite(values), values, np.nan)
        odd = [row for row in np.flatnonzero(np.isnan(found)).tolist() if cells[row].lower() not in BLANKS]
        if odd:
            place = f"line {self.lines[odd[0]]} holds {cells[odd[0]][:40]!r}"
            self.remarks.append(f"the column {column!r}, which is no factor: {place}")
        return None if odd or np.isnan(found).all() else found
