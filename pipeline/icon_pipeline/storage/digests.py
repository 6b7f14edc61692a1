"""Short names for content."""

import hashlib
import json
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
