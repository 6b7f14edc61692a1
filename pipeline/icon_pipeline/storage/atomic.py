"""Files and folders that appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icon_core.errors import IconError


def resolved(path: Path) -> Path:
    """Where an output really goes, with all links followed."""
    if (url := re.match(r"([a-z][a-z0-9+]+):[/\\]", str(path))) and not Path(url[0]).exists():
        raise IconError(f"icon writes only to local paths, and not to {url[1]}:// addresses. Copy the result there.")
    real = Path(os.path.realpath(path))
    if any(place.is_symlink() for place in (real, *real.parents)):
        raise IconError(f"{path} is a link that leads back to itself. Remove it, or choose another --out.")
    return real


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that becomes `path` once the block has succeeded."""
    if path.is_dir():
        raise IconError(f"{path} is a folder, and a file is to be written. Choose another path.")
    given, path = path, resolved(path)  # so that a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.icon-partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(given)) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextmanager
def appearing_whole(path: Path, replaces: bool = False) -> Iterator[Path]:
    """Yields a scratch path, and the folder that the block makes there then becomes `path`.

    One that it `replaces` is moved aside first. After a kill between the two renames, see `put_back`.
    """
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.icon-new")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
        if replaces:
            shutil.copymode(path, scratch)
            path.rename(_aside(path))
        elif path.exists():
            path.rmdir()
        scratch.rename(path)
    finally:
        put_back(path)
        shutil.rmtree(scratch, ignore_errors=True)


def put_back(path: Path) -> None:
    """Ends a replacement: the old folder returns if no new one arrived, and otherwise goes."""
    path = path.resolve()
    if _aside(path).exists() and not path.exists():
        _aside(path).rename(path)
    shutil.rmtree(_aside(path), ignore_errors=True)


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.icon-old")
