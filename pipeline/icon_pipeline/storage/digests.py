"""Short names for content."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def digest(*parts: NDArray[Any] | bytes | object) -> str:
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


def key_of(content: NDArray[Any] | bytes) -> int:
    """A digest that fits an int64."""
    return int(digest(content)[:16], 16) - 2**63


def checksum(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def key_of_file(path: Path) -> int:
    """`key_of` its bytes, which are never all in memory."""
    return int(checksum(path)[:16], 16) - 2**63


def keys_of_rows(features: NDArray[Any]) -> NDArray[np.int64]:
    return np.array([key_of(row.tobytes()) for row in features], dtype=np.int64)


def positions_of(keys: NDArray[Any], among: NDArray[Any]) -> NDArray[np.int64]:
    """Where each key first stands, or -1."""
    first = {key: position for position, key in reversed(list(enumerate(among.tolist())))}
    return np.array([first.get(key, -1) for key in keys.tolist()], dtype=np.int64)
