"""Features as a cache stores them: float16, a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chunk:
    table: str
    index: int
    features: NDArray[np.float16]  # NaN in the rows left out
    left_out: dict[int, str]  # position in the chunk → reason


def unstorable_rows(features: NDArray[Any]) -> dict[int, str]:
    """Row → why float16 cannot hold it, or no learner could use it."""
    peaks, half = np.abs(features).max(1).astype(np.float64), np.finfo(np.float16)
    faults = {
        "is too close to zero for float16; scale the features up": peaks < half.smallest_normal,
        "is all zeros": peaks == 0,
        f"has values beyond float16's {float(half.max):,.0f}; scale the features down": peaks > half.max,
        "holds infinity": np.isinf(peaks),
        "holds NaN": np.isnan(peaks),
    }
    return dict(sorted({int(row): fault for fault, rows in faults.items() for row in np.flatnonzero(rows)}.items()))


def begins_with_a_part(features: NDArray[Any], width: int) -> bool:
    """Whether the rows are joined ones whose first part has that width. It then has one length in all of them."""
    lengths = np.linalg.norm(features[~np.isnan(features[:, 0]), :width].astype(np.float32), axis=1)
    return width < features.shape[1] and np.allclose(lengths, lengths[:1], rtol=0.01)
