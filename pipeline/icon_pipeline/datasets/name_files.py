"""The file of --class-names: a list, a list with each label beside its name, or a table."""

import csv
import re
from dataclasses import replace
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.base import ImageDataset, distinct_names
from icon_pipeline.datasets.naming import whole_number, words_of
from icon_pipeline.storage.text_files import read_column, read_lines

HEADER_WORDS = {"name", "names", "class", "classes", "classname", "label", "labels", "category", "categories"}
NUMBER_WORDS = {"id", "idx", "index", "number"}
MOST_TITLE_LINES = 3
NUMBER, NAME = r""""?(?P<number>\d+)(?:\.0+)?"?""", r"""["']?(?P<name>.+?)["']?"""
NUMBERED = re.compile(rf"{NUMBER}\s*[,;:\t ]\s*{NAME}"), re.compile(rf"{NAME}\s*[,;\t]\s*{NUMBER}")
NUMBERED_CELLS = re.compile(rf"{NUMBER}\s*[,;\t]\s*\D.*")


def with_names(dataset: ImageDataset, path: Path | None) -> ImageDataset:
    """Its classes keep their order, so that a cache's rows stay as they are."""
    if path is None:
        return dataset
    labels, understood = dataset.class_names, dataset.understood
    names, passed_over = _names_of(labels, path)
    understood = replace(
        understood,
        passed_over=[*understood.passed_over, *passed_over],
        renamed=[f"{label} → {name}" for label, name in zip(labels, names, strict=True)],
    )
    return replace(dataset, class_names=distinct_names(names, labels), understood=understood)


def _names_of(labels: list[str], path: Path) -> tuple[list[str], list[str]]:
    numbers = sorted({number for label in labels if (number := whole_number(label)) is not None})
    is_numeric = len(numbers) == len(labels)
    if not is_numeric and (names := names_beside(labels, path)):
        return names, []
    names, passed_over = read_names(path, list(map(str, numbers)) if is_numeric else [], is_counted=False)
    if is_numeric and (len(names) == len(labels) or 0 <= numbers[0] <= numbers[-1] < len(names)):
        by_number = dict(zip(numbers, names, strict=True)) if len(names) == len(labels) else dict(enumerate(names))
        return [by_number[whole_number(label) or 0] for label in labels], passed_over
    if len(names) != len(labels):
        raise IconError(
            f"{path} has {len(names):,} names for {len(labels):,} classes ({some(labels, 3)}). "
            "Give one for each, in that order, or put each label before its name."
        )
    if swapped := [name for label, name in zip(labels, names, strict=True) if name != label and name in labels]:
        raise IconError(f"{path} gives the names {some(swapped, 3)} to other classes. Put each label before its name.")
    return names, passed_over


def names_beside(labels: list[str], path: Path) -> list[str] | None:
    """Of labels that are no numbers, if the file has them in a column. It may name other labels too."""
    lines, wanted = read_lines(path), set(labels)
    tables = [[_cells(line, delimiter) for line in lines] for delimiter in ",;\t:"]
    if all(re.search(r"\d", label) for label in labels):  # or "red fox" would be read as red's name, fox
        tables.append([line.split(maxsplit=1) for line in read_column(path)])
    columns = [
        (rows, at, {row[at]: row for row in rows if at < len(row) and row[at] in wanted and sum(map(bool, row)) > 1})
        for rows in tables
        for at in range(max(map(len, rows), default=0))
    ]
    rows, key, by_label = max(columns, key=lambda column: len(column[2]), default=([], 0, {}))
    if not by_label:
        return None
    top = rows[: min(rows.index(row) for row in by_label.values())][:MOST_TITLE_LINES]
    titled = [at for row in top if len(row) > key for at, cell in enumerate(row) if "name" in words_of(cell)]
    filled = [at for at, cell in enumerate(next(iter(by_label.values()))) if cell and whole_number(cell) is None]
    if (place := next((at for at in titled + filled if at != key), None)) is None:
        return None
    names = ["".join(by_label.get(label, [])[place : place + 1]) for label in labels]
    if missing := [label for label, name in zip(labels, names, strict=True) if not name]:
        raise IconError(f"{path} has no name for {some(missing)}.")
    return names


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def read_names(path: Path, numbers: list[str], is_counted: bool) -> tuple[list[str], list[str]]:
    """The names, and what was passed over. `numbers` are the labels, if they are numbers.

    With `is_counted`, something else will show whether the file has a line too many.
    """
    lines = _without_other_columns(read_column(path), keeps_numbers=bool(numbers))
    for first in range(MOST_TITLE_LINES + 1) if numbers else ():
        for pattern in NUMBERED:
            matches = [pattern.fullmatch(line) for line in lines[first:]]
            names = {str(int(match["number"])): match["name"] for match in matches if match}
            if len(names) == len(matches) and names.keys() >= set(numbers):
                ordered = sorted(names, key=int) if is_counted else numbers
                return [names[number] for number in ordered], _title(path, lines[:first])
    headers = [at for at, line in enumerate(lines[:MOST_TITLE_LINES]) if _is_header(line)]
    start = headers[0] + 1 if headers and (headers[0] == 0 or len(lines) - headers[0] - 1 == len(numbers)) else 0
    given = lines[start:]
    if numbers and given[1:] and all(map(NUMBERED_CELLS.fullmatch, given[1:])):
        raise IconError(
            f"The numbers in {path} are not the labels, which run from {numbers[0]} to {numbers[-1]}. "
            "Correct them, or leave the names alone in the file, in the labels' order."
        )
    extra = len(given) - int(numbers[-1]) - 1 if numbers else 0
    if 0 < extra <= MOST_TITLE_LINES and not is_counted:
        raise IconError(
            f"{path} has {extra} more lines than the labels up to {numbers[-1]} need. "
            f"If {given[0]!r} is a title, remove it. If the last classes have no rows, remove those, "
            "or put each label's number before its name."
        )
    return given, _title(path, lines[:start])


def _without_other_columns(lines: list[str], keeps_numbers: bool) -> list[str]:
    """Of a table whose header shows the names' column, that one and the numbers'. Any other lines stay as they are."""
    for top in range(min(MOST_TITLE_LINES, len(lines) - 1)):
        for delimiter in ",;\t":
            header, *rows = (next(csv.reader([line], delimiter=delimiter)) for line in lines[top:])
            if not all(2 <= len(row) <= len(header) for row in rows):
                continue
            columns = [[(row + [""] * len(header))[at].strip() for row in rows] for at in range(len(header))]
            counting = [at for at, column in enumerate(columns) if None not in map(whole_number, column)]
            naming = [at for at, cell in enumerate(header) if _is_header(cell) and at not in counting]
            if naming and all(columns[name := max(naming, key=lambda at: "name" in header[at].lower())]):
                number = [at for at in counting if keeps_numbers and (_is_header(header[at]) or not header[at])][-1:]
                kept = zip(*([header[at], *columns[at]] for at in (*number, name)), strict=True)
                return [*lines[:top], *map(",".join, kept)]
    return lines


def _is_header(text: str) -> bool:
    """`class 1` and `class 2` are names."""
    words = set(words_of(text))
    return bool(words) and words <= HEADER_WORDS | NUMBER_WORDS and not re.search(r"\d", text)


def _title(path: Path, lines: list[str]) -> list[str]:
    return [f"the top of {path.name}: {some(lines)}"] if lines else []
