"""From a table's paths or ids to files."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from icon_core.errors import some
from icon_pipeline.datasets.naming import split_of_path
from icon_pipeline.datasets.tables.sheet import NoManifest, Sheet
from icon_pipeline.datasets.tree import EXTENSIONS, find_images


def locate(sheet: Sheet, cells: Sequence[str], splits: Sequence[str], base: Path, top: Path) -> list[str]:
    """Paths are relative to `base`. Where most are not, they are looked for anywhere under `top`."""
    names = [os.path.normpath(cell.replace("\\", "/")).replace("\\", "/") for cell in cells]
    files = [_spelt_as_stored(base, name) for name in names]
    missing = [row for row, file in enumerate(files) if not _exists(file)]
    if 2 * len(missing) > len(files):
        index: dict[str, list[tuple[str, ...]]] = {}
        for image in find_images(top):
            parts = Path(image).relative_to(top).parts
            index.setdefault(_key(parts[-1]), []).append(parts)
        for row in missing:
            wanted = PurePosixPath(names[row]).parts or ("",)
            found = [parts for parts in index.get(_key(wanted[-1]), ()) if _ends_alike(parts, wanted)]
            found = [parts for parts in found if parts[-1] == wanted[-1]] or found
            if len(found) > 1:
                found = [parts for parts in found if split_of_path(parts[:-1]) == splits[row]] or found
            if len(found) > 1:
                both = some(("/".join(parts) for parts in found), 3)
                raise sheet.fault(row, f"{names[row]} could be any of {both}. Name their folder with --root")
            files[row] = str(top.joinpath(*found[0])) if found else files[row]
        if not any(map(_exists, files)):
            if re.search(r"upload/\d+/[0-9a-f]{8}-", names[0]):
                raise NoManifest(
                    f"The names in {sheet.path} have the prefix that Label Studio adds to uploads: {names[0]}. "
                    "Remove the prefixes, or name Label Studio's media/upload folder with --root."
                )
            raise NoManifest(
                f"None of the files in {sheet.path} exists: {names[0]} is nowhere under {top}, with any extension. "
                "--root names the images' folder."
            )
    first_use: dict[str, int] = {}
    for row, file in enumerate(files):
        if first_use.setdefault(file, row) != row:
            raise sheet.fault(row, f"{names[row]} is already listed on line {sheet.lines[first_use[file]]}")
    return files


def _exists(file: str) -> bool:
    return os.path.isfile(file)  # noqa: PTH113, since a cell that is too long for a path must not raise


def _spelt_as_stored(folder: Path, name: str) -> str:
    """macOS and other systems store the same accented name as different bytes."""
    spellings = () if name.isascii() else (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((file for spelling in spellings if _exists(file := str(folder / spelling))), str(folder / name))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _key(name: str) -> str:
    """Without its extension, or the leading zeros that a spreadsheet drops."""
    stem = _plain(name).rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else _plain(name)
    return stem.lstrip("0") if stem.isdecimal() else stem


def _ends_alike(found: Sequence[str], wanted: Sequence[str]) -> bool:
    """One's folders must be the end of the other's, so that a missing cat/1.jpg is never taken for dog/1.jpg."""
    folders = ([part for part in reversed(parts[:-1]) if part not in ("/", "..")] for parts in (found, wanted))
    return all(_plain(one) == _plain(other) for one, other in zip(*folders, strict=False))
