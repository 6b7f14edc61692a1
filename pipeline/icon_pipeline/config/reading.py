"""The flags that choose between two readings of a dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from icon_core.errors import IconError, unknown

LAYOUTS = ("auto", "top", "leaves", "tables")
ROLES = ("path", "label", "split", "task", "group")


@dataclass(frozen=True)
class ReadingChoices:
    layout: str = "auto"
    columns: Mapping[str, str] = field(default_factory=dict)  # from a role to a column's name, or to none
    domains: bool = False
    class_names: Path | None = None
    pile: Path | None = None  # a folder of unlabelled images, with its links resolved. Inside a dataset it is no class

    @classmethod
    def of(cls, layout: str, columns: Iterable[str], class_names: Path | None, domains: bool = False) -> Self:
        if layout not in LAYOUTS:
            raise unknown("layout", layout, LAYOUTS)
        pairs = [text.partition("=") for text in columns]
        for role, _, name in pairs:
            if role not in ROLES or not name:
                raise IconError(f"--column takes ROLE=NAME, such as label=species. The roles are {', '.join(ROLES)}.")
        return cls(layout, {role: name for role, _, name in pairs}, domains, class_names)
