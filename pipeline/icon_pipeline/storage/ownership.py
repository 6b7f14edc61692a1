"""Who may write where: one command at a time, and never over what is not ours."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from icon_core.errors import IconError
from icon_pipeline.storage.atomic import resolved


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuses a second command on `path`. The system frees the lock when its holder dies."""
    path = resolved(path)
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
        with suppress(OSError):  # while it is held: whoever has opened it meanwhile sees that it is gone, and retries
            Path(lock.lock_file).unlink()
        lock.release()


def is_vacant(path: Path) -> bool:
    """Whether nothing would be lost by putting a folder at `path`."""
    return not resolved(path).exists() or (path.is_dir() and not any(path.iterdir()))


def claim_folder(path: Path, purpose: str) -> None:
    """Makes a folder for results, or accepts one that was made for the same purpose."""
    marker = path / f".icon-{purpose}"
    if not is_vacant(path) and not marker.exists():
        raise IconError(f"{path} exists and does not hold an icon {purpose}. Choose another --out.")
    path.mkdir(parents=True, exist_ok=True)
    marker.touch()
