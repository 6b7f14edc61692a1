"""A path that leads nowhere. The command line asks before it imports PyTorch, and the library when it reads."""

from pathlib import Path

from icon_core.errors import IconError

REMEDIES = {"cache": " Make one with icon extract or icon import.", "run": " Make one with icon train."}


def absent(kind: str, path: Path) -> IconError:
    return IconError(f"There is no {kind} at {path}.{REMEDIES.get(kind, '')}")


def require_present(kind: str, *paths: Path | None) -> None:
    for path in paths:
        if path is not None and not path.exists():
            raise absent(kind, path)
