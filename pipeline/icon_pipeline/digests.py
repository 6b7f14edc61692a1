"""Short names for content."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def digest(*parts: object) -> str:
    """A short SHA-256 of arrays, bytes and anything that JSON can hold."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind not in "OTU":
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, bytes):
            total.update(part)
        else:
            plain = part.tolist() if isinstance(part, np.ndarray) else part
            total.update(json.dumps(plain, sort_keys=True).encode())
    return total.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_int64(hexadecimal: str) -> int:
    """The form in which images' digests are stored."""
    return int(hexadecimal[:16], 16) - 2**63


def row_digests(features: NDArray[Any]) -> NDArray[np.int64]:
    return np.array([as_int64(digest(row.tobytes())) for row in features], dtype=np.int64)


def positions_of(keys: Iterable[Any], among: Iterable[Any]) -> NDArray[np.int64]:
    """Where each key first stands, or -1."""
    first = {key: position for position, key in reversed(list(enumerate(among)))}
    return np.array([first.get(key, -1) for key in keys], dtype=np.int64)


def batch_digest(features: NDArray[Any], labels: list[str]) -> str:
    """By which a model knows a batch whose images have no digests."""
    return digest(features, labels)
