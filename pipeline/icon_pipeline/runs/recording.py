"""What each step of a run adds to its history."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.learner import LogEntry, state_bytes
from icon_core.loop import Benchmark, Predictions, Step
from icon_pipeline.runs.history import History

LATENT_ROWS = 300


def record_step(
    history: History, step: Step, classifier: Classifier, benchmark: Benchmark, log: list[LogEntry]
) -> None:
    history.tally.correct.append([])
    history.tally.seconds.append(step.seconds)
    history.tally.novelty_aurocs.append(step.novelty_auroc)
    history.tally.alignment += [entry for entry in log if entry.get("stage") == "alignment"]
    score_latest_step(history, step.predictions, classifier, benchmark)
    _add_latents(history, step.index, classifier, benchmark)


def score_latest_step(history: History, predictions: Predictions, classifier: Classifier, benchmark: Benchmark) -> None:
    step = history.steps_done - 1
    history.tally.correct[step] = predictions.correct
    history.tally.state_bytes = state_bytes(classifier.state())
    history.arrays |= {
        f"hits/{step}": np.packbits(predictions.hits),
        "rows": benchmark.tested_rows(step),
        "labels": predictions.labels.astype(np.int32),
        "predictions": predictions.classes.astype(np.int32),
        "confidences": predictions.confidences.astype(np.float32),
    }


@torch.no_grad()
def _add_latents(history: History, step: int, classifier: Classifier, benchmark: Benchmark) -> None:
    """Each task's PTA latents, and at the end its ATA latents, on the PTA latents' two principal axes."""

    def latents(task: int, partial: bool) -> Tensor | None:
        rows = benchmark.scenario.train_rows[task]
        features = benchmark.train_features[rows[:: -(-len(rows) // LATENT_ROWS)]]
        found = classifier.learner.latents(classifier.as_learned(features), partial)
        return None if found is None else F.pad(found.cpu(), (0, 1))  # at least two axes

    if (pta := latents(step, partial=True)) is None or not pta.isfinite().all():
        return
    centred = F.pad(pta - pta.mean(0), (0, 0, 0, 1)).double()  # a second row, for a second axis
    axes = torch.linalg.svd(centred, full_matrices=False).Vh[:2].T.float().contiguous()
    history.arrays |= {f"axes/{step}": axes.numpy(), f"pta/{step}": (pta @ axes).numpy()}
    for task in range(step + 1) if history.finished else ():
        if f"axes/{task}" in history.arrays and (ata := latents(task, partial=False)) is not None:
            history.arrays[f"ata/{task}"] = ata.numpy() @ history.arrays.pop(f"axes/{task}")
