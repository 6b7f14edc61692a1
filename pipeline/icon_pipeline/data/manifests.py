"""Manifests: tables that give images their labels, and perhaps their splits, tasks, groups and factors."""

import math
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_pipeline.data import labels as spelling
from icon_pipeline.data.folders import EXTENSIONS, Folder, PathIndex, find_images
from icon_pipeline.data.labels import are_several_splits, canonical, split_called, split_in, split_of_path
from icon_pipeline.data.table import UNLABELLED, ImageTable, Origin
from icon_pipeline.data.tabular import NoManifest, TableFile, column_for, key_of_column, read_table
from icon_pipeline.data.tags import label_of, tag_name, tags_in, tags_in_cells
from icon_pipeline.io import WORKBOOKS, as_text, posix_path
from icon_pipeline.options import ReadingOptions

TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".numbers", *WORKBOOKS)
MOST_TEXT_TABLES = 20  # more are notes on single images
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "datasplit", "splitname", "usage")
GROUP_COLUMN = re.compile(
    "(patient|subject|person|participant|individual|animal|user|writer|lesion|case|study|series|specimen|slide|video"
    "|sequence|session|group)(id|uid|no|nr|number|name|code)?"
)
ANSWER_COLUMNS = ("confidence", "value", "present", "answer")  # beside one of tags, as in Open Images
STRAY_SHARE = 0.1
TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux"), False),
}


def read_manifest(path: Path, base: Path, top: Path, options: ReadingOptions, split: str | None = None) -> ImageTable:
    """Its paths are relative to `base`, and the ids to `top`. `split` is the one that its name or its folder gives."""
    if path.suffix.lower() == ".numbers":
        raise NoManifest(f"{path} is a spreadsheet's own file. Save it as CSV.")
    return images_listed(read_table(path, options.columns), base, top, options, split)


def images_listed(whole: TableFile, base: Path, top: Path, options: ReadingOptions, split: str | None) -> ImageTable:
    path = whole.path
    chosen = options.columns
    if not whole.rows:
        raise NoManifest(f"{path} has a header and no rows.")
    for role, name in chosen.items():
        if name != "none" and not column_for(role, whole.header, chosen):
            raise NoManifest(f"{path} has no column {name!r}, only {some(whole.header, 8)}.")
    paths = _path_column(whole, chosen)
    tasks, groups = (column_for(role, whole.header, chosen) for role in ("task", "group"))
    others = [name for name in whole.header if name and name not in (paths, tasks, groups)]
    label = column_for("label", others, chosen)
    # Among one-hot columns, "train" is a class.
    splitting = split_column(whole, [name for name in others if name != label and (label or name != "train")], chosen)
    label_columns, labels, tags = read_labels(whole, [name for name in others if name != splitting], paths, options)
    others = [name for name in others if name not in (splitting, *label_columns)]

    source = f"the column {' or '.join(map(repr, reversed(label_columns)))}"
    if len(label_columns) > 1 and not column_for("label", label_columns, chosen):
        source = f"one column for each {'tag' if tags else 'class'}"
    layout = whole.kind if whole.kind.startswith("a list") else f"{whole.kind}, with the labels in {source}"
    origin = Origin(layout, passed_over=whole.passed_over, tags=tags)
    unlabelled = _unlabelled_rows(whole.where([not label for label in labels]), paths, base, top, split)
    if not (file := whole.where(labels)).rows:
        if not len(unlabelled):
            raise NoManifest(f"{path} has no labelled row.")
        return unlabelled
    splits = [split or "train"] * len(file.rows)
    if splitting:
        splits = read_splits(file, splitting)
        origin.split_source = [f"the column {splitting!r}"]
        origin.says_all_is_train = all(labels) and set(splits) == {"train"}
    elif paths and not split and "split" not in chosen and (by_folder := _splits_in_paths(file.cells(paths))):
        splits = by_folder
        origin.split_source = ["the folders in the paths"]
    elif split in ("test", "val"):
        origin.split_source = [posix_path(path, top)]
    origin.manifests = [path]
    groups = groups or likely_groups(file, others, list(filter(None, labels)), chosen, origin)
    table = _images_in(file, paths, splits, base, top).changed(
        labels=list(map(canonical, _filled(file, list(filter(None, labels)), "cell of tags" if tags else "label"))),
        tasks=_task_names(file, file.cells(tasks)) if tasks else "",
        groups=file.cells(groups),
        factors={
            name.lower(): values for name in others if name != groups and (values := _numbers(file, name)) is not None
        },
        origin=origin,
    )
    return ImageTable.joined([table, unlabelled])


def _images_in(file: TableFile, paths: str | None, splits: list[str], base: Path, top: Path) -> ImageTable:
    """An id is as the file writes it, where that leads from `top` to the image."""
    if file.embedded is not None:
        ids = [f"{posix_path(file.path, top)}/{row}" for row in file.lines]
        return ImageTable.of(file.embedded, ids=ids, splits=splits)
    ids = [posixpath.normpath(cell.replace("\\", "/")) for cell in _filled(file, file.cells(paths), "path")]
    images = _locate(file, ids, splits, base, top)
    for row, image in enumerate(images):
        if canonical(str(top / ids[row])) != canonical(image):
            ids[row] = posix_path(image, top)
    return ImageTable.of(images, ids=ids, splits=splits)


def _unlabelled_rows(file: TableFile, paths: str | None, base: Path, top: Path, split: str | None) -> ImageTable:
    """A fault in them does not stop the others."""
    file = file.where(file.cells(paths)) if paths else file
    origin = Origin("images without labels")
    try:
        table = _images_in(file, paths, [split or "train"] * len(file.rows), base, top)
        return table.changed(splits=UNLABELLED, origin=origin)
    except IconError as error:
        origin.passed_over.append(f"{plural(len(file.rows), 'row')} with no label: {error}")
        return ImageTable.of((), origin)


def _filled(file: TableFile, cells: list[str], role: str) -> list[str]:
    for row, cell in enumerate(cells):
        if not cell or "\n" in cell:
            raise file.fault(row, f"the {role} " + ("has a line break or an open quote" if cell else "is empty"))
        if len(cell) > spelling.LONGEST_LABEL and role not in ("path", "cell of tags"):
            raise file.fault(row, f"the {role} has {len(cell):,} characters, which is too long for a name")
    return cells


def _task_names(file: TableFile, cells: list[str]) -> list[str]:
    """Each in its first spelling."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(spelling.plainly(name), canonical(name)) for name in _filled(file, cells, "task")]


def _numbers(file: TableFile, column: str) -> NDArray[np.float64] | None:
    """The column's values, with NaN for blanks. None if it is not a column of numbers."""
    cells = file.cells(column)
    decimal_mark = "." if any("." in cell for cell in cells) else ","  # beside 0.5, 1,200 is not 1.2
    values = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        with suppress(ValueError):
            values[row] = float(cell.replace(decimal_mark, ".").replace("−", "-"))
        if not math.isfinite(values[row]) and cell.lower() not in ("", "nan", "na", "n/a"):
            cause = f"line {file.lines[row]} holds {cell[:40]!r}"
            file.passed_over.append(f"the column {column!r}, which is no factor: {cause}")
            return None
    return None if np.isnan(values).all() else values


def read_manifests_in(folder: Folder, top: Path, options: ReadingOptions, split: str | None = None) -> ImageTable:
    """Those that label a folder's images. `split` is the folder's, if it is one."""
    by_split: dict[str | None, list[ImageTable]] = {}
    unlabelled = []
    reasons = []
    for path in tables_in(folder):
        role = split or split_of_path(path.relative_to(folder.path).parts)
        try:
            if not any((table := read_manifest(path, path.parent, folder.path, options, role)).labels):
                unlabelled.append(table)
                raise NoManifest(f"{path} has no labelled row.")
            by_split.setdefault(role, []).append(table)
        except NoManifest as error:
            reasons += [str(error)] if path.suffix.lower() != ".txt" else []
    if not by_split:
        raise NoManifest(reasons[0] if reasons else "")
    if "train" in by_split:
        by_split.pop(None, None)
    for tables in by_split.values():
        rivals = [path for table in tables for path in table.origin.manifests]
        if len({path.parent if path.suffix.lower() == ".parquet" else path for path in rivals}) > 1:  # and not shards
            raise IconError(f"Several tables give labels: {some(rivals)}. Name one, or its folder, with --dataset.")
    parts = list(chain(*by_split.values()))
    whole = ImageTable.joined(parts + unlabelled)
    prefix = "" if folder.path == top else as_text(folder.path.relative_to(top).as_posix()) + "/"
    tested = [part for part in parts if "test" in part.splits] or parts
    whole.origin.split_source = [prefix + text for part in tested for text in part.origin.split_source]
    return whole.changed(ids=prefix + whole.ids)


def tables_in(folder: Folder) -> list[Path]:
    """Those in the folder itself, and in its subfolders that hold no images."""

    def files(one: Folder) -> Iterator[Path]:
        yield from (path for path in one.others if path.suffix.lower() in TABLES and path.is_file())
        for subfolder in one.subfolders:
            yield from () if subfolder.images or subfolder.folders else files(subfolder)

    found = [path for path in files(folder) if "submission" not in path.name.lower()]
    lists = [path for path in found if path.suffix.lower() == ".txt"]
    return [path for path in found if len(lists) <= MOST_TEXT_TABLES or path.suffix != ".txt" or split_in(path.name)]


def named_by_folders(table: ImageTable) -> ImageTable:
    """Where the labels are numbers and each has a folder of its own, the folders' names are the classes'."""
    if not all(spelling.whole_number(label) is not None for label in set(table.labels) - {""}):
        return table
    pairs = {(label, Path(name).parent.name) for label, name in zip(table.labels, table.ids, strict=True) if label}
    if not 1 < len(pairs) == len(names := dict(pairs)) == len(set(names.values()) - {""}):
        return table
    table.origin.layout += "; each number is named by its images' folder"
    return table.renamed(names)


def _path_column(file: TableFile, chosen: Mapping[str, str]) -> str | None:
    if file.embedded is not None:
        return None
    with_files = (name for name in file.header if file.rows[0][file.header.index(name)].lower().endswith(EXTENSIONS))
    named = column_for("path", file.header, chosen)
    is_an_id = "path" not in chosen and named and named.lower().endswith("id")
    if column := (next(with_files, named) if is_an_id or not named else named):
        return column
    if len(_answer_columns(file, file.header[1:])) == len(file.header) - 1 > 1:
        return file.header[0]
    raise NoManifest(f"{file.path} has no path column among {some(file.header, 8)}. Add --column path=NAME.")


def _splits_in_paths(paths: list[str]) -> list[str] | None:
    """Where the folders at one depth are all called for splits. At another, a class may be called train too."""
    folders = [re.split(r"[/\\]", path)[:-1] for path in paths]
    for names in (*zip(*folders, strict=False), *zip(*map(reversed, folders), strict=False)):
        if are_several_splits(names):
            return [str(split_called(name)) for name in names]
    return None


def split_column(file: TableFile, others: list[str], chosen: Mapping[str, str]) -> str | None:
    if "split" in chosen:
        return column_for("split", others, chosen)
    by_key = {key_of_column(name): name for name in others}
    likely = [one for one in others if _flagged_split(file, one) or are_several_splits(filter(None, file.cells(one)))]
    named = [by_key[key] for key in SPLIT_COLUMNS if key in by_key]
    return by_key.get("split") or next(iter(likely + named), None)


def read_splits(file: TableFile, column: str) -> list[str]:
    cells = file.cells(column)
    if flagged := _flagged_split(file, column):
        otherwise = "test" if flagged == "train" else "train"
        return [flagged if TRUTHS.get(cell.lower()) else otherwise for cell in cells]
    splits = {cell: split for cell in set(cells) if (split := split_called(cell))}
    for row, cell in enumerate(cells):
        if cell not in splits:
            remedy = f"If the column {column!r} is no split, add --column split=none"
            raise file.fault(row, f"the split is {cell!r}, and must be train, test or val. {remedy}")
    return [splits[cell] for cell in cells]


def read_labels(
    file: TableFile, others: list[str], paths: str | None, options: ReadingOptions
) -> tuple[list[str], list[str], list[str]]:
    """The columns that give the labels, each row's, which may be empty, and if they are tags their names."""
    chosen = options.columns
    column = column_for("label", others, chosen)
    answers = _answer_columns(file, others)
    if column is None and "label" not in chosen:
        if len(answers) > max(len(others) / 2, 1) or (answers and options.tags):
            return answers, *_labels_in_columns(file, answers, options.tags)
        column = others[0] if len(others) == 1 else None
    if column is None:
        raise NoManifest(f"{file.path} has no label column among {some(file.header, 8)}. Add --column label=NAME.")
    if found := tags_in_cells(file.cells(column), file.cells(paths) if paths else file.lines, column, options.tags):
        if not (answer := next((name for name in answers if key_of_column(name) in ANSWER_COLUMNS), None)):
            return [column], found, tags_in(found)
        said = zip((tags_in([label]) for label in found), map(_truth, file.cells(answer)), strict=True)
        return [column, answer], [label_of(own * (one == 1), own * (one == 0)) for own, one in said], tags_in(found)
    labels = single_labels(file, column)
    if corrections := column_for("corrected", [name for name in others if name != column], chosen):
        no_label = spelling.words_for_no_label(given := single_labels(file, corrections))
        labels = [new if new and new not in no_label else old for old, new in zip(labels, given, strict=True)]
    marks = spelling.marks_of_no_label(labels) | ({"-1"} if file.kind == "parquet" else set())  # as on the hub
    return [column, *filter(None, [corrections])], ["" if label in marks else label for label in labels], []


def single_labels(file: TableFile, column: str) -> list[str]:
    """A list of one label is that label, and an empty list is none."""
    lists = list(map(spelling.items_of, file.cells(column)))
    for row, items in enumerate(lists):
        if len(items) > 1 or (items and items[0].startswith(spelling.NESTED)):
            raise file.fault(row, spelling.SEVERAL)
    return list(map("".join, lists))


def likely_groups(
    file: TableFile, others: list[str], labels: Sequence[str], chosen: Mapping[str, str], origin: Origin
) -> str | None:
    """A column such as patient_id, of which most classes have several values, so that they can be split by it."""
    for name in () if "group" in chosen else (name for name in others if GROUP_COLUMN.fullmatch(key_of_column(name))):
        groups = Counter(label for label, _ in set(zip(labels, file.cells(name), strict=True)))
        if 1 < len(set(file.cells(name))) < len(file.rows) and np.median(list(groups.values())) > 1:
            origin.notes.append(("Groups", f"the column {name!r}. --column group=none lets their images part."))
            return name
    return None


@lru_cache
def _truth(cell: str) -> int | None:
    """-1 for a cell that gives no answer, and None for one that is something else."""
    with suppress(ValueError):
        cell = f"{float(cell):g}"
    return TRUTHS.get(cell.lower(), -1 if cell.lower() in ("", "-1", *spelling.CELLS_FOR_NO_LABEL) else None)


def _answer_columns(file: TableFile, columns: list[str]) -> list[str]:
    """With those that a few cells spoil, which must not go unnoticed."""
    counts = {name: Counter(map(_truth, file.cells(name))) for name in columns}
    found = [name for name, own in counts.items() if own[None] <= STRAY_SHARE * (own[0] + own[1])]
    return found if any(counts[name][0] + counts[name][1] for name in found) else []


def _labels_in_columns(file: TableFile, columns: list[str], are_tags: bool | None) -> tuple[list[str], list[str]]:
    """And the tags' names, unless every row has just one class or none."""
    names = [name for name in columns if name != "Unlabeled"]  # Roboflow's mark
    marks = np.array([list(map(_truth, file.cells(name))) for name in names]).T
    for row, at in np.argwhere(np.isnan(marks.astype(float))):
        raise file.fault(row, f"{names[at]} is {file.cells(names[at])[row]!r}, and must be 1, 0 or empty")
    several = np.flatnonzero((marks == 1).sum(1) > 1)
    if are_tags is False and len(several):
        raise file.fault(several[0], spelling.SEVERAL)
    if not (len(several) or ((marks < 0).any(1) & (marks == 0).any(1)).any() if are_tags is None else are_tags):
        if blank := int((marks == 0).all(1).sum()):
            file.passed_over.append(f"{plural(blank, 'row')} with no class. If those have no tag, add --tags")
        return ["".join(compress(names, row == 1)) for row in marks], []
    if not (marks == 0).any():  # only what is present has been ticked
        marks = marks.clip(0)
    return [label_of(compress(names, row == 1), compress(names, row == 0)) for row in marks], list(map(tag_name, names))


def _flagged_split(file: TableFile, column: str) -> str | None:
    """Of a column such as is_valid, the split of the rows where it is true."""
    words = [word for word in spelling.words_of(column) if word not in ("is", "in", "for")]
    split = split_called(" ".join(words)) or spelling.SPLIT_WORDS.get(key_of_column(column).removeprefix("is"))
    return split if split and {cell.lower() for cell in file.cells(column)} <= {"", *TRUTHS} else None


def _locate(file: TableFile, names: Sequence[str], splits: Sequence[str], base: Path, top: Path) -> list[str]:
    """Paths are relative to `base`. Where most are not, they are looked for anywhere under `top`."""
    files = [_spelt_as_stored(base, name) for name in names]
    missing = [row for row, image in enumerate(files) if not _exists(image)]
    for row in (row for row in missing if spelling.SCIENTIFIC.fullmatch(names[row])):
        raise file.fault(row, f"a spreadsheet has turned the file's name into {names[row]}. Format that column as text")
    if 2 * len(missing) > len(files):
        index = PathIndex(Path(image).relative_to(top).as_posix() for image in find_images(top))
        for row in missing:
            if len(found := index.find(names[row])) > 1:
                found = [one for one in found if split_of_path(one.split("/")[:-1]) == splits[row]] or found
            if len(found) > 1:
                raise file.fault(row, f"{names[row]} could be any of {some(found, 3)}. Name their folder with --root")
            files[row] = str(top / found[0]) if found else files[row]
        if not any(map(_exists, files)):
            if re.search(r"upload/\d+/[0-9a-f]{8}-", names[0]):
                raise NoManifest(
                    f"The names in {file.path} have the prefix that Label Studio adds to uploads: {names[0]}. "
                    "Remove the prefixes, or name Label Studio's media/upload folder with --root."
                )
            raise NoManifest(f"None of the files in {file.path} exists under {top}, as {names[0]}. Give --root.")
    return files


def _exists(file: str) -> bool:
    return os.path.isfile(file)  # noqa: PTH113, since a cell that is too long for a path must not raise


def _spelt_as_stored(folder: Path, name: str) -> str:
    """macOS and other systems store the same accented name as different bytes."""
    spellings = () if name.isascii() else (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((file for one in spellings if _exists(file := str(folder / one))), str(folder / name))
