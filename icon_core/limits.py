"""Sizes past which input is refused before anything large is allocated."""

from icon_core.errors import IconError

LIMITS = {
    "classes": 50_000,
    "dimensions": 8_192,
    "rows": 50_000_000,
    "pixels": 150_000_000,
    "pixels a side": 2_048,
}


def check_limit(unit: str, count: int, subject: str) -> None:
    if count > LIMITS[unit]:
        raise IconError(f"{subject} has {count:,} {unit}; the limit is {LIMITS[unit]:,}.")
