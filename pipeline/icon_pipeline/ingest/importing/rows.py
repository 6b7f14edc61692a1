"""Which of a file's rows go into each split of a cache, and reading them a chunk at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.cache.reader import PILE, SPLITS
from icon_pipeline.ingest.importing.files import FeatureFile
from icon_pipeline.schema.chunks import Chunk, unstorable_rows

CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Selection:
    """For some of the file's splits in turn, which rows."""

    chosen: Mapping[str, NDArray[np.bool_]]

    @property
    def ids(self) -> list[str]:
        return [f"{own}/{row}" for own, chosen in self.chosen.items() for row in np.flatnonzero(chosen)]

    def chunks(self, arrays: FeatureFile, name: str, skip_bad_rows: bool) -> Iterator[Chunk]:
        waiting, reasons, index = list[NDArray[np.float16]](), list[str](), 0
        blocks = (block for own in self.chosen for block in self._blocks(arrays, own, skip_bad_rows))
        while (block := next(blocks, None)) or reasons:
            if block:
                waiting, reasons = [*waiting, block[0]], reasons + block[1]
            if len(reasons) >= CHUNK_ROWS or not block:
                features, faults = np.concatenate(waiting), enumerate(reasons[:CHUNK_ROWS])
                yield Chunk(name, index, features[:CHUNK_ROWS], {row: why for row, why in faults if why})
                waiting, reasons, index = [features[CHUNK_ROWS:]], reasons[CHUNK_ROWS:], index + 1

    def _blocks(
        self, arrays: FeatureFile, own: str, skip_bad_rows: bool
    ) -> Iterator[tuple[NDArray[np.float16], list[str]]]:
        """Features, and for each row why it is left out, if it is."""
        for index, block in enumerate(arrays.blocks(f"{own}/features", CHUNK_ROWS)):
            if block.dtype.kind not in "fiub":
                raise IconError(f"{own}/features in {arrays.path} holds {block.dtype}, not real numbers.")
            rows = np.flatnonzero(self.chosen[own][index * CHUNK_ROWS :][: len(block)])
            faults = unstorable_rows(block[rows])
            if faults and not skip_bad_rows:
                position, fault = next(iter(faults.items()))
                raise IconError(
                    f"Row {index * CHUNK_ROWS + rows[position]} of {own}/features in {arrays.path} {fault}. "
                    "Mend the features, or leave such rows out with --skip-bad-rows."
                )
            with np.errstate(over="ignore"):
                features = block[rows].astype(np.float16)
            features[list(faults)] = np.nan
            yield features, [faults.get(position, "") for position in range(len(rows))]


def selections(
    arrays: FeatureFile, splits: Mapping[str, str], labels: Mapping[str, NDArray[np.int64]], piles: list[str]
) -> dict[str, Selection]:
    """The pile has the rows of `splits` that lack a label, and then all those of `piles`."""
    found = {name: Selection({splits[name]: labels[name] >= 0} if name in splits else {}) for name in SPLITS}
    pile = {own: labels[name] < 0 for name, own in splits.items() if (labels[name] < 0).any()}
    pile |= {own: np.ones(arrays.shape(f"{own}/features")[0], bool) for own in piles}
    return found | ({PILE: Selection(pile)} if any(chosen.any() for chosen in pile.values()) else {})
