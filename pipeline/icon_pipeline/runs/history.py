"""What the loop keeps about a run, outside the learner: counts, each test row's label, and latents."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.learner import LogEntry, state_bytes
from icon_core.loop import Benchmark, Predictions, Step
from icon_core.scenarios.metrics import Counts, calibration_error
from icon_core.scenarios.tasks import Scenario

LATENT_ROWS = 300


@dataclass
class Tally:
    class_order: list[int]
    classes_seen: list[int]
    task_names: list[str] | None
    totals: list[int]
    correct: list[list[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    state_bytes: int = 0
    alignment: list[LogEntry] = field(default_factory=list)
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
    arrays: dict[str, Tensor] = field(default_factory=dict)

    @property
    def steps_done(self) -> int:
        return len(self.tally.correct)

    @property
    def finished(self) -> bool:
        return self.steps_done == len(self.tally.totals)

    @property
    def counts(self) -> Counts:
        return Counts(self.tally.correct, self.tally.totals)

    def add(self, step: Step, classifier: Classifier, benchmark: Benchmark, log: list[LogEntry]) -> None:
        self.tally.correct.append([])
        self.tally.seconds.append(step.seconds)
        self.tally.novelty_aurocs.append(step.novelty_auroc)
        self.tally.alignment += [entry for entry in log if entry.get("stage") == "alignment"]
        self.score_latest_step(step.predictions, classifier, benchmark)
        self._add_latents(step.index, classifier, benchmark)

    def score_latest_step(self, predictions: Predictions, classifier: Classifier, benchmark: Benchmark) -> None:
        step = self.steps_done - 1
        self.tally.correct[step] = predictions.correct
        self.tally.state_bytes = state_bytes(classifier.state())
        latest = {
            f"hits/{step}": np.packbits(predictions.hits),
            "rows": benchmark.tested_rows(step),
            "labels": predictions.labels.astype(np.int32),
            "predictions": predictions.classes.astype(np.int32),
            "confidences": predictions.confidences.astype(np.float32),
        }
        self.arrays |= {name: torch.from_numpy(values) for name, values in latest.items()}

    @torch.no_grad()
    def _add_latents(self, step: int, classifier: Classifier, benchmark: Benchmark) -> None:
        """Each task's PTA latents, and at the end its ATA latents, on the PTA latents' two principal axes."""

        def latents(task: int, partial: bool) -> Tensor | None:
            rows = benchmark.scenario.train_rows[task]
            features = benchmark.train_features[rows[:: -(-len(rows) // LATENT_ROWS)]]
            found = classifier.learner.latents(classifier.as_learned(features), partial)
            return None if found is None else torch.nn.functional.pad(found.cpu(), (0, 1))  # at least two axes

        if (pta := latents(step, partial=True)) is None or not pta.isfinite().all():
            return
        centred = (pta - pta.mean(0)).double()
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, [-1, -2]].float()
        self.arrays |= {f"axes/{step}": axes, f"pta/{step}": pta @ axes}
        for task in range(step + 1) if self.finished else ():
            if f"axes/{task}" in self.arrays and (ata := latents(task, partial=False)) is not None:
                self.arrays[f"ata/{task}"] = ata @ self.arrays.pop(f"axes/{task}")

    def hits(self) -> list[NDArray[np.bool_]]:
        """For each step, which of the rows tested were right."""
        tested = np.cumsum(self.tally.totals)
        return [
            np.unpackbits(self.arrays[f"hits/{s}"].numpy(), count=tested[s]).astype(bool)
            for s in range(self.steps_done)
        ]

    def calibration_error(self) -> float | None:
        confidences = self.arrays["confidences"].double().numpy()
        return calibration_error(confidences, self.hits()[-1]) if len(confidences) else None
