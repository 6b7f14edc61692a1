"""Which parts of a folder are splits, domains, classes and tables."""

from dataclasses import dataclass, field
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets.class_folders import by_leaves, by_top_folders, doubts_about, is_plain, listing_of
from icon_pipeline.datasets.given_splits import take_splits_from_tables
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.naming import SPLIT_WORDS, beside_the_split, split_called, split_in
from icon_pipeline.datasets.tables.manifests import name_by_folders, read_tables_in, tables_in
from icon_pipeline.datasets.tables.sheet import NoManifest
from icon_pipeline.datasets.tree import Folder


@dataclass
class LayoutReader:
    """Plain class folders come first, then tables, then folders that are nested."""

    top: Path
    choices: ReadingChoices
    why_no_table: list[str] = field(default_factory=list)

    def read(self, folder: Folder) -> Listing:
        splits, is_auto = split_folders(folder), self.choices.layout == "auto"
        if splits and self.choices.layout == "top" and not splits["train"].folders:
            splits = {}
        train = splits.get("train", folder)
        is_named_by_folders = is_plain(_unwrapped(train)) and not any(split_called(one.name) for one in train.folders)
        if not is_named_by_folders or self._wants_tables:
            listing = self._tables(folder)
            if listing and "train" in listing.splits:
                return listing
        if splits:
            listing = self._splits(splits)
        elif self.choices.domains:
            listing = self._domains(folder, "train")
        elif is_auto and (datasets := [one for one in folder.folders if _is_a_dataset(one)]):
            return self._inner_datasets(folder, datasets)
        else:
            listing = self._classes(folder, "train")
        if is_auto and set(listing.splits) == {"train"}:
            take_splits_from_tables(listing, folder, self.top)
        if is_auto and not listing.tables:
            tables = dict.fromkeys(path for one in (folder, train) for path in tables_in(one))
            if likely := [path.name for path in tables if path.suffix.lower() != ".txt" or split_in(path.name)]:
                listing.doubts.append(f"The folders give the labels. If {some(likely)} should, add --layout tables.")
        return listing

    @property
    def _wants_tables(self) -> bool:
        return self.choices.layout == "tables" or bool(self.choices.columns)

    def _tables(self, folder: Folder, split: str | None = None) -> Listing | None:
        if self.choices.domains or self.choices.layout not in ("auto", "tables"):
            return None
        try:
            listing = read_tables_in(folder, self.top, self.choices.columns, split)
        except NoManifest as error:
            self.why_no_table += filter(None, [str(error)])
            return None
        if split is None:
            name_by_folders(listing)
        return listing

    def _splits(self, splits: dict[str, Folder]) -> Listing:
        parts: list[Listing] = []
        for split, given in splits.items():
            folder = _unwrapped(given)
            listing = self._tables(folder, split) if self._wants_tables or not is_plain(folder) else None
            if listing is None and parts:
                lone = [one.name for one in folder.folders] if len(folder.folders) == 1 else None
                is_unlabelled = not folder.folders or (lone and not _is_class_in(lone[0], splits["train"]))
                if is_unlabelled or self._wants_tables:
                    continue
            listing = listing or (self._domains if self.choices.domains else self._classes)(folder, split)
            is_tested = split == "test" or (split == "val" and not any("test" in part.splits for part in parts))
            listing.split_source = [as_text(given.path.relative_to(self.top).as_posix()) + "/"] * is_tested
            parts.append(listing)
        return Listing.joined(parts)

    def _domains(self, folder: Folder, split: str) -> Listing:
        parts = []
        for domain in folder.without_links_into(folder.real).folders:
            if not domain.folders:
                raise IconError(f"--domains reads <domain>/<class>/ folders, and {domain.path} has no class folders.")
            inner = split_folders(domain) or {split: domain}
            for own_split, classes in inner.items():
                parts.append(part := self._classes(classes, own_split))
                part.layout = "domains, each with a folder for each class"
                part.tasks = [as_text(domain.name)] * len(part.ids)
                part.split_source = [f"each domain's {classes.name}/"] * (own_split != split)
        if not parts:
            raise IconError(f"Found no domain folders with images in {folder.path}.")
        return Listing.joined(parts)

    def _classes(self, given: Folder, split: str) -> Listing:
        folder, layout = given.without_links_into(given.real), self.choices.layout
        reason = self.why_no_table[0] if self.why_no_table else ""
        if self._wants_tables:
            raise IconError(reason or f"Found no table of images and labels in {folder.path}.")
        if not folder.folders:
            advice = reason or "Put each class's images in a folder with its name, or give a CSV manifest."
            raise IconError(f"Found no class folders with images in {folder.path}. {advice}")
        if layout == "leaves":
            return by_leaves(folder, self.top, split)
        listing = by_top_folders(folder, self.top, split)
        if layout == "auto" and split == "train":
            if reason and len(folder.folders) == 1:
                raise IconError(f"{reason}\nIf {folder.folders[0].name} is the one class, add --layout top.")
            listing.doubts += doubts_about(folder)
        return listing

    def _inner_datasets(self, folder: Folder, datasets: list[Folder]) -> Listing:
        if len(folder.folders) == 1:
            return self.read(datasets[0])
        splits = [split_folders(one) for one in folder.folders]
        if all(splits) and not any(own.folders for found in splits for own in found.values()):
            layout = "a folder for each class, with the splits in it"
            parts = [
                listing_of(layout, [(one.name, own.images)], self.top, split)
                for one, found in zip(folder.folders, splits, strict=True)
                for split, own in found.items()
            ]
            parts[0].split_source = ["each class's own folder for it"]
            return Listing.joined(parts)
        raise IconError(
            f"{datasets[0].path} has splits of its own. Give it as --dataset, or add --domains if the folders beside "
            "it are like it, or --layout top if they are the classes."
        )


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
