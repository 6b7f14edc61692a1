"""Folders whose names are the labels."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.tree import Folder

FEWEST_CLASSES_OF_DOMAINS = 3


def by_top_folders(folder: Folder, top: Path, split: str) -> Listing:
    named = ((child.name, child.all_images()) for child in folder.folders)
    return listing_of("a folder for each class", named, top, split)


def by_leaves(folder: Folder, top: Path, split: str) -> Listing:
    """Leaves of one name are one class where every group has the same ones, and otherwise keep their paths."""
    leaves = _leaves(folder)
    names = [leaf.name for leaf in leaves]
    merges, named = bool(_shared_names(folder)), []
    for leaf in leaves:
        keeps_its_path = not merges and names.count(leaf.name) > 1
        named.append((leaf.path.relative_to(folder.path).as_posix() if keeps_its_path else leaf.name, leaf.images))
    return listing_of("the innermost folders are the classes", sorted(named), top, split)


def listing_of(layout: str, named: Iterable[tuple[str, Iterable[str]]], top: Path, split: str) -> Listing:
    files: dict[str, list[str]] = {}
    for name, images in named:  # macOS and other systems spell one accented name with different code points
        files.setdefault(as_text(unicodedata.normalize("NFC", name)), []).extend(images)
    paths, prefix = [path for found in files.values() for path in found], len(str(top / "x")) - 1
    ids = [as_text(path[prefix:].replace(os.sep, "/")) for path in paths]
    return Listing(layout, list(paths), ids, [name for name, found in files.items() for _ in found], [split] * len(ids))


def is_plain(folder: Folder) -> bool:
    """Whether it has several folders, and none of those has classes of its own."""
    return len(folder.folders) > 1 and not _nested(folder)


def doubts_about(folder: Folder) -> list[str]:
    """Of taking the top folders for the classes. Where that is most likely wrong, it is refused."""
    tops, nested = folder.folders, _nested(folder)
    if not nested:
        return []
    names, inner = some(top.name for top in tops), some(dict.fromkeys(leaf.name for leaf in _leaves(folder)))
    if len(tops) == 1 and not tops[0].images and len(tops[0].folders) > 1:
        raise IconError(
            f"{folder.path} has only one folder of images. If the classes are {inner}, give --dataset {tops[0].path}. "
            f"If {names} is the one class, add --layout top."
        )
    if shared := _shared_names(folder):
        both = (
            f"Each folder in {folder.path} has the same {len(shared)} folders. If {inner} are the classes, add "
            f"--domains to learn them domain by domain, or --layout leaves. If {names} are, --layout top says so."
        )
        if len(shared) >= max(len(tops), FEWEST_CLASSES_OF_DOMAINS) and not any(map(_is_numbered, shared)):
            raise IconError(both)
        return [both]
    return [
        f"The subfolders of {some(top.name for top in nested)} are merged into them, as --layout top does. "
        f"If {inner} are the classes, add --layout leaves."
    ]


def _leaves(folder: Folder) -> list[Folder]:
    return [one for top in folder.folders for one in top.walk() if one.images]


def _nested(folder: Folder) -> list[Folder]:
    """One subfolder that every class has, such as `images`, or that repeats its name, is no nesting."""
    inner = {tuple(one.name for one in top.folders if one.name != top.name) for top in folder.folders}
    if len(inner) == 1 and len(next(iter(inner))) <= 1 and len(_leaves(folder)) == len(folder.folders):
        return []
    return [top for top in folder.folders if top.folders]


def _shared_names(folder: Folder) -> set[str]:
    """The subfolders that all top folders have, if those are most of their subfolders."""
    names = [{one.name for one in top.folders} for top in folder.folders]
    shared = set.intersection(*names) if len(names) > 1 else set()
    return shared if 2 * len(shared) > len(set().union(*names)) else set()


def _is_numbered(name: str) -> bool:
    """As the days, cameras or clips of one class are."""
    return any(map(str.isdecimal, name))
