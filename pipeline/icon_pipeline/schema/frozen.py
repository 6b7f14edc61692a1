"""What all typed records share."""

from collections.abc import Mapping, Set
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Its fields' names are keys in stored files and in the output of `--json`, so they are never renamed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def among(cls, content: Mapping[str, Any]) -> Self:
        """From a file's header, which holds other keys too."""
        return cls(**{key: content[key] for key in cls.model_fields})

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
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{line}" for line in differences(old, new, ignored)]
        elif old != new:
            found.append(f"{key}: {old!r:.60} → {new!r:.60}")
    return found
