"""The folder for what takes long to work out and can be deleted at any time."""

import contextlib
import os
from pathlib import Path

MOST_BYTES = 2 * 10**9


def kept_path(name: str) -> Path:
    """The file is marked as just used."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "icon" / name
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def make_room_beside(newest: Path) -> None:
    """Deletes the files that were used longest ago, until the folder is within its bound."""
    with contextlib.suppress(OSError):  # another command may be doing the same
        others = [path for path in newest.parent.glob("[!.]*") if path != newest and path.is_file()]
        total = newest.stat().st_size
        for path in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            if (total := total + path.stat().st_size) > MOST_BYTES:
                path.unlink()
