"""Careful file handling: atomic writes, locks, hashes, and text as people save it."""

import codecs
import glob
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from icon_core.errors import IconError

Json = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that becomes `path` once the block has succeeded."""
    if path.is_dir():
        raise IconError(f"{path} is a folder, and a file is to be written. Choose another path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.icon-partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_json(path: Path, content: object) -> None:
    write_file(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise IconError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise IconError(f"{path} is damaged: it holds no JSON object.")
    return content


def read_text(path: Path) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    if not path.is_file():
        raise IconError(f"There is no file at {path}.")
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = [] if b"\0" in raw else ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
        except UnicodeError:
            continue
    raise IconError(f"{path} is not a text file in a known encoding. Save it as UTF-8 text.")


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuses a second command on `path`. The system frees the lock when its holder dies."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise IconError(f"Another command is writing {path}. Wait for it, or choose another --out.") from None
    try:
        beside = path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.icon-partial")
        for leftover in (*beside, *path.glob(".*.icon-partial")):  # of a writer that was killed
            leftover.unlink()
        yield
    finally:
        lock.release()


def is_vacant(path: Path) -> bool:
    """Whether nothing would be lost by putting a folder at `path`."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def claim_folder(path: Path, purpose: str) -> None:
    """Makes a folder for results, or accepts one that was made for the same purpose."""
    marker = path / f".icon-{purpose}"
    if not is_vacant(path) and not marker.exists():
        raise IconError(f"{path} exists and does not hold an icon {purpose}. Choose another --out.")
    path.mkdir(parents=True, exist_ok=True)
    marker.touch()


def digest(*parts: NDArray[Any] | bytes | object) -> str:
    """A short SHA-256 of arrays, bytes and anything that JSON can hold."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind not in "OTU":
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, bytes):
            total.update(part)
        else:
            plain = part.tolist() if isinstance(part, np.ndarray) else part
            total.update(json.dumps(plain, sort_keys=True).encode())
    return total.hexdigest()[:32]


def check_version(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int):
        raise IconError(f"{path} is damaged: it has no format version.")
    if found > supported:
        raise IconError(f"{path} has format version {found}, and this icon reads up to {supported}. Upgrade icon.")


def differences(stored: Json, wanted: Json) -> list[str]:
    """Each setting that differs, as 'key: stored → wanted'."""
    found = []
    for key in sorted(stored.keys() | wanted.keys()):
        old, new = stored.get(key), json.loads(json.dumps(wanted.get(key)))
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{line}" for line in differences(old, new)]
        elif old != new:
            found.append(f"{key}: {old!r:.60} → {new!r:.60}")
    return found
