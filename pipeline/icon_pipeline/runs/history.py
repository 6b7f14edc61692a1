"""What the loop keeps about a run, outside the learner: counts, each test row's label, and latents."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.metrics import Counts, calibration_error
from icon_core.scenarios import Scenario
from icon_pipeline.storage.json_files import Json


@dataclass
class Tally:
    class_order: list[int]
    classes_seen: list[int]
    task_names: list[str] | None
    totals: list[int]
    correct: list[list[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    state_bytes: int = 0
    alignment: list[Json] = field(default_factory=list)
    novelty_aurocs: list[float | None] = field(default_factory=list)
    main_classes: list[list[int]] | None = None

    @classmethod
    def of(cls, scenario: Scenario, task_names: list[str] | None) -> "Tally":
        totals = [len(rows) for rows in scenario.test_rows]
        return cls(scenario.class_order, scenario.classes_seen, task_names, totals, main_classes=scenario.main_classes)

    @property
    def task_classes(self) -> list[list[int]]:
        """The positions of each task's new classes, or in a blurry stream of its main ones."""
        return self.main_classes or [list(range(*span)) for span in pairwise([0, *self.classes_seen])]


@dataclass
class History:
    tally: Tally
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def steps_done(self) -> int:
        return len(self.tally.correct)

    @property
    def finished(self) -> bool:
        return self.steps_done == len(self.tally.totals)

    @property
    def counts(self) -> Counts:
        return Counts(self.tally.correct, self.tally.totals)

    def hits(self) -> list[NDArray[np.bool_]]:
        """For each step, which of the rows tested were right."""
        tested = np.cumsum(self.tally.totals)
        return [np.unpackbits(self.arrays[f"hits/{s}"], count=tested[s]).astype(bool) for s in range(self.steps_done)]

    def calibration_error(self) -> float | None:
        confidences = self.arrays["confidences"].astype(np.float64)
        return calibration_error(confidences, self.hits()[-1]) if len(confidences) else None
