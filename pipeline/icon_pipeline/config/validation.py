"""Pydantic's checks, with a short message for the first fault."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from icon_core.errors import IconError, unknown

Checked = TypeVar("Checked", bound=BaseModel)


def validated(
    defaults: Checked, changes: Mapping[str, Any], noun: str = "config key", spell: Callable[[str], str] = str
) -> Checked:
    """`defaults` with `changes`. `spell` gives a field's name as the user writes it."""
    kind = type(defaults)
    if strangers := sorted(changes.keys() - kind.model_fields.keys()):
        raise unknown(noun, strangers[0], kind.model_fields)
    try:
        return kind(**(defaults.model_dump() | dict(changes)))
    except ValidationError as error:
        fault = error.errors()[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), IconError):  # of a file that a value names
            raise cause from None
        problem = fault["msg"].removeprefix("Value error, ").rstrip(".")
        where = f"{spell(str(fault['loc'][0]))} = {fault['input']!r}" if fault["loc"] else "settings"
        raise IconError(f"Bad {where}: {problem}.") from None
