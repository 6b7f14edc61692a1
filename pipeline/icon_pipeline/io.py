"""Files: written whole, by one command at a time and never over what is not ours, and read as people save them."""

import glob
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from icon_core.errors import IconError

Json = dict[str, Any]

LFS_POINTER_HEAD = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer, and not the file itself: run git lfs pull in its repository"
MOST_BYTES_KEPT = 2 * 10**9


def absent(kind: str, path: Path) -> IconError:
    remedies = {"cache": " Make one with icon extract or icon import.", "run": " Make one with icon train."}
    return IconError(f"There is no {kind} at {path}.{remedies.get(kind, '')}")


def require_present(kind: str, *paths: Path | None) -> None:
    for path in paths:
        if path is not None and not path.exists():
            raise absent(kind, path)


def refuse_pointer(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER_HEAD)) == LFS_POINTER_HEAD:
                raise IconError(f"{path} is {LFS_POINTER}.")


def as_text(name: str) -> str:
    """A file name that may hold bytes of any encoding, as valid Unicode."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def relative_to(folder: Path, path: Path | None) -> str | None:
    with suppress(ValueError):  # another drive has no relative path
        return as_text(os.path.relpath(path.resolve(), folder.resolve())) if path else None
    return None


def read_text(path: Path) -> str:
    """In UTF-8, Windows-1252 or, with its byte-order mark, UTF-16. Every line ending becomes \\n."""
    from bs4.dammit import UnicodeDammit

    if not path.is_file():
        raise absent("file", path)
    refuse_pointer(path)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise IconError(f"{path} is not a text file. Save it as UTF-8 text.")
    return io.StringIO(text, newline=None).read().rstrip("\x1a")


def read_lines(path: Path) -> list[str]:
    """One item on each line, without the quotes and the empty cells that a spreadsheet puts around it."""
    lines = filter(None, (line.strip().rstrip(",;\t ") for line in read_text(path).split("\n")))
    return [line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', line) else line for line in lines]


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise IconError(f"{path} is damaged: {error}.") from error


def write_json(path: Path, content: object) -> None:
    write_file(path, json.dumps(content, indent=1) + "\n")


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def resolved(path: Path) -> Path:
    if (url := re.match(r"([a-z][a-z0-9+]+):[/\\]", str(path))) and not Path(url[0]).exists():
        raise IconError(f"icon writes only to local paths, and not to {url[1]}:// addresses. Copy the result there.")
    real = Path(os.path.realpath(path))
    if any(place.is_symlink() for place in (real, *real.parents)):
        raise IconError(f"{path} is a link that leads back to itself. Remove it, or choose another --out.")
    return real


def hidden_beside(path: Path, ending: str) -> Path:
    """Beside what a link leads to, so that the link stays one."""
    path = resolved(path)
    return path.with_name(f".{path.name}.{ending}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that becomes `path` once the block has succeeded."""
    if path.is_dir():
        raise IconError(f"{path} is a folder, and a file is to be written. Choose another path.")
    scratch = hidden_beside(path, f"{os.getpid()}.icon-partial")
    scratch.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(resolved(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if scratch.exists():
            scratch.unlink()


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` once the block has succeeded."""
    scratch = hidden_beside(path, "icon-new")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        replace_folder(path, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def replace_folder(path: Path, new: Path) -> None:
    """It takes two renames. After a kill between them, the next `sole_writer` puts the old folder back."""
    path = resolved(path)
    try:
        if path.exists():
            shutil.copymode(path, new)
            path.rename(hidden_beside(path, "icon-old"))
        new.rename(path)
    finally:
        _end_replacement(path)


def _end_replacement(path: Path) -> None:
    old = hidden_beside(path, "icon-old")
    if old.exists() and not path.exists():
        old.rename(path)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuses a second command on `path`, and clears up after a killed one. The system frees a dead one's lock."""
    path = resolved(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(hidden_beside(path, "lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise IconError(f"Another command is writing {path}. Wait for it, or choose another --out.") from None
    try:
        _end_replacement(path)
        beside = path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.icon-partial")
        for leftover in (*beside, *path.glob(".*.icon-partial")):
            leftover.unlink()
        yield
    finally:
        with suppress(OSError):  # while it is held: whoever has opened it meanwhile sees that it is gone, and retries
            Path(lock.lock_file).unlink()
        lock.release()


def is_vacant(path: Path) -> bool:
    """Whether nothing would be lost by putting a folder at `path`."""
    return not resolved(path).exists() or (path.is_dir() and not any(path.iterdir()))


@contextmanager
def results_folder(path: Path, purpose: str) -> Iterator[None]:
    """Makes a folder to write in, or accepts one that was made for the same purpose."""
    marker = path / f".icon-{purpose}"
    with sole_writer(path):
        if not is_vacant(path) and not marker.exists():
            raise IconError(f"{path} exists and does not hold an icon {purpose}. Choose another --out.")
        path.mkdir(exist_ok=True)
        marker.touch()
        yield


def kept_path(name: str) -> Path:
    """In the folder for what takes long to work out and can be deleted at any time. It is marked as just used."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "icon" / name
    with suppress(OSError):
        os.utime(path)
    return path


def make_room_beside(newest: Path) -> None:
    """Deletes the kept files that were used longest ago, until their folder is within its bound."""
    with suppress(OSError):  # another command may be doing the same
        others = [path for path in newest.parent.glob("[!.]*") if path != newest and path.is_file()]
        total = newest.stat().st_size
        for path in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            if (total := total + path.stat().st_size) > MOST_BYTES_KEPT:
                path.unlink()
