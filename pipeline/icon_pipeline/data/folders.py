"""What is in a folder or an archive, at any depth, and which of its folders name the classes."""

import glob
import os
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from backports import tarfile  # whose filter Python's own has only from 3.11.4 on

from icon_core.errors import IconError, some
from icon_pipeline.data.images import is_an_image
from icon_pipeline.data.labels import canonical
from icon_pipeline.data.table import ImageTable, Origin
from icon_pipeline.digests import digest, file_digest
from icon_pipeline.environment import explained, log
from icon_pipeline.io import appearing_whole, as_text, posix_path, refuse_pointer, sole_writer

# JPEG XL is listed so that it is reported as unreadable.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl", ".dcm", ".dicom"),
)
# These begin as images do, and hold a thumbnail or a copy of one.
SIDECARS = (".cr2", ".nef", ".arw", ".dng", ".orf", ".rw2", ".pef", ".srw", ".thm", ".bak", "~", ".part", "_original")
LITTER = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__", "lost+found"),
    *("Thumbs.db", "desktop.ini"),
}
FEWEST_CLASSES_OF_DOMAINS = 3
MASK = re.compile(r"(?:mask[-_](.+))|(.+?)[-_. ](?:mask|seg|segmentation|gt)(?:[-_]?\d+)?", re.I)
MASK_FOLDERS = ("mask", "masks")
UNPACKED = Path("data/unpacked")
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
SAYS_UTF_8 = 0x800  # among a zip member's flags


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

    def without(self, is_dropped: Callable[["Folder"], bool]) -> "Folder":
        kept = (entry for entry in self.entries if isinstance(entry, str) or not is_dropped(entry))
        return replace(self, entries=[one if isinstance(one, str) else one.without(is_dropped) for one in kept])

    def without_masks(self) -> "Folder":
        """Without x_mask.png beside x.png, and without masks/ beside images/."""
        stems = {Path(image).stem for image in self.images}
        has_images = any(one.name.lower() in ("image", "images", "img", "imgs") for one in self.folders)

        def is_mask(entry: "str | Folder") -> bool:
            if isinstance(entry, Folder):
                return has_images and entry.name.lower() in MASK_FOLDERS
            return bool((match := MASK.fullmatch(Path(entry).stem)) and stems & set(match.groups()))

        kept = (entry for entry in self.entries if not is_mask(entry))
        return replace(self, entries=[one if isinstance(one, str) else one.without_masks() for one in kept])

    def has_link(self, link: "Folder") -> bool:
        """Whether it leads back inside, and would give images that are found anyway a second label."""
        is_inside = link.is_link and link.real.is_relative_to(self.real)
        return is_inside and not any(map(is_litter, link.real.relative_to(self.real).parts))


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in LITTER


def scan(path: Path) -> Folder:
    """Links are followed, but never to a folder above."""
    return _filled(Folder(path, path.resolve()), (path.absolute().parent.resolve(),))


def find_images(path: Path) -> list[str]:
    return list(scan(path).all_images())


class PathIndex:
    """Finds files by the ends of their paths, as a table from another machine has them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_name: dict[str, list[list[str]]] = {}
        for parts in (path.split("/") for path in dict.fromkeys(paths)):
            self._by_name.setdefault(self._key(parts[-1]), []).append(parts)

    def find(self, path: str) -> list[str]:
        """One's folders must be the end of the other's, so that a missing cat/1.jpg is never taken for dog/1.jpg."""
        wanted = path.replace("\\", "/").split("/")
        alike = self._by_name.get(self._key(wanted[-1]), ())
        found = [one for one in alike if all(map(str.__eq__, self._folders(one), self._folders(wanted)))]
        return list(map("/".join, [parts for parts in found if parts[-1] == wanted[-1]] or found))

    @staticmethod
    def _key(name: str) -> str:
        """Without its extension, or the leading zeros that a spreadsheet drops."""
        stem = canonical(name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name).casefold()
        return stem.lstrip("0") if stem.isdecimal() else stem

    @staticmethod
    def _folders(parts: list[str]) -> Iterator[str]:
        return (canonical(part).casefold() for part in reversed(parts[:-1]) if part not in ("", ".", ".."))


def unused(tree: Folder, used: Collection[object]) -> list[str]:
    """All in the tree that is not among the `used` paths, in words."""

    def relative(path: str | Path) -> str:
        return posix_path(path, tree.path)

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
        elif name.endswith(EXTENSIONS) or (not name.endswith(SIDECARS) and is_an_image(entry.path)):
            folder.entries.append(entry.path)
        else:
            folder.others.append(Path(entry.path))
    return folder


def by_top_folders(folder: Folder, top: Path, split: str) -> ImageTable:
    named = ((child.name, child.all_images()) for child in folder.folders)
    return table_of_folders("a folder for each class", named, top, split)


def by_leaves(folder: Folder, top: Path, split: str) -> ImageTable:
    """Leaves of one name are one class where every group has the same ones, and otherwise keep their paths."""
    leaves = _leaves(folder)
    names = [leaf.name for leaf in leaves]
    merges = bool(_shared_names(folder))
    named = []
    for leaf in leaves:
        keeps_its_path = not merges and names.count(leaf.name) > 1
        named.append((leaf.path.relative_to(folder.path).as_posix() if keeps_its_path else leaf.name, leaf.images))
    return table_of_folders("the innermost folders are the classes", sorted(named), top, split)


def table_of_folders(layout: str, named: Iterable[tuple[str, Iterable[str]]], top: Path, split: str) -> ImageTable:
    files: dict[str, list[str]] = {}
    for name, images in named:
        files.setdefault(as_text(canonical(name)), []).extend(images)
    paths = [path for found in files.values() for path in found]
    prefix = len(str(top / "x")) - 1
    ids = [as_text(path[prefix:].replace(os.sep, "/")) for path in paths]
    labels = [name for name, found in files.items() for _ in found]
    return ImageTable.of(paths, Origin(layout), ids=ids, labels=labels, splits=split)


def is_plain(folder: Folder) -> bool:
    """Whether it has several folders, and none of those has classes of its own."""
    return len(folder.folders) > 1 and not _nested(folder)


def other_readings(folder: Folder) -> list[str]:
    """Warnings about taking the top folders for the classes. Where that is most likely wrong, it is refused."""
    tops = folder.folders
    nested = _nested(folder)
    if not nested:
        return []
    names = some(top.name for top in tops)
    inner = some(dict.fromkeys(leaf.name for leaf in _leaves(folder)))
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
        is_numbered = any(map(str.isdecimal, "".join(shared)))  # as the days, cameras or clips of one class are
        if len(shared) >= max(len(tops), FEWEST_CLASSES_OF_DOMAINS) and not is_numbered:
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


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def stem_of(path: Path) -> str:
    return as_text(path.stem.removesuffix(".tar"))


def unpacked(archive: Path) -> Path:
    """The folder of its content, inside the one folder that archives are often wrapped in."""
    refuse_pointer(archive)
    own = f"{stem_of(archive)[:100]}-{digest(str(archive.resolve()))[:8]}"
    folder = (UNPACKED / f"{own}-{file_digest(archive)[:12]}").absolute()
    with sole_writer(UNPACKED / own):
        if not folder.exists():
            log.info(f"Unpacking {archive.name} into {folder}, which you can delete afterwards.")
            for stale in UNPACKED.glob(f"{glob.escape(own)}-*"):
                shutil.rmtree(stale)
            remedy = "If it is whole, and zip or tar, unpack it yourself and name the folder."
            with appearing_whole(folder) as scratch, explained(f"unpack {archive}", remedy):
                _unpack(archive, scratch)
    content = [path for path in folder.iterdir() if not is_litter(path.name)]
    is_wrapped = len(content) == 1 and content[0].is_dir() and any(path.is_dir() for path in content[0].iterdir())
    return content[0] if is_wrapped else folder


def _unpack(archive: Path, target: Path) -> None:
    if archive.suffix.lower() != ".zip":
        with tarfile.open(archive) as tarred:
            tarred.extractall(target, filter="data")
        return
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.flag_bits & SAYS_UTF_8:
                with suppress(UnicodeError):  # macOS writes UTF-8, and does not say so
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
        zipped.extractall(target, zipped.infolist())
