"""The one exception for problems that a user can fix, helpers to word it, and the limits of the input."""

import difflib
from collections.abc import Iterable

LIMITS = {
    "classes": 50_000,
    "dimensions": 8_192,
    "rows": 50_000_000,
    "pixels": 150_000_000,
    "pixels a side": 2_048,
}


class IconError(ValueError):
    """Bad input or a damaged file: a `ValueError` whose message names the cause and the remedy.

    A failing disk or a missing permission stays the `OSError` that it is.

    Example:
        >>> from icon_pipeline import open_cache
        >>> try:
        ...     open_cache("nothing.zarr")
        ... except IconError as error:
        ...     print(error)
        There is no cache at nothing.zarr. Make one with icon extract or icon import.
    """


class Diverged(IconError):
    """Training gave values that are not numbers."""


class HeldBack(IconError):
    """A batch that fails a check, which the user may overrule."""


class Overlap(IconError):
    """Of two models, that cannot be taken out exactly."""


def unknown(kind: str, name: str, known: Iterable[str]) -> IconError:
    """An error for a misspelt name that offers the nearest known one."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return IconError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    return IconError(f"Unknown {kind} {name!r}. Choose from: {some(choices, 30)}.")


def some(items: Iterable[object], limit: int = 5) -> str:
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def plural(count: int, noun: str, verbs: str = "") -> str:
    """As "1 class" and "1,000 classes". `verbs`, such as "is/are", follow in the form that fits."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending} {verbs.split('/')[0 if count == 1 else -1]}".rstrip()


def check_limit(unit: str, count: int, subject: str) -> None:
    if count > LIMITS[unit]:
        raise IconError(f"{subject} has {count:,} {unit}; the limit is {LIMITS[unit]:,}.")
