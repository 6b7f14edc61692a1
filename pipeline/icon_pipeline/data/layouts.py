"""Which parts of a folder are splits, domains, classes and manifests, and what is not as it seems."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from icon_core.errors import IconError, some
from icon_pipeline.data import folders
from icon_pipeline.data.folders import Folder, by_leaves, by_top_folders, is_plain, table_of_folders
from icon_pipeline.data.labels import SPLIT_WORDS, STOP_WORDS, beside_the_split, split_called, split_in, words_of
from icon_pipeline.data.manifests import named_by_folders, read_manifest, read_manifests_in, tables_in
from icon_pipeline.data.table import UNLABELLED, ImageTable
from icon_pipeline.data.tabular import NoManifest
from icon_pipeline.io import as_text
from icon_pipeline.options import ReadingOptions

LIST_WORDS = {"list", "lists", "files", "ids", "names", "labels", "splits"}
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".mat", ".parquet", ".xlsx")
LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".txt", ".yaml", ".yml", ".mat", ".cls", ".pkl", ".xlsx")
LABEL_WORDS = {"label", "labels", "annotation", "annotations", "classes", "metadata", "export", "manifest", "truth"}
NO_CLASS_WORDS = {*STOP_WORDS, *SPLIT_WORDS, "photos", "pictures", "files", "media", "jpegimages", "all", "raw"}
OTHER_FORMATS = {
    ".cls": "is in WebDataset's format, with a .cls file for each image. Write its labels into a CSV of path and label",
    ".arrow": "was written by Hugging Face's save_to_disk. "
    "In Python, give datasets.load_from_disk(FOLDER) to icon_pipeline.extract, or save it with to_parquet",
    ".tar": "holds tar shards, as WebDataset does. Unpack them, and write the labels into a CSV of path and label",
    ".npy": "holds .npy arrays, as clip-retrieval writes. "
    "Save them with their labels as one NPZ, numpy.savez(FILE, features=…, labels=…), for icon import",
}


def read_folder(root: Path, options: ReadingOptions) -> ImageTable:
    unlabelled = options.unlabelled and Path(os.path.realpath(options.unlabelled))  # inside a dataset it is no class
    tree = folders.scan(root).without(lambda folder: folder.real == unlabelled)
    files = [path for folder in tree.walk() for path in folder.others]
    reader = LayoutReader(root, options)
    try:
        table = reader.read(tree.without_masks())
        if options.layout == "auto":
            _check_lone_class(table, root, files)
    except IconError:
        # Beside class folders or a manifest, such files are not the cause.
        if len(tree.folders) < 2 and not any(path.suffix.lower() == ".csv" for path in tree.others):
            refuse_other_formats(root, files)
        raise
    draws_a_split = options.test_share and set(table.splits) == {"train"}
    if draws_a_split and options.layout == "auto" and not table.origin.manifests:
        _refuse_unread_splits(tree)
    images = (image for image in table.images if isinstance(image, str))
    table.origin.passed_over += folders.unused(tree, {*images, *table.origin.manifests, *reader.split_files})
    return table


def read_named_manifest(path: Path, options: ReadingOptions) -> ImageTable:
    """Its paths are relative to `--root`, or else to its own folder."""
    refuse_other_formats(path, [path])
    base = options.root.absolute() if options.root else path.parent
    table = read_manifest(path, base, base, options)
    alike = (other for other in path.parent.iterdir() if other.suffix == path.suffix)
    tests = sorted(one.name for one in alike if split_in(one.stem) in ("test", "val"))
    if tests and split_in(path.stem) == "train":
        warning = f"A test split is drawn, although {some(tests)} is beside {path.name}. To use it, name their folder."
        table.origin.warnings_if_drawn.append(warning)
    return named_by_folders(table) if table.origin.layout.startswith("a list") else table


@dataclass
class LayoutReader:
    """Plain class folders come first, then manifests, then folders that are nested."""

    top: Path
    options: ReadingOptions
    why_no_manifest: str = ""
    split_files: list[Path] = field(default_factory=list)  # that were read for their splits alone

    def read(self, folder: Folder) -> ImageTable:
        splits = split_folders(folder)
        is_auto = self.options.layout == "auto"
        if splits and self.options.layout == "top" and not splits["train"].folders:
            splits = {}
        train = splits.get("train", folder)
        is_named_by_folders = is_plain(_unwrapped(train)) and not any(split_called(one.name) for one in train.folders)
        table = self._manifests(folder) if self._wants_manifests or not is_named_by_folders else None
        if table and "train" in table.splits:
            return named_by_folders(table)
        if splits:
            table = self._splits(splits)
        elif self.options.domains:
            table = self._domains(folder, "train")
        elif is_auto and (datasets := [one for one in folder.folders if _is_a_dataset(one)]):
            return self._inner_datasets(folder, datasets)
        else:
            table = self._classes(folder, "train")
        if is_auto and set(table.splits) == {"train"}:
            table = self._with_listed_splits(table, folder)
        if is_auto and not table.origin.manifests:
            files = dict.fromkeys(path for one in (folder, train) for path in tables_in(one))
            if likely := [path.name for path in files if path.suffix.lower() != ".txt" or split_in(path.name)]:
                warning = f"The folders give the labels. If {some(likely)} should, add --layout tables."
                table.origin.warnings.append(warning)
        return table

    @property
    def _wants_manifests(self) -> bool:
        return self.options.layout == "tables" or bool(self.options.column)

    def _manifests(self, folder: Folder, split: str | None = None) -> ImageTable | None:
        if self.options.domains or self.options.layout not in ("auto", "tables"):
            return None
        try:
            return read_manifests_in(folder, self.top, self.options, split)
        except NoManifest as error:
            self.why_no_manifest = self.why_no_manifest or str(error)
            return None

    def _with_listed_splits(self, table: ImageTable, folder: Folder) -> ImageTable:
        """For class folders with manifests beside them. The folders keep giving the labels."""
        with suppress(IconError):
            listed = read_manifests_in(folder, self.top, ReadingOptions())
            unlisted = "" if "train" in listed.splits else "train"
            listed = listed[listed.splits != UNLABELLED]
            given = dict(zip(listed.images, listed.splits, strict=True))
            splits = [given.get(image, unlisted) for image in table.images]
            if {"test", "val"} & set(splits):
                self.split_files = listed.origin.manifests
                table.origin.split_source = listed.origin.split_source
                return table.changed(splits=splits)[np.array(splits) != ""]
        return table

    def _splits(self, splits: dict[str, Folder]) -> ImageTable:
        parts: list[ImageTable] = []
        for split, given in splits.items():
            folder = _unwrapped(given)
            table = self._manifests(folder, split) if self._wants_manifests or not is_plain(folder) else None
            if table is None and parts:
                is_stranger = len(folder.folders) == 1 and not _is_class_in(folder.folders[0].name, splits["train"])
                if not folder.folders or is_stranger or self._wants_manifests:  # so it has no labels
                    continue
            table = table or (self._domains if self.options.domains else self._classes)(folder, split)
            is_tested = split == "test" or (split == "val" and not any("test" in part.splits for part in parts))
            table.origin.split_source = [as_text(given.path.relative_to(self.top).as_posix()) + "/"] * is_tested
            parts.append(table)
        return ImageTable.joined(parts)

    def _domains(self, folder: Folder, split: str) -> ImageTable:
        parts = []
        for domain in folder.without(folder.has_link).folders:
            if not domain.folders:
                raise IconError(f"--domains reads <domain>/<class>/ folders, and {domain.path} has no class folders.")
            for own_split, classes in (split_folders(domain) or {split: domain}).items():
                parts.append(part := self._classes(classes, own_split).changed(tasks=as_text(domain.name)))
                part.origin.layout = "domains, each with a folder for each class"
                part.origin.split_source = [f"each domain's {classes.name}/"] * (own_split != split)
        if not parts:
            raise IconError(f"Found no domain folders with images in {folder.path}.")
        return ImageTable.joined(parts)

    def _classes(self, given: Folder, split: str) -> ImageTable:
        folder = given.without(given.has_link)
        reason = self.why_no_manifest
        if self._wants_manifests:
            raise IconError(reason or f"Found no table of images and labels in {folder.path}.")
        if not folder.folders:
            advice = reason or "Put each class's images in a folder with its name, or give a CSV manifest."
            raise IconError(f"Found no class folders with images in {folder.path}. {advice}")
        table = (by_leaves if self.options.layout == "leaves" else by_top_folders)(folder, self.top, split)
        if self.options.layout == "auto" and split == "train":
            if reason and len(folder.folders) == 1:
                raise IconError(f"{reason}\nIf {folder.folders[0].name} is the one class, add --layout top.")
            table.origin.warnings += folders.other_readings(folder)
        return table

    def _inner_datasets(self, folder: Folder, datasets: list[Folder]) -> ImageTable:
        if len(folder.folders) == 1:
            return self.read(datasets[0])
        splits = [split_folders(one) for one in folder.folders]
        if not all(splits) or any(own.folders for found in splits for own in found.values()):
            raise IconError(
                f"{datasets[0].path} has splits of its own. Give it as --dataset, or add --domains if the folders "
                "beside it are like it, or --layout top if they are the classes."
            )
        layout = "a folder for each class, with the splits in it"
        each = ((one.name, *item) for one, found in zip(folder.folders, splits, strict=True) for item in found.items())
        parts = [table_of_folders(layout, [(name, own.images)], self.top, split) for name, split, own in each]
        parts[0].origin.split_source = ["each class's own folder for it"]
        return ImageTable.joined(parts)


def split_folders(folder: Folder) -> dict[str, Folder]:
    """Empty unless one is for training. A class may be called train too, as one of CIFAR-100's is."""
    named = [one for one in folder.folders if split_in(one.name)]
    rests = [beside_the_split(one.name) for one in named]
    named = [one for one, rest in zip(named, rests, strict=True) if not rest or rests.count(rest) > 1]
    ranks = list(SPLIT_WORDS)
    found: dict[str, Folder] = {}
    for one in sorted(named, key=lambda one: (*ranks, one.name.lower()).index(one.name.lower())):
        found.setdefault(str(split_in(one.name)), one)
    if "train" not in found:
        return {}
    is_all_splits = len(named) == len(folder.folders) > 1
    has_labels = found["train"].folders or any(path.suffix != ".txt" for path in tables_in(found["train"]))
    in_order: dict[str, Folder] = {split: found[split] for split in ("train", "test", "val") if split in found}
    return in_order if has_labels or is_all_splits else {}


def _is_class_in(name: str, split: Folder) -> bool:
    """Tiny-ImageNet has an images/ in every class, and its unlabelled test images in another."""
    folder = _unwrapped(split)
    return any(one.name == name for one in (folder.folders if is_plain(folder) else folder.walk()) if one is not split)


def _unwrapped(split: Folder) -> Folder:
    """Archives often hold train/train/, or train/images/."""
    if len(split.folders) == 1 and not split.images and not tables_in(split):
        inner = split.folders[0]
        if split_in(split.name) and (inner.name == split.name or not beside_the_split(inner.name)) and inner.folders:
            return _unwrapped(inner)
    return split


def _is_a_dataset(folder: Folder) -> bool:
    return bool(split_folders(folder)) or (len(folder.folders) == 1 and _is_a_dataset(folder.folders[0]))


def _refuse_unread_splits(tree: Folder) -> None:
    """Beside a train/ of class folders, such a file is rather about test images that have no labels."""
    if any(split_in(folder.name) == "train" for top in tree.folders for folder in top.walk() if folder.folders):
        return
    files = [path for folder in tree.walk() if folder is tree or not folder.images for path in folder.others]
    if unread := [path.name for path in files if _is_a_split_file(path)]:
        raise IconError(
            f"{some(unread)} in {tree.path} may give a split, in a form that icon does not read.\n"
            "Give a table with the columns path, label and split, or add --layout top to have a split drawn."
        )


def _is_a_split_file(path: Path) -> bool:
    words = set(words_of(path.stem))
    says_so = words & {"split", "splits"} or any(SPLIT_WORDS.get(word) in ("test", "val") for word in words)
    return bool(says_so) and path.suffix.lower() in LIST_SUFFIXES and set(beside_the_split(path.stem)) <= LIST_WORDS


def refuse_other_formats(subject: Path, files: list[Path]) -> None:
    suffixes = {path.suffix.lower() for path in files}
    if kind := next((suffix for suffix in OTHER_FORMATS if suffix in suffixes), None):
        raise IconError(f"{subject} {OTHER_FORMATS[kind]}.")


def _check_lone_class(table: ImageTable, root: Path, others: list[Path]) -> None:
    """One class is ordinary for `icon learn`, unless a file beside it may hold the real labels."""
    unread = (path for path in others if path.suffix.lower() in LABEL_SUFFIXES)
    files = [path.relative_to(root) for path in unread if path.stem.lower() not in ("readme", "license")]
    if len(set(table.labels)) > 1 or table.origin.manifests or not files:
        return
    problem = (
        f"{root} reads as one class, {table.labels[0]!r}, and {some(files, 3)} may hold its labels in a form that icon "
        "does not read. Write them into a CSV of path and label, or add --layout top if it is one class."
    )
    is_no_name = set(words_of(table.labels[0])) <= NO_CLASS_WORDS
    if is_no_name or any(LABEL_WORDS & set(words_of(str(path))) for path in files):
        raise IconError(problem)
    table.origin.warnings.append(problem)
