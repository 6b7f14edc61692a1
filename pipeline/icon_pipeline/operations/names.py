"""When two class names are one, and when they only look it."""

import shlex
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from icon_pipeline.datasets.naming import plainly
from icon_pipeline.environment.terminal import note


def canonical(name: str) -> str:
    """macOS and other systems spell one accented name with different code points."""
    return unicodedata.normalize("NFC", name)


def places_of(names: Iterable[str]) -> dict[str, int]:
    return {canonical(name): place for place, name in enumerate(names)}


def warn_of_lookalikes(known: Iterable[str], new: Iterable[str], model: Path) -> None:
    seen = {plainly(name): name for name in known}
    for name in new:
        if (other := seen.setdefault(plainly(name), name)) != name:
            command = shlex.join(["icon", "edit", str(model), f"--rename={name}={other}", "--out", str(model)])
            note(f"Warning: {name!r} is a new class beside {other!r}. If they are one, join them: {command}")
