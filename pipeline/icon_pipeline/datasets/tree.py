"""What is in a folder, at any depth."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from icon_core.errors import some
from icon_pipeline.datasets.images import as_text, begins_as_an_image

# JPEG XL is listed so that it is reported as unreadable.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"),
)
# These begin as images do, and hold a thumbnail or a copy of one.
SIDECARS = (".cr2", ".nef", ".arw", ".dng", ".orf", ".rw2", ".pef", ".srw", ".thm", ".bak", "~", ".part", "_original")
LITTER = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__", "lost+found"),
    *("Thumbs.db", "desktop.ini"),
}


@dataclass
class Folder:
    path: Path
    real: Path  # with links resolved
    entries: list["str | Folder"] = field(default_factory=list)  # images and subfolders, by name
    others: list[Path] = field(default_factory=list)  # files that are no images, and links to a folder above
    is_link: bool = False

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def images(self) -> list[str]:
        return [entry for entry in self.entries if isinstance(entry, str)]

    @cached_property
    def subfolders(self) -> list["Folder"]:
        return [entry for entry in self.entries if isinstance(entry, Folder)]

    @cached_property
    def folders(self) -> list["Folder"]:
        """The subfolders that hold images."""
        return [folder for folder in self.subfolders if folder.images or folder.folders]

    def all_images(self) -> Iterator[str]:
        for entry in self.entries:
            yield from [entry] if isinstance(entry, str) else entry.all_images()

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.subfolders:
            yield from folder.walk()

    def without(self, folder: Path | None) -> "Folder":
        """Less that subfolder, at any depth."""
        if folder is None:
            return self
        kept = (entry for entry in self.entries if isinstance(entry, str) or entry.real != folder)
        return replace(self, entries=[one if isinstance(one, str) else one.without(folder) for one in kept])

    def without_links_into(self, top: Path) -> "Folder":
        """Such a link would give images that are found anyway a second label."""

        def is_second_way(folder: Folder) -> bool:
            inside = folder.is_link and folder.real.is_relative_to(top)
            return inside and not any(map(is_litter, folder.real.relative_to(top).parts))

        kept = (entry for entry in self.entries if isinstance(entry, str) or not is_second_way(entry))
        return replace(self, entries=[one if isinstance(one, str) else one.without_links_into(top) for one in kept])


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in LITTER


def scan(path: Path) -> Folder:
    """Links are followed, but never to a folder above."""
    return _filled(Folder(path, path.resolve()), (path.absolute().parent.resolve(),))


def find_images(path: Path) -> list[str]:
    return list(scan(path).all_images())


def unused(tree: Folder, used: Collection[object]) -> list[str]:
    """All in the tree that is not among the `used` paths, in words."""

    def relative(path: str | Path) -> str:
        return as_text(os.path.relpath(path, tree.path))

    def images_of(folder: Folder) -> Iterator[str]:
        if not any(image in used for image in folder.all_images()):
            if count := sum(1 for _ in folder.all_images()):
                yield f"{relative(folder.path)}/ ({count:,})"
            return
        yield from (relative(image) for image in folder.images if image not in used)
        for subfolder in folder.folders:
            yield from images_of(subfolder)

    others = [path for folder in tree.walk() for path in folder.others if path not in used]
    files = [path for path in others if not path.is_dir()]
    kinds = Counter(as_text(path.suffix.lower()) or "with no extension" for path in files).most_common()
    hollow = (one for folder in tree.walk() for one in folder.subfolders if folder.folders and not one.entries)
    parts = {
        "images": list(images_of(tree)),
        "other files": list(map(relative, files)) if len(files) <= 5 else [f"{n:,} {kind}" for kind, n in kinds],
        "folders with no images": [relative(folder.path) for folder in hollow if not folder.others],
        "links to a folder above": [relative(path) for path in others if path.is_dir()],
    }
    return [f"{kind}: {some(items)}" for kind, items in parts.items() if items]


def _filled(folder: Folder, above: tuple[Path, ...]) -> Folder:
    above = (*above, folder.real)
    for entry in sorted(os.scandir(folder.path), key=lambda entry: entry.name):
        name = entry.name.lower()
        if is_litter(entry.name):
            continue
        is_link = entry.is_symlink()
        if Path(entry.path).is_dir() if is_link else entry.is_dir():
            real = Path(entry.path).resolve() if is_link else folder.real / entry.name
            if is_link and any(place.is_relative_to(real) for place in above):
                folder.others.append(Path(entry.path))
            else:
                folder.entries.append(_filled(Folder(Path(entry.path), real, is_link=is_link), above))
        elif name.endswith(EXTENSIONS) or (
            not name.endswith(SIDECARS) and Path(entry.path).is_file() and begins_as_an_image(entry.path)
        ):
            folder.entries.append(entry.path)
        else:
            folder.others.append(Path(entry.path))
    return folder
