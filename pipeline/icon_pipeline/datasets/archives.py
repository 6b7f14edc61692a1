"""Zip and tar archives, which are unpacked once and then read as folders."""

import glob
import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.datasets.tree import is_litter
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.atomic import appearing_whole
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.ownership import sole_writer

UNPACKED = Path("data/unpacked")
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def stem_of(path: Path) -> str:
    return path.stem.removesuffix(".tar")


def unpacked(archive: Path) -> Path:
    """The folder of its content, inside the one folder that archives are often wrapped in."""
    status, own = archive.stat(), f"{stem_of(archive)[:100]}-{digest(str(archive.resolve()))[:8]}"
    folder = (UNPACKED / f"{own}-{digest(status.st_size, status.st_mtime_ns)[:8]}").absolute()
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
                    member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                _require_room(archive, target, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(target, zipped.infolist())
        else:
            with tarfile.open(archive) as tarred:
                _require_room(archive, target, sum(member.size for member in tarred))
                tarred.extractall(target, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        cause = "it is damaged, or is neither zip nor tar" if isinstance(error, tarfile.ReadError) else error
        raise IconError(f"Cannot unpack {archive}: {cause}. Unpack it yourself, and name the folder.") from error


def _require_room(archive: Path, target: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(target).free):
        raise IconError(f"{archive} unpacks to {size / 1e9:,.1f} GB, and {UNPACKED} has {free / 1e9:,.1f} GB free.")
