"""Folders that are not what they seem to be: formats that icon does not read, and labels that it has missed."""

from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.naming import FILLERS, SPLIT_WORDS, words_of
from icon_pipeline.datasets.tree import Folder

LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".txt", ".yaml", ".yml", ".mat", ".cls", ".pkl", ".xlsx")
LABEL_WORDS = {"label", "labels", "annotation", "annotations", "classes", "metadata", "export", "manifest", "truth"}
NO_CLASS_WORDS = {*FILLERS, *SPLIT_WORDS, "photos", "pictures", "files", "media", "jpegimages", "all", "raw"}
OTHER_FORMATS = {
    ".cls": "is in WebDataset's format, with a .cls file for each image. Write its labels into a CSV of path and label",
    ".arrow": "was written by Hugging Face's save_to_disk. "
    "In Python, give datasets.load_from_disk(FOLDER) to icon_pipeline.extract, or save it with to_parquet",
    ".tar": "holds tar shards, as WebDataset does. Unpack them, and write the labels into a CSV of path and label",
    ".npy": "holds .npy arrays, as clip-retrieval writes. "
    "Save them with their labels as one NPZ, numpy.savez(FILE, features=…, labels=…), for icon import",
}


def refuse_other_formats(subject: Path, files: list[Path]) -> None:
    suffixes = {path.suffix.lower() for path in files}
    if kind := next((suffix for suffix in OTHER_FORMATS if suffix in suffixes), None):
        raise IconError(f"{subject} {OTHER_FORMATS[kind]}.")


def other_files(tree: Folder) -> list[Path]:
    return [path for folder in tree.walk() for path in folder.others]


def check_lone_class(tree: Folder, listing: Listing) -> None:
    """One class is ordinary for `icon learn`, unless a file beside it may hold the real labels."""
    unread = (path for path in other_files(tree) if path.suffix.lower() in LABEL_SUFFIXES)
    files = [path.relative_to(tree.path) for path in unread if path.stem.lower() not in ("readme", "license")]
    if len(set(listing.labels)) > 1 or listing.tables or not files:
        return
    name = listing.labels[0]
    problem = (
        f"{tree.path} reads as one class, {name!r}, and {some(files, 3)} may hold its labels in a form that icon does "
        "not read. Write them into a CSV of path and label, or add --layout top if it is one class."
    )
    if set(words_of(name)) <= NO_CLASS_WORDS or any(LABEL_WORDS & set(words_of(str(path))) for path in files):
        raise IconError(problem)
    listing.doubts.append(problem)
