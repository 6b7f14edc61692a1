"""A CSV or TSV table of image paths and labels."""

import csv
import io
import math
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, natural_order
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.readers.folders import TEST_NAMES, TRAIN_NAMES
from icon_pipeline.datasets.registry import DatasetRequest, register_layout
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.text_files import read_text

ALIASES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split",),
    "task": ("task",),
}
HEADER_WITHIN_LINES = 20


class Sheet:
    """The cells under the header, with the line that each row stands on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        self.delimiter, header_line, self.header = self._find_header(text)
        self.lines: list[int] = []
        self.rows: list[list[str]] = []
        body = io.StringIO(text.split("\n", header_line)[-1] if text.count("\n") >= header_line else "")
        reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                self._add(header_line + reader.line_num, [cell.strip() for cell in cells])
        except csv.Error as error:
            raise IconError(f"{path}, line {header_line + reader.line_num}: {error}.") from error
        if not self.rows:
            raise IconError(f"{path} has a header and no rows.")

    def _find_header(self, text: str) -> tuple[str, int, list[str]]:
        for number, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
                header = [" ".join(cell.lower().split()) for cell in cells]
                keys = [re.sub(r"[\W_]", "", name) for name in header]
                for role, aliases in ALIASES.items():
                    if alias := next((alias for alias in aliases if alias in keys), None):
                        header[keys.index(alias)] = role
                if "path" in header and "label" in header:
                    if twice := {name for name in header if name and header.count(name) > 1}:
                        raise IconError(f"{self.path} has more than one column named {some(sorted(twice))}.")
                    return delimiter, number, header
        raise IconError(
            f"{self.path} has no header with the columns 'path' and 'label' in its first {HEADER_WITHIN_LINES} lines."
        )

    def _add(self, line: int, cells: list[str]) -> None:
        if not any(cells):
            return
        if any(cells[len(self.header) :]):
            raise IconError(
                f"{self.path}, line {line}: more cells than the header has. "
                f"Put quotes around a cell that contains {self.delimiter!r}."
            )
        self.lines.append(line)
        self.rows.append(cells + [""] * (len(self.header) - len(cells)))

    def fault(self, row: int, problem: str) -> IconError:
        return IconError(f"{self.path}, line {self.lines[row]}: {problem}.")

    def cells(self, name: str) -> list[str]:
        position = self.header.index(name)
        return [row[position] for row in self.rows]

    def filled(self, name: str) -> list[str]:
        cells = self.cells(name)
        for row, cell in enumerate(cells):
            if not cell or "\n" in cell:
                raise self.fault(row, f"the {name} " + ("has a line break or an open quote" if cell else "is empty"))
        return cells

    def names(self, name: str) -> list[str]:
        """A column of names, in which two spellings of one name are taken for a slip."""
        cells, spellings = [unicodedata.normalize("NFC", cell) for cell in self.filled(name)], dict[str, str]()
        for row, cell in enumerate(cells):
            other = spellings.setdefault(" ".join(cell.casefold().split()), cell)
            if other != cell and len(cell) > 1:  # "a" and "A" are different letters to a classifier
                raise self.fault(row, f"the {name} {cell!r} differs from {other!r} only in case or spacing")
        return cells

    def numbers(self, name: str) -> NDArray[np.float64] | None:
        """The column's values, with NaN for blanks, or None if it is not a column of numbers."""
        values, cells = [], self.cells(name)
        decimal_mark = "." if any("." in cell for cell in cells) else ","  # beside 0.5, 1,200 is not 1.2
        for cell in cells:
            try:
                values.append(float(cell.replace(decimal_mark, ".").replace("−", "-")))
            except ValueError:
                values.append(math.nan)
        column = np.where(np.isfinite(values), values, np.nan)
        odd = [row for row in np.flatnonzero(np.isnan(column)) if cells[row].lower() not in ("", "nan", "na", "n/a")]
        if np.isnan(column).all():
            return None
        if odd:
            note(f"Column {name!r} is not read as a factor: line {self.lines[odd[0]]} holds {cells[odd[0]]!r}.")
            return None
        return column


@register_layout("a CSV manifest", Path.is_file)
def read_manifest(request: DatasetRequest) -> ImageDataset:
    """Paths are relative to `--root`, or else to the manifest's own folder."""
    path = request.path
    sheet = Sheet(path)
    folder = request.root or path.parent
    ids = [os.path.normpath(cell.replace("\\", "/")).replace("\\", "/") for cell in sheet.filled("path")]
    first_use: dict[str, int] = {}
    for row, image in enumerate(ids):
        if first_use.setdefault(image, row) != row:
            raise sheet.fault(row, f"{image} is already listed on line {sheet.lines[first_use[image]]}")
    images = [_locate(folder, image) for image in ids]
    if not any(Path(image).exists() for image in images):
        raise IconError(f"None of the files in {path} exists; the first would be {images[0]}. Set --root.")

    labels = sheet.names("label")
    class_names = sorted(set(labels), key=natural_order)
    index = {name: label for label, name in enumerate(class_names)}
    others = {name: sheet.numbers(name) for name in sheet.header if name and name not in ALIASES}
    rows = ImageSplit(
        images,
        ids,
        np.array([index[label] for label in labels], dtype=np.int64),
        sheet.names("task") if "task" in sheet.header else None,
        {name: values for name, values in others.items() if values is not None},
    )
    train, test = _split(sheet, rows, request.test_share, request.seed)
    if untrained := np.setdiff1d(test.labels, train.labels).tolist():
        raise IconError(f"{path} has classes with no training rows: {some(class_names[c] for c in untrained)}.")
    return ImageDataset(as_text(path.stem), class_names, train, test)


def _locate(folder: Path, name: str) -> str:
    """macOS and other systems store the same accented name as different bytes."""
    spellings = () if name.isascii() else (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return str(next((folder / spelling for spelling in spellings if (folder / spelling).exists()), folder / name))


def _split(sheet: Sheet, rows: ImageSplit, test_share: float, seed: int) -> tuple[ImageSplit, ImageSplit]:
    if "split" not in sheet.header:
        return rows.cut(test_share, seed)
    splits = [cell.lower() for cell in sheet.filled("split")]
    for row, split in enumerate(splits):
        if split not in TRAIN_NAMES + TEST_NAMES:
            raise sheet.fault(row, f"the split is {split!r}, and must be train, test or val")
    train = rows.take(np.flatnonzero(np.isin(splits, TRAIN_NAMES)))
    is_test, is_validation = np.isin(splits, TEST_NAMES[:2]), np.isin(splits, TEST_NAMES[2:])
    if is_test.any() and is_validation.any():
        note(f"Testing on the test rows; the {is_validation.sum():,} validation rows are not used.")
    held = is_test if is_test.any() else is_validation
    return (train, rows.take(np.flatnonzero(held))) if held.any() else train.cut(test_share, seed)
