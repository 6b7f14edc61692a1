"""From the classes that the user lists to a cache's labels."""

import re
from collections.abc import Iterable

from icon_core.errors import IconError, unknown


def find_classes(wanted: Iterable[str], names: list[str]) -> list[int]:
    """Each item is a name, a position, or a range such as 0-49. Where names are numbers, numbers mean names."""
    index = {name: label for label, name in enumerate(names)}
    if not all(name.removeprefix("-").isdecimal() for name in names):
        index = {str(label): label for label in range(len(names))} | index
    labels: dict[int, None] = {}
    for item in wanted:
        span = None if item in index else re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)
        if span and int(span[1]) > int(span[2]):
            raise IconError(f"The class range {item} runs backwards.")
        for name in map(str, range(int(span[1]), int(span[2]) + 1)) if span else [item]:
            if name not in index:
                raise unknown("class", name, names)
            if index[name] in labels:
                raise IconError(f"The class {names[index[name]]!r} is listed twice.")
            labels[index[name]] = None
    return list(labels)
