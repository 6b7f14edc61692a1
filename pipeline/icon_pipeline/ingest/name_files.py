"""The file of --class-names: a list, a numbered list or a table."""

import csv
import re
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.naming import whole_number, words_of
from icon_pipeline.storage.text_files import read_column

HEADER_WORDS = {"name", "names", "class", "classes", "classname", "label", "labels", "category", "categories"}
NUMBER_WORDS = {"id", "idx", "index", "number"}
MOST_TITLE_LINES = 3
NUMBER, NAME = r""""?(?P<number>\d+)(?:\.0+)?"?""", r"""["']?(?P<name>.+?)["']?"""
NUMBERED = re.compile(rf"{NUMBER}\s*[,;:\t ]\s*{NAME}"), re.compile(rf"{NAME}\s*[,;\t]\s*{NUMBER}")
NUMBERED_CELLS = re.compile(rf"{NUMBER}\s*[,;\t]\s*\D.*")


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
