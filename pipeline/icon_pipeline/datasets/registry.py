"""How a kind of dataset makes itself known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets.base import ImageDataset


@dataclass(frozen=True)
class DatasetRequest:
    name: str  # as given to `--dataset`
    root: Path | None  # absolute
    class_list: str
    test_share: float  # this and the seed apply only to data that comes without a test split
    seed: int
    choices: ReadingChoices

    @property
    def path(self) -> Path:
        return Path(self.name).absolute()


Read = Callable[[DatasetRequest], ImageDataset]


@dataclass(frozen=True)
class Reader:
    description: str
    claims: Callable[[str], bool]
    read: Read


NAMED: list[Reader] = []
LAYOUTS: list[Reader] = []


def register_dataset(name: str, yields_to_path: bool = False) -> Callable[[Read], Read]:
    """For `--dataset NAME`. With `yields_to_path`, a file or folder of that name is read instead."""
    return _adding_to(NAMED, name, lambda given: given == name and not (yields_to_path and Path(given).exists()))


def register_layout(description: str, claims: Callable[[Path], bool]) -> Callable[[Read], Read]:
    """For `--dataset PATH`."""
    return _adding_to(LAYOUTS, description, lambda given: claims(Path(given)))


def _adding_to(readers: list[Reader], description: str, claims: Callable[[str], bool]) -> Callable[[Read], Read]:
    def decorate(read: Read) -> Read:
        readers.append(Reader(description, claims, read))
        return read

    return decorate
