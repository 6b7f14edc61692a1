"""Zip and tar archives, which are unpacked once and then read as folders."""

import contextlib
import glob
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.tree import is_litter
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.atomic import appearing_whole
from icon_pipeline.storage.digests import checksum, digest
from icon_pipeline.storage.ownership import sole_writer
from icon_pipeline.storage.pointers import refuse_pointer

UNPACKED = Path("data/unpacked")
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
SAYS_UTF_8 = 0x800  # among a zip member's flags


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def stem_of(path: Path) -> str:
    return path.stem.removesuffix(".tar")


def unpacked(archive: Path) -> Path:
    """The folder of its content, inside the one folder that archives are often wrapped in."""
    refuse_pointer(archive)
    own = f"{stem_of(archive)[:100]}-{digest(str(archive.resolve()))[:8]}"
    folder = (UNPACKED / f"{own}-{checksum(archive)[:12]}").absolute()
    with sole_writer(UNPACKED / own):
        if not folder.exists():
            note(f"Unpacking {archive.name} into {folder}, which you can delete afterwards.")
            for stale in UNPACKED.glob(f"{glob.escape(own)}-*"):
                shutil.rmtree(stale)
            with appearing_whole(folder) as scratch:
                scratch.mkdir(exist_ok=True)
                _unpack(archive, scratch)
    content = [path for path in folder.iterdir() if not is_litter(path.name)]
    is_wrapped = len(content) == 1 and content[0].is_dir() and any(path.is_dir() for path in content[0].iterdir())
    return content[0] if is_wrapped else folder


def _unpack(archive: Path, target: Path) -> None:
    """No member lands outside `target`."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for member in zipped.infolist():
                    member.filename = _name_of(member)
                _require_room(archive, target, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(target, zipped.infolist())
        else:
            with tarfile.open(archive) as tarred:
                _require_room(archive, target, sum(member.size for member in tarred))
                _untar(tarred, target.resolve())
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        cause = "it is damaged, or is neither zip nor tar" if isinstance(error, tarfile.ReadError) else error
        raise IconError(f"Cannot unpack {archive}: {cause}. Unpack it yourself, and name the folder.") from error


def _name_of(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & SAYS_UTF_8:
        with contextlib.suppress(UnicodeError):  # macOS writes UTF-8, and does not say so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")  # as PowerShell writes them


def _untar(tarred: tarfile.TarFile, target: Path) -> None:
    """Folders and files, and then links. `extractall` guards its target only from Python 3.11.4 on."""

    def inside(path: Path) -> Path:
        if not (real := Path(os.path.realpath(path))).is_relative_to(target):
            raise tarfile.TarError(f"{member.name} leads out of its folder")
        return real

    links = []
    for member in tarred:
        place = inside(target / member.name.lstrip("/"))
        (place if member.isdir() else place.parent).mkdir(parents=True, exist_ok=True)
        if member.issym() or member.islnk():
            links.append((member, place))
        elif member.isfile() and (content := tarred.extractfile(member)):
            with place.open("wb") as file:
                shutil.copyfileobj(content, file)
    for _ in range(2):  # a link may lead to a later one
        for member, place in links:
            source = inside((place.parent if member.issym() else target) / member.linkname)
            if source.is_file() and not os.path.lexists(place):
                shutil.copyfile(source, place)
            elif source.is_dir() and not os.path.lexists(place):
                with contextlib.suppress(OSError):  # ordinary Windows forbids it
                    place.symlink_to(os.path.relpath(source, place.parent), target_is_directory=True)
    if lost := [member.name for member, place in links if not place.exists()]:
        note(f"Warning: these links in the archive lead to nothing, and are passed over: {some(lost)}.")


def _require_room(archive: Path, target: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(target).free):
        raise IconError(f"{archive} unpacks to {size / 1e9:,.1f} GB, and {UNPACKED} has {free / 1e9:,.1f} GB free.")
