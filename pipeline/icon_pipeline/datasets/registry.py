"""How a kind of dataset makes itself known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets.base import ImageDataset


@dataclass(frozen=True)
class DatasetRequest:
    name: str  # as given to `--dataset`
    path: Path  # that name as an absolute path, or where its archive was unpacked
    root: Path | None  # absolute
    class_list: str
    test_share: float  # this and the seed apply only to data that comes without a test split
    seed: int
    choices: ReadingChoices


Read = Callable[[DatasetRequest], ImageDataset]


@dataclass(frozen=True)
class Reader:
    description: str
    claims: Callable[[str], bool]
    read: Read


NAMED: list[Reader] = []
LAYOUTS: list[Reader] = []
CATCH_ALLS: list[Reader] = []


def register_dataset(name: str, yields_to_path: bool = False) -> Callable[[Read], Read]:
    """For `--dataset NAME`. With `yields_to_path`, a file or folder of that name is read instead."""
    return _adding_to(NAMED, name, lambda given: given == name and not (yields_to_path and Path(given).exists()))


def register_layout(
    description: str, claims: Callable[[Path], bool], catch_all: bool = False
) -> Callable[[Read], Read]:
    """For `--dataset PATH`. One that claims every folder or every file is asked last."""
    return _adding_to(CATCH_ALLS if catch_all else LAYOUTS, description, lambda given: claims(Path(given)))


def reader_for(name: str) -> Reader:
    known = [*NAMED, *LAYOUTS, *CATCH_ALLS]
    if reader := next((reader for reader in known if reader.claims(name)), None):
        return reader
    raise IconError(f"No dataset {name!r}. Give one of: {', '.join(reader.description for reader in known)}.")


def _adding_to(readers: list[Reader], description: str, claims: Callable[[str], bool]) -> Callable[[Read], Read]:
    def decorate(read: Read) -> Read:
        readers.append(Reader(description, claims, read))
        return read

    return decorate
