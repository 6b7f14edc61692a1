"""Files: written whole, by one command at a time and never over what is not ours, and read as people save them."""

import ast
import csv
import glob
import io
import json
import os
import re
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from icon_core.errors import IconError
from icon_pipeline.environment import explained

Json = dict[str, Any]

LFS_POINTER_HEAD = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer, and not the file itself: run git lfs pull in its repository"
SECONDS_FOR_A_REPLACEMENT = 5
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MOST_BYTES_KEPT = 2 * 10**9


def absent(kind: str, path: Path) -> IconError:
    remedies = {"cache": " Make one with icon extract or icon import.", "run": " Make one with icon train."}
    return IconError(f"There is no {kind} at {path}.{remedies.get(kind, '')}")


def require_present(kind: str, *paths: Path | None) -> None:
    for path in paths:
        if path is not None and not is_present(path):
            raise absent(kind, path)


def is_present(path: Path) -> bool:
    """A folder is missing for a moment while it is replaced. If its writer was killed just then, it is put back."""
    deadline = time.monotonic() + SECONDS_FOR_A_REPLACEMENT
    while not path.exists() and time.monotonic() < deadline:
        real = Path(os.path.realpath(path))
        if not real.with_name(f".{real.name}.icon-old").exists():
            break
        with suppress(IconError, OSError), sole_writer(path):
            continue
        time.sleep(0.01)
    return path.exists()


def refuse_pointer(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER_HEAD)) == LFS_POINTER_HEAD:
                raise IconError(f"{path} is {LFS_POINTER}.")


def as_text(name: str) -> str:
    """A file name that may hold bytes of any encoding, as valid Unicode."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def posix_path(path: str | Path, start: Path) -> str:
    """From `start`, as text with forward slashes, so that what Windows stores opens anywhere."""
    return as_text(os.path.relpath(path, start).replace(os.sep, "/"))


def relative_to(folder: Path, path: Path | None) -> str | None:
    with suppress(ValueError):  # another drive has no relative path
        return posix_path(path.resolve(), folder.resolve()) if path else None
    return None


def read_text(path: Path) -> str:
    """In UTF-8, Windows-1252 or, with its byte-order mark, UTF-16. Every line ending becomes \\n.

    Of a workbook it is the first sheet that has any cells, with tabs between them.
    """
    from bs4.dammit import UnicodeDammit

    if not path.is_file():
        raise absent("file", path)
    refuse_pointer(path)
    if path.suffix.lower() in WORKBOOKS:
        return _sheet_as_text(path)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise IconError(f"{path} is not a text file. Save it as UTF-8 text.")
    return io.StringIO(text, newline=None).read().rstrip("\x1a")


def _sheet_as_text(path: Path) -> str:
    from python_calamine import CalamineWorkbook

    with explained(f"read {path}", "Save it as CSV."), CalamineWorkbook.from_path(path) as book:
        sheets = (book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names)
        rows = next(filter(None, sheets), [])
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    for row in rows:
        # A sheet holds 15 digits of a number, so a longer one is shown as rounded.
        writer.writerow(f"{cell:.15G}" if isinstance(cell, float) else cell for cell in row)
    return text.getvalue()


def read_structure(path: Path) -> Any:
    """The lists and dicts in a file of JSON, Python or YAML. None for any other file."""
    import yaml

    text = re.sub(r"\A(\s*#.*\n)*\s*(\w+\s*=\s*(?=[\[({]))?", "", read_text(path))
    parsers: list[Callable[[str], Any]] = [json.loads, ast.literal_eval] if text.startswith(tuple("[({")) else []
    if path.suffix.lower() in (".yaml", ".yml") or text.startswith(("- ", "---\n", "names:")):
        parsers.append(partial(yaml.load, Loader=yaml.BaseLoader))  # to which no and 010 are text
    for parse in parsers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, yaml.YAMLError):
            if isinstance(found := parse(text), list | tuple | dict) and found:
                return found
    if path.suffix.lower() in (".json", ".yaml", ".yml", ".py") or re.match(r"""[\[{]\s*(\d+\s*:\s*)?["']""", text):
        raise IconError(f"{path} has no list or map that can be read. Check its brackets and quotes.")
    return None


def read_list(path: Path) -> list[str]:
    """Of texts: one on each line, or a list in JSON, Python or YAML."""
    if (found := read_structure(path)) is None:
        return read_lines(path)
    items = next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | int) for item in items):
        raise IconError(f"{path} must hold one list of texts.")
    return list(map(str, items))


def read_lines(path: Path) -> list[str]:
    """One item on each line, without the quotes and the empty cells that a spreadsheet puts around it."""
    lines = filter(None, (line.strip().rstrip(",;\t ") for line in read_text(path).split("\n")))
    return [line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', line) else line for line in lines]


def read_json(path: Path, called: Path | None = None) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise IconError(f"{called or path} is damaged: {error}.") from error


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
def naming(path: Path) -> Iterator[None]:
    """An error in writing an open file does not say which."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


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
    if old.exists():
        old.rename(hidden_beside(path, f"icon-read-{old.stat().st_ino}") if path.exists() else path)
    _delete_unread(path)


def _delete_unread(path: Path) -> None:
    """The folders that `path` has replaced, but for those that a `Pin` holds."""
    for old in path.parent.glob(f".{glob.escape(path.name)}.icon-read-*"):
        with suppress(BlockingIOError, FileNotFoundError):
            handle = _locked(old, exclusive=True)
            shutil.rmtree(old, ignore_errors=True)
            _unlock(handle)


def _locked(folder: Path, exclusive: bool) -> int | None:
    """A handle, where the system can open a folder."""
    if sys.platform == "win32":
        return None
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BlockingIOError:
        os.close(handle)
        raise
    except OSError:
        pass  # a file system without locks
    return handle


def _unlock(handle: int | None, replaced: Path | None = None) -> None:
    if handle is not None:
        os.close(handle)
    if replaced:
        _delete_unread(replaced)


class Pin:
    """Keeps a folder readable as it is now, even if another takes its place, for as long as the pin lives."""

    def __init__(self, path: Path) -> None:
        self.path = self.place = path
        while is_present(path) and path.is_dir():
            with suppress(FileNotFoundError):
                if (handle := _locked(path, exclusive=False)) is None:
                    return
                weakref.finalize(self, _unlock, handle, path.resolve())
                if os.path.samestat(status := os.fstat(handle), path.stat()):
                    ways = Path(f"/proc/self/fd/{handle}"), Path(f"/.vol/{status.st_dev}/{status.st_ino}")  # and macOS
                    self.place = next((way for way in ways if way.is_dir()), path)
                    return

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Pin, (self.path,)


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


def bytes_in(path: Path) -> int:
    """Of a file, or of the files in a folder."""
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def make_room_beside(newest: Path) -> None:
    """Deletes what was used longest ago, until the kept folder is within its bound."""
    with suppress(OSError):  # another command may be doing the same
        others = [path for path in newest.parent.glob("[!.]*") if path != newest]
        total = bytes_in(newest)
        for path in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            if (total := total + bytes_in(path)) > MOST_BYTES_KEPT:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
