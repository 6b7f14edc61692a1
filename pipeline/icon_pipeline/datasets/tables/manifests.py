"""From one table, or a folder's, to a listing."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from unicodedata import normalize

from icon_core.errors import IconError, plural, some
from icon_pipeline.datasets.images import RawImage, as_text
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.naming import are_several_splits, split_called, split_in, split_of_path, whole_number
from icon_pipeline.datasets.tables.columns import (
    doubts_about_groups,
    read_groups,
    read_labels,
    read_splits,
    split_column,
)
from icon_pipeline.datasets.tables.locating import locate
from icon_pipeline.datasets.tables.parquet import read_parquet_table
from icon_pipeline.datasets.tables.sheet import NoManifest, Sheet, column_for
from icon_pipeline.datasets.tables.text import read_text_table
from icon_pipeline.datasets.tree import EXTENSIONS, Folder

TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
SPREADSHEETS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
MOST_TEXT_TABLES = 20  # more are notes on single images

Pile = list[tuple[RawImage, str]]


class NoLabelledRow(NoManifest):
    def __init__(self, message: str, pile: Pile) -> None:
        super().__init__(message)
        self.pile = pile


def read_table(path: Path, base: Path, top: Path, chosen: Mapping[str, str], split: str | None = None) -> Listing:
    """Its paths are relative to `base`, and the ids to `top`. `split` is the one that its name or its folder gives."""
    if path.suffix.lower() in SPREADSHEETS:
        raise NoManifest(f"{path} is a spreadsheet's own file. Save it as CSV.")
    sheet = read_parquet_table(path) if path.suffix.lower() == ".parquet" else read_text_table(path, chosen)
    for role, name in chosen.items():
        if name != "none" and not column_for(role, sheet.header, chosen):
            raise NoManifest(f"{path} has no column {name!r}, only {some(sheet.header, 8)}.")
    paths = _path_column(sheet, chosen)
    tasks, groups = (column_for(role, sheet.header, chosen) for role in ("task", "group"))
    others = [name for name in sheet.header if name and name not in (paths, tasks, groups)]
    label = column_for("label", others, chosen)
    # Among one-hot columns, "train" is a class.
    splitting = split_column(sheet, [name for name in others if name != label and (label or name != "train")], chosen)
    others, listed = [name for name in others if name != splitting], len(sheet.rows)
    label_columns, labels = read_labels(sheet, others, chosen)
    others, pile = [name for name in others if name not in label_columns], _pile_of(sheet, paths, base, top, split)
    if not labels:
        raise NoLabelledRow(f"{path} has no labelled row.", pile)

    splits, split_source = [split or "train"] * len(labels), [os.path.relpath(path, top)] * (split in ("test", "val"))
    if splitting:
        splits, split_source = read_splits(sheet, splitting), [f"the column {splitting!r}"]
    elif paths and not split and "split" not in chosen and (by_folder := _splits_in_paths(sheet.cells(paths))):
        splits, split_source = by_folder, ["the folders in the paths"]

    images, ids = _images_of(sheet, paths, splits, base, top)
    numbers = {name.lower(): sheet.numbers(name) for name in others}
    source = "one column for each class" if len(label_columns) > 1 else f"the column {label_columns[0]!r}"
    return Listing(
        sheet.kind if sheet.kind.startswith("a list") else f"{sheet.kind}, with the labels in {source}",
        images,
        ids,
        labels,
        splits,
        split_source,
        sheet.names(tasks, "task") if tasks else None,
        {name: values for name, values in numbers.items() if values is not None},
        [path],
        sheet.remarks,
        groups=read_groups(sheet, groups) if groups else None,
        doubts_if_drawn=[] if "group" in chosen else doubts_about_groups(sheet, others),
        says_all_is_train=bool(splitting) and len(labels) == listed and set(splits) == {"train"},
        pile=pile,
    )


def _images_of(
    sheet: Sheet, paths: str | None, splits: list[str], base: Path, top: Path
) -> tuple[list[RawImage], list[str]]:
    """With their ids."""
    if sheet.embedded is not None:
        return sheet.embedded, [f"{as_text(os.path.relpath(sheet.path, top))}/{row}" for row in sheet.lines]
    files = locate(sheet, sheet.filled(str(paths), "path"), splits, base, top)
    return list(files), _ids(sheet.cells(str(paths)), files, top)


def _pile_of(sheet: Sheet, paths: str | None, base: Path, top: Path, split: str | None) -> Pile:
    """A fault in the rows without a label does not stop the others."""
    if (rest := sheet.unlabelled) is None:
        return []
    if paths:
        rest.keep([row for row, cell in enumerate(rest.cells(paths)) if cell])
    try:
        return list(zip(*_images_of(rest, paths, [split or "train"] * len(rest.rows), base, top), strict=True))
    except IconError as error:
        sheet.remarks.append(f"{plural(len(rest.rows), 'row')} with no label: {error}")
        return []


def read_tables_in(folder: Folder, top: Path, chosen: Mapping[str, str], split: str | None = None) -> Listing:
    """The tables that label a folder's images. `split` is the folder's, if it is one."""
    listings, reasons, pile = {}, [], Pile()
    for path in tables_in(folder):
        role = split or split_of_path(path.relative_to(folder.path).parts)
        try:
            listings[path] = role, read_table(path, path.parent, folder.path, chosen, role)
        except NoManifest as error:
            reasons += [str(error)] if path.suffix.lower() != ".txt" else []
            pile += error.pile if isinstance(error, NoLabelledRow) else []
    if any(role == "train" for role, _ in listings.values()):
        listings = {path: found for path, found in listings.items() if found[0]}
    if not listings:
        raise NoManifest(reasons[0] if reasons else "")
    for role in {role for role, _ in listings.values()}:
        rivals = [path for path, (own, _) in listings.items() if own == role]
        if len({_shard_of(path) for path in rivals}) > 1:
            raise IconError(f"Several tables give labels: {some(rivals)}. Name one, or its folder, with --dataset.")
    whole = Listing.joined([listing for _, listing in listings.values()])
    if "test" in whole.splits:
        whole.split_source = [text for _, one in listings.values() if "test" in one.splits for text in one.split_source]
    prefix = "" if folder.path == top else as_text(folder.path.relative_to(top).as_posix()) + "/"
    whole.pile = [(image, prefix + name) for image, name in whole.pile + pile]
    whole.ids, whole.split_source = ([prefix + name for name in names] for names in (whole.ids, whole.split_source))
    return whole


def tables_in(folder: Folder) -> list[Path]:
    """Those in the folder itself, and in its subfolders that hold no images."""

    def files(one: Folder) -> Iterator[Path]:
        yield from (path for path in one.others if path.suffix.lower() in TABLES + SPREADSHEETS and path.is_file())
        for subfolder in one.subfolders:
            yield from () if subfolder.images or subfolder.folders else files(subfolder)

    found = [path for path in files(folder) if "submission" not in path.name.lower()]
    lists = [path for path in found if path.suffix.lower() == ".txt"]
    return [path for path in found if len(lists) <= MOST_TEXT_TABLES or path.suffix != ".txt" or split_in(path.name)]


def name_by_folders(listing: Listing) -> None:
    """Where the labels are numbers and each has a folder of its own, the folders' names are the classes'."""
    if not all(whole_number(label) is not None for label in set(listing.labels)):
        return
    folders = [Path(name).parent.name for name in listing.ids]
    pairs = set(zip(listing.labels, folders, strict=True))
    if 1 < len(pairs) == len(set(listing.labels)) == len(set(folders)) and all(folders):
        listing.labels = folders
        listing.layout += "; each number is named by its images' folder"


def _path_column(sheet: Sheet, chosen: Mapping[str, str]) -> str | None:
    if sheet.embedded is not None:
        return None
    with_files = (
        name for name, cell in zip(sheet.header, sheet.rows[0], strict=False) if cell.lower().endswith(EXTENSIONS)
    )
    named = column_for("path", sheet.header, chosen)
    is_an_id = "path" not in chosen and named and named.lower().endswith("id")
    if column := (next(with_files, named) if is_an_id or not named else named):
        return column
    raise NoManifest(f"{sheet.path} has no path column among {some(sheet.header, 8)}. Add --column path=NAME.")


def _splits_in_paths(paths: list[str]) -> list[str] | None:
    """Where the folders at one depth are all called for splits. At another, a class may be called train too."""
    folders = [re.split(r"[/\\]", path)[:-1] for path in paths]
    for names in (*zip(*folders, strict=False), *zip(*map(reversed, folders), strict=False)):
        if are_several_splits(names):
            return [str(split_called(name)) for name in names]
    return None


def _ids(cells: list[str], files: list[str], top: Path) -> list[str]:
    """As the table writes them, where that leads from `top` to the file."""
    written = (os.path.normpath(cell.replace("\\", "/")).replace("\\", "/") for cell in cells)
    return [
        name
        if normalize("NFC", str(top / name)) == normalize("NFC", file)
        else as_text(Path(os.path.relpath(file, top)).as_posix())
        for name, file in zip(written, files, strict=True)
    ]


def _shard_of(path: Path) -> Path:
    """Equal for the parquet files that are parts of one split."""
    return path.parent if path.suffix.lower() == ".parquet" else path
