"""The small text files that a Git clone has in the place of large ones, until Git LFS fetches those."""

from pathlib import Path

from icon_core.errors import IconError

POINTER_HEAD = b"version https://git-lfs"
POINTER = "a Git LFS pointer, and not the file itself: run git lfs pull in its repository"


def refuse_pointer(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(POINTER_HEAD)) == POINTER_HEAD:
                raise IconError(f"{path} is {POINTER}.")
