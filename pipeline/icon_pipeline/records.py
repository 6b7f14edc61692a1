"""Typed records that are frozen and checked: options, the headers of files, and results."""

from collections.abc import Callable, Mapping, Set
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from icon_core.errors import IconError, unknown

ConfigValues = dict[str, Any]
"""Flat config keys. Which there are depends on the method."""

Checked = TypeVar("Checked", bound=BaseModel)


class Frozen(BaseModel):
    """Its fields' names are keys in stored files and in the output of `--json`, so a rename needs a migration."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def among(cls, content: Mapping[str, Any]) -> Self:
        """From a file's header, which holds other keys too."""
        return cls(**{key: content[key] for key in cls.model_fields if key in content})

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def differences(self, wanted: Self) -> list[str]:
        return differences(self.as_json(), wanted.as_json())


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], ignored: Set[str] = frozenset()) -> list[str]:
    """Each value that differs, as 'key: stored → wanted'. A key is `ignored` at any depth."""
    found = []
    for key in sorted((stored.keys() | wanted.keys()) - ignored):
        old = stored.get(key)
        new = wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{line}" for line in differences(old, new, ignored)]
        elif old != new:
            found.append(f"{key}: {old!r:.60} → {new!r:.60}")
    return found


def validated(
    defaults: Checked, changes: Mapping[str, Any], noun: str = "config key", spell: Callable[[str], str] = str
) -> Checked:
    """`defaults` with `changes`, or a short message for the first fault. `spell` names a field as the user does."""
    kind = type(defaults)
    if strangers := sorted(changes.keys() - kind.model_fields.keys()):
        raise unknown(noun, strangers[0], kind.model_fields)
    try:
        return kind(**(defaults.model_dump(exclude_unset=True) | dict(changes)))
    except ValidationError as error:
        fault = error.errors()[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), IconError):  # of a file that a value names
            raise cause from None
        problem = fault["msg"].removeprefix("Value error, ").rstrip(".")
        where = f"{spell(str(fault['loc'][0]))} = {fault['input']!r}" if fault["loc"] else "settings"
        raise IconError(f"Bad {where}: {problem}.") from None
