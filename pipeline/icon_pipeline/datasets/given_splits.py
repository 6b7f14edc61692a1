"""Splits that are given beside the labels, and not with them. No split is drawn in their place."""

from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.naming import SPLIT_WORDS, beside_the_split, split_in, words_of
from icon_pipeline.datasets.tables.manifests import read_tables_in
from icon_pipeline.datasets.tree import Folder

LIST_WORDS = {"list", "lists", "files", "ids", "names", "labels", "splits"}
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".mat", ".parquet", ".xlsx")


def take_splits_from_tables(listing: Listing, folder: Folder, top: Path) -> None:
    """For class folders with tables beside them. The folders keep giving the labels."""
    try:
        tables = read_tables_in(folder, top, {})
    except IconError:
        return
    given = dict(zip((image for image in tables.images if isinstance(image, str)), tables.splits, strict=False))
    unlisted = "" if "train" in tables.splits else "train"
    splits = [given.get(str(image), unlisted) for image in listing.images]
    if {"test", "val"} & set(splits):
        listing.splits, listing.split_source, listing.split_tables = splits, tables.split_source, tables.tables
        listing.keep([row for row, split in enumerate(splits) if split])


def refuse_unread_splits(tree: Folder) -> None:
    """Beside a train/ of class folders, such a file is rather about test images that have no labels."""
    if any(split_in(folder.name) == "train" for top in tree.folders for folder in top.walk() if folder.folders):
        return
    files = [path for folder in tree.walk() if folder is tree or not folder.images for path in folder.others]
    if unread := [path.name for path in files if _is_a_split_file(path)]:
        raise IconError(
            f"{some(unread)} in {tree.path} may give a split, in a form that icon does not read.\n"
            "Give a table with the columns path, label and split, or add --layout top to have a split drawn."
        )


def doubts_about_siblings(table: Path) -> list[str]:
    """Of a table for training that was named by itself."""
    alike = (path for path in table.parent.iterdir() if path.suffix == table.suffix)
    others = sorted(path.name for path in alike if split_in(path.stem) in ("test", "val"))
    if split_in(table.stem) != "train" or not others:
        return []
    return [f"A test split is drawn, although {some(others)} is beside {table.name}. To use that, name their folder."]


def _is_a_split_file(path: Path) -> bool:
    words = set(words_of(path.stem))
    says_so = words & {"split", "splits"} or any(SPLIT_WORDS.get(word) in ("test", "val") for word in words)
    return bool(says_so) and path.suffix.lower() in LIST_SUFFIXES and set(beside_the_split(path.stem)) <= LIST_WORDS
