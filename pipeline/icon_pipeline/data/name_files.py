"""The file of --class-names: a list, a list with each label beside its name, a table, or JSON, Python or YAML."""

import re
from pathlib import Path
from typing import Any

from icon_core.errors import IconError, plural, some
from icon_pipeline.data.labels import distinct_names, whole_number, words_of
from icon_pipeline.data.table import ImageTable
from icon_pipeline.data.tabular import possible_headers, read_delimited
from icon_pipeline.io import read_lines, read_structure, read_text

HEADER_WORDS = {"name", "names", "class", "classes", "classname", "label", "labels", "category", "categories"}
NUMBER_WORDS = {"id", "idx", "index", "number"}
NAME_KEYS = ("id2label", "names", "classes", "class_names", "classnames", "categories", "labels", "label2id")
BACKGROUND = re.compile(r"_*(background|bg|void|none|unlabell?ed)_*", re.I)
MOST_TITLE_LINES = 3
NAME = r"""["']?(?P<name>.+?)["']?"""
LABEL = r""""?(?P<label>[^,;\t"]+?)"?"""
# A space only parts a label that has a digit, or "red fox" would be red's name, fox.
PAIRS = rf"{LABEL}\s*[,;:\t]\s*{NAME}", rf"(?=\S*\d){LABEL} +{NAME}", rf"{NAME}\s*[,;:\t]\s*{LABEL}"
NUMBERED_CELLS = re.compile(r""""?\d+(\.0+)?"?\s*[,;\t]\s*\D.*""")


def names_for(table: ImageTable, path: Path) -> dict[str, str]:
    """From each of its classes to the name that the file gives it."""
    found, passed_over = read_names(path, table.classes)
    table.origin.passed_over += passed_over
    names = list(found.values()) if isinstance(found, dict) else _from_a_list(path, found, table)
    return dict(zip(table.classes, distinct_names(names, table.classes), strict=True))


def read_names(path: Path, labels: list[str], is_counted: bool = False) -> tuple[dict[str, str] | list[str], list[str]]:
    """Each label's name if the file has the labels too, or else its list of names. And what was passed over.

    With `is_counted`, something else will show whether a list has a line too many.
    """
    if (structure := read_structure(path)) is not None:
        return _from_a_structure(path, structure, labels), []
    numbers = _numbers_of(labels)
    lines = _without_other_columns(path, labels) or read_lines(path)
    for first in range(MOST_TITLE_LINES + 1):
        for pattern in PAIRS:
            matches = [re.fullmatch(pattern, line) for line in lines[first:]]
            names = {_plain(match["label"]): match["name"] for match in matches if match}
            if len(names) == len(matches) and names.keys() >= set(map(_plain, labels)):
                return {label: names[_plain(label)] for label in labels}, _title(path, lines[:first])
    headers = [at for at, line in enumerate(lines[:MOST_TITLE_LINES]) if _is_header(line)]
    start = headers[0] + 1 if headers and (headers[0] == 0 or len(lines) - headers[0] - 1 == len(labels)) else 0
    given = lines[start:]
    if numbers and given[1:] and all(map(NUMBERED_CELLS.fullmatch, given[1:])):
        raise IconError(
            f"The numbers in {path} are not the labels, which run from {numbers[0]} to {numbers[-1]}. "
            "Correct them, or leave the names alone in the file, in the labels' order."
        )
    cells = {cell for line in given if line not in labels for cell in re.split(r"\s*[,;:\t\"]\s*", line)}
    if not numbers and not set(labels) <= set(given) and cells & set(labels):
        missing = [label for label in labels if label not in cells] or labels
        raise IconError(f"{path} has no name for {some(missing)}. Give each label and its name, and nothing else.")
    extra = len(given) - numbers[-1] - 1 if numbers else 0
    if 0 < extra <= MOST_TITLE_LINES and not is_counted:
        raise IconError(
            f"{path} has {plural(extra, 'more line')} than the labels up to {numbers[-1]} need. "
            f"If {given[0]!r} is a title, remove it. If the last classes have no rows, remove those, "
            "or put each label's number before its name."
        )
    return given, _title(path, lines[:start])


def _from_a_structure(path: Path, found: Any, labels: list[str]) -> dict[str, str] | list[str]:
    """As a table, of which one column has the labels, and the last other one of text has the names."""
    if isinstance(found, dict):
        inner = (found[key] for key in NAME_KEYS if isinstance(found.get(key), list | tuple | dict))
        found = next(inner, found)
    entries = list(map(_texts_in, found))
    if isinstance(found, dict):
        entries = [[key, *_texts_in(value)] for key, value in found.items()]
    if len({len(entry) for entry in entries}) != 1 or not entries[0]:
        raise IconError(f"{path} must give one name for each class, as a list or as a map between labels and names.")
    columns = [[str(cell).strip() for cell in column] for column in zip(*entries, strict=True)]
    keys = next((one for one in columns if set(map(_plain, one)) >= set(map(_plain, labels))), None)
    names = next((one for one in reversed(columns) if one is not keys and not _numbers_of(one)), keys or columns[-1])
    if not all(names):
        raise IconError(f"{path} has an empty name.")
    if len(columns) == 1:
        return names
    if keys is None:
        missing = set(map(_plain, labels)) - {_plain(cell) for column in columns for cell in column}
        raise IconError(f"{path} has no name for {some(sorted(missing) or labels)}. Give each label and its name.")
    by_label = dict(zip(map(_plain, keys), names, strict=True))
    return {label: by_label[_plain(label)] for label in labels}


def _texts_in(value: Any) -> list[Any]:
    """Of a record, as COCO has one for each class, only the id and the name."""
    if isinstance(value, dict):
        return [value[key] for key in sorted(value, key=lambda key: "name" in str(key).lower()) if _is_header(str(key))]
    return list(value) if isinstance(value, list | tuple) else ["" if value is None else value]


def require_plain_order(path: Path, names: list[str], numbers: list[int], are_plain: bool) -> None:
    """A list says nothing of which label each name is for. With `are_plain`, the labels have only one order."""
    remedy = "Put each label before its name."
    if numbers == list(range(1, len(numbers) + 1)) and len(names) > len(numbers) and not BACKGROUND.fullmatch(names[0]):
        raise IconError(
            f"{path} has {len(names)} names for the labels 1 to {len(numbers)}, so 1 may be {names[0]!r} or "
            f"{names[1]!r}. {remedy}"
        )
    is_alphabetical = any(names == sorted(names, key=key) for key in (str, str.casefold))
    if not (are_plain or is_alphabetical) and len(names) == len(numbers) and numbers != sorted(numbers, key=str):
        as_text = some(sorted(numbers, key=str), 4)
        raise IconError(f"The names in {path} may be in the order of {some(numbers, 4)} or of {as_text}. {remedy}")


def _from_a_list(path: Path, names: list[str], table: ImageTable) -> list[str]:
    labels = table.classes
    if numbers := _numbers_of(labels):
        is_padded = sorted(labels) == sorted(labels, key=lambda label: int(_plain(label)))
        is_of_folders = "folder" in table.origin.layout and not table.origin.manifests
        require_plain_order(path, names, numbers, is_padded or (numbers[0] == 0 and not is_of_folders))
    if numbers and len(names) == len(labels):
        return [names[numbers.index(int(_plain(label)))] for label in labels]
    if numbers and 0 <= numbers[0] <= numbers[-1] < len(names):
        return [names[int(_plain(label))] for label in labels]
    if len(names) != len(labels):
        raise IconError(
            f"{path} has {plural(len(names), 'name')} for {plural(len(labels), 'class')} ({some(labels, 3)}). "
            "Give one for each, in that order, or put each label before its name."
        )
    if swapped := [name for label, name in zip(labels, names, strict=True) if name != label and name in labels]:
        raise IconError(f"{path} gives the names {some(swapped, 3)} to other classes. Put each label before its name.")
    return names


def _without_other_columns(path: Path, labels: list[str]) -> list[str] | None:
    """Of a table whose header shows the names' column: its rows, with that cell alone or after the label's."""
    text = read_text(path)
    for line in (line for line in possible_headers(text) if line.line <= MOST_TITLE_LINES):
        try:
            file = read_delimited(path, text, line)
        except IconError:  # such lines are no table's
            continue
        counting = [name for name in line.cells if _numbers_of(file.cells(name))]
        naming = [name for name in line.cells if _is_header(name) and name not in counting]
        if naming and file.rows:
            column = max(naming, key=lambda name: "name" in name.lower())
            keys = [name for name in line.cells if name != column and set(labels) & set(file.cells(name))]
            if _numbers_of(labels):  # a column of counts can hold them by chance
                keys = [name for name in counting if _is_header(name) or not name]
            for row in (row for row, name in enumerate(file.cells(column)) if not name):
                if not keys or _plain(file.cells(keys[-1])[row]) in map(_plain, labels):
                    raise file.fault(row, f"the column {column!r} is empty. Give each class a name there")
            file = file.where(file.cells(column))
            return list(map("\t".join, zip(*map(file.cells, [*keys[-1:], column]), strict=True)))
    return None


def _numbers_of(labels: list[str]) -> list[int]:
    """In order, if all are whole numbers."""
    numbers = [number for label in labels if (number := whole_number(label)) is not None]
    return sorted(numbers) if len(numbers) == len(labels) else []


def _plain(label: str) -> str:
    return label if (number := whole_number(label)) is None else str(number)


def _is_header(text: str) -> bool:
    """`class 1` and `class 2` are names."""
    words = set(words_of(text))
    return bool(words) and words <= HEADER_WORDS | NUMBER_WORDS and not re.search(r"\d", text)


def _title(path: Path, lines: list[str]) -> list[str]:
    return [f"the top of {path.name}: {some(lines)}"] if lines else []
