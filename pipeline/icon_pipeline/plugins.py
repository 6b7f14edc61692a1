"""Users' own methods."""

import runpy
from collections.abc import Iterable
from pathlib import Path

from icon_core.errors import IconError

LOADED: list[Path] = []  # so that worker processes can load the same ones


def load_plugins(paths: Iterable[Path]) -> None:
    """Runs Python files that the user names. A stored run or model never names code to run."""
    for path in paths:
        if not path.is_file():
            raise IconError(f"There is no plugin file at {path}.")
        runpy.run_path(str(path), run_name=path.stem)
        if path.absolute() not in LOADED:
            LOADED.append(path.absolute())
