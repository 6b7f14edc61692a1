"""The folder for what takes long to work out and can be deleted at any time."""

import os
from pathlib import Path


def kept_path(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "icon" / name
