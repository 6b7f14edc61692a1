"""Which of a table's columns are the labels and the split."""

from collections.abc import Mapping

from icon_core.errors import some
from icon_pipeline.datasets.naming import SPLIT_WORDS, split_called, words_of
from icon_pipeline.datasets.tables.sheet import NoManifest, Sheet, column_for, key_of_column

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "datasplit", "splitname", "usage")
TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux"), False),
}


def read_splits(sheet: Sheet, others: list[str], chosen: Mapping[str, str]) -> tuple[str, list[str]] | None:
    """The column that gives the split, under any name, and each row's."""
    if "split" in chosen:
        column = column_for("split", others, chosen)
    else:
        by_key = {key_of_column(name): name for name in others}
        likely = [name for name in others if _flagged_split(sheet, name) or _names_splits(sheet, name)]
        named = [by_key[key] for key in SPLIT_COLUMNS if key in by_key]
        column = by_key.get("split") or next(iter(likely + named), None)
    if column is None:
        return None
    cells = sheet.cells(column)
    if flagged := _flagged_split(sheet, column):
        otherwise = "test" if flagged == "train" else "train"
        return column, [flagged if TRUTHS.get(cell.lower()) else otherwise for cell in cells]
    splits = {cell: split for cell in set(cells) if (split := split_called(cell))}
    for row, cell in enumerate(cells):
        if cell not in splits:
            raise sheet.fault(
                row,
                f"the split is {cell!r}, and must be train, test or val. "
                f"If the column {column!r} is no split, add --column split=none",
            )
    return column, [splits[cell] for cell in cells]


def read_labels(sheet: Sheet, others: list[str], chosen: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The columns that give the labels, and each row's. Rows that are marked as unlabelled leave the sheet."""
    column = column_for("label", others, chosen)
    if column is None and "label" not in chosen:
        if len(others) > 1 and all(cell in ("0", "1", "0.0", "1.0") for name in others for cell in sheet.cells(name)):
            return others, _one_hot_labels(sheet, others)
        column = others[0] if len(others) == 1 else None
    if column is None:
        raise NoManifest(f"{sheet.path} has no label column among {some(sheet.header, 8)}. Add --column label=NAME.")
    if sheet.kind == "parquet":
        _keep_labelled(sheet, [cell not in ("", "-1") for cell in sheet.cells(column)])
    labels = sheet.names(column, "label")
    if sheet.kind != "a manifest" and (row := next((n for n, one in enumerate(labels) if one[0] in "[{"), -1)) >= 0:
        raise sheet.fault(row, "it has several labels, and icon learns one for each image")
    return [column], labels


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
    if not any(is_labelled):
        raise NoManifest(f"{sheet.path} has no labelled row.")
    if unlabelled := is_labelled.count(False):
        sheet.remarks.append(f"{unlabelled:,} rows of {sheet.path.name} with no label")
        sheet.keep([row for row, kept in enumerate(is_labelled) if kept])


def _flagged_split(sheet: Sheet, column: str) -> str | None:
    """Of a column such as is_valid, the split of the rows where it is true."""
    words = [word for word in words_of(column) if word not in ("is", "in", "for")]
    split = split_called(" ".join(words)) or SPLIT_WORDS.get(key_of_column(column).removeprefix("is"))
    return split if split and {cell.lower() for cell in sheet.cells(column)} <= {"", *TRUTHS} else None


def _names_splits(sheet: Sheet, column: str) -> bool:
    found = {split_called(cell) for cell in set(sheet.cells(column)) if cell}
    return "train" in found and len(found) > 1 and None not in found
