"""What the loop keeps about a run, outside the learner: counts, test rows' outcomes, and latents."""

from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.learner import state_bytes
from icon_core.loop import Benchmark, Step
from icon_core.metrics import Counts, calibration_error
from icon_pipeline.files import Json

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
    alignment: list[Json] = field(default_factory=list)


@dataclass
class Record:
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

    def add(self, step: Step, classifier: Classifier, benchmark: Benchmark, log: list[Json]) -> None:
        evaluation, tally = step.evaluation, self.tally
        tally.correct.append(evaluation.correct)
        tally.seconds.append(step.seconds)
        tally.state_bytes = state_bytes(classifier.state())
        tally.alignment += [entry for entry in log if entry.get("stage") == "alignment"]
        latest = {
            f"hits/{step.index}": np.packbits(evaluation.hits),
            "rows": benchmark.tested_rows(step.index),
            "labels": evaluation.labels.astype(np.int32),
            "predictions": evaluation.predictions.astype(np.int32),
            "confidences": evaluation.confidences.astype(np.float32),
        }
        self.arrays |= {name: torch.from_numpy(values) for name, values in latest.items()}
        self._add_latents(step.index, classifier, benchmark)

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

    def metrics(self) -> Json:
        counts, confidences = self.counts, self.arrays["confidences"].double().numpy()
        return {
            "avg_accuracy": counts.average,
            "last_accuracy": counts.last,
            "forgetting": counts.forgetting,
            "backward_transfer": counts.backward_transfer,
            "calibration_error": calibration_error(confidences, self.hits()[-1]) if len(confidences) else None,
            "step_accuracies": counts.step_accuracies,
            "accuracy_matrix": counts.accuracy_matrix,
            "forgetting_by_task": counts.forgetting_by_task,
            "counts": asdict(counts),
            "state_bytes": self.tally.state_bytes,
            "train_seconds": sum(self.tally.seconds),
            "alignment": self.tally.alignment,
        }
