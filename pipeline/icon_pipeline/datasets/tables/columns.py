"""Which of a table's columns are the labels and the split."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from icon_core.errors import some
from icon_pipeline.datasets.labels import SEVERAL, items_of, marks_of_no_label
from icon_pipeline.datasets.naming import SPLIT_WORDS, are_several_splits, split_called, words_of
from icon_pipeline.datasets.tables.sheet import NoManifest, Sheet, column_for, key_of_column

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "datasplit", "splitname", "usage")
GROUP_COLUMN = re.compile(
    "(patient|subject|person|participant|individual|animal|user|writer|lesion|case|study|series|specimen|slide|video"
    "|sequence|session|group)(id|uid|no|nr|number|name|code)?"
)
NESTED = ('{"', "{'", "[{", "[[", '["', "['")  # how JSON begins that is no plain list
TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux"), False),
}


def split_column(sheet: Sheet, others: list[str], chosen: Mapping[str, str]) -> str | None:
    """The one that gives the split, under any name."""
    if "split" in chosen:
        return column_for("split", others, chosen)
    by_key = {key_of_column(name): name for name in others}
    likely = [
        name for name in others if _flagged_split(sheet, name) or are_several_splits(filter(None, sheet.cells(name)))
    ]
    named = [by_key[key] for key in SPLIT_COLUMNS if key in by_key]
    return by_key.get("split") or next(iter(likely + named), None)


def read_splits(sheet: Sheet, column: str) -> list[str]:
    cells = sheet.cells(column)
    if flagged := _flagged_split(sheet, column):
        otherwise = "test" if flagged == "train" else "train"
        return [flagged if TRUTHS.get(cell.lower()) else otherwise for cell in cells]
    splits = {cell: split for cell in set(cells) if (split := split_called(cell))}
    for row, cell in enumerate(cells):
        if cell not in splits:
            raise sheet.fault(
                row,
                f"the split is {cell!r}, and must be train, test or val. "
                f"If the column {column!r} is no split, add --column split=none",
            )
    return [splits[cell] for cell in cells]


def read_labels(sheet: Sheet, others: list[str], chosen: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The columns that give the labels, and each row's. Rows that have none leave the sheet."""
    column = column_for("label", others, chosen)
    if column is None and "label" not in chosen:
        if len(others) > 1 and all(cell in ("0", "1", "0.0", "1.0") for name in others for cell in sheet.cells(name)):
            return others, _one_hot_labels(sheet, others)
        column = others[0] if len(others) == 1 else None
    if column is None:
        raise NoManifest(f"{sheet.path} has no label column among {some(sheet.header, 8)}. Add --column label=NAME.")
    labels = single_labels(sheet, column)
    marks = marks_of_no_label(labels) | ({"-1"} if sheet.kind == "parquet" else set())  # as Hugging Face writes it
    _keep_labelled(sheet, [label not in marks for label in labels])
    return [column], sheet.names(column, "label")


def single_labels(sheet: Sheet, column: str) -> list[str]:
    """A list of one label becomes that label, in the sheet too, and an empty list no label."""
    position = sheet.header.index(column)
    for row, cells in enumerate(sheet.rows):
        items = items_of(cells[position])
        if len(items) > 1 or (items and items[0].startswith(NESTED)):
            raise sheet.fault(row, SEVERAL)
        cells[position] = "".join(items)
    return sheet.cells(column)


def read_groups(sheet: Sheet, column: str) -> list[str]:
    """A row with none is a group by itself."""
    return [cell or f"{sheet.path}:{line}" for cell, line in zip(sheet.cells(column), sheet.lines, strict=True)]


def doubts_about_groups(sheet: Sheet, others: list[str]) -> list[str]:
    return [
        f"The drawn split can put images of one {name!r} on both sides, which flatters every accuracy. "
        f"--column {shlex.quote(f'group={name}')} keeps them together, and --column group=none says that they may part."
        for name in others
        if GROUP_COLUMN.fullmatch(key_of_column(name)) and 1 < len(set(sheet.cells(name))) < len(sheet.rows)
    ][:1]


def _one_hot_labels(sheet: Sheet, columns: list[str]) -> list[str]:
    classes = [name for name in columns if name != "Unlabeled"]  # Roboflow's mark
    marks = zip(*map(sheet.cells, classes), strict=True)
    marked = [[name for name, mark in zip(classes, row, strict=True) if float(mark)] for row in marks]
    for row, names in enumerate(marked):
        if len(names) > 1:
            raise sheet.fault(row, f"it has the labels {some(names)}, and icon learns one for each image")
    _keep_labelled(sheet, list(map(bool, marked)))
    return [names[0] for names in marked if names]


def _keep_labelled(sheet: Sheet, is_labelled: list[bool]) -> None:
    if not all(is_labelled):
        sheet.unlabelled = replace(sheet)
        sheet.unlabelled.keep([row for row, kept in enumerate(is_labelled) if not kept])
        sheet.keep([row for row, kept in enumerate(is_labelled) if kept])


def _flagged_split(sheet: Sheet, column: str) -> str | None:
    """Of a column such as is_valid, the split of the rows where it is true."""
    words = [word for word in words_of(column) if word not in ("is", "in", "for")]
    split = split_called(" ".join(words)) or SPLIT_WORDS.get(key_of_column(column).removeprefix("is"))
    return split if split and {cell.lower() for cell in sheet.cells(column)} <= {"", *TRUTHS} else None
