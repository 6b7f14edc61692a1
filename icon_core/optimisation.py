"""The gradient loop that every trained method shares."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from pydantic import Field
from torch import Tensor, nn

from icon_core.errors import Diverged
from icon_core.learner import Recorder, Settings

LOG_ENTRIES_A_STAGE = 10


class GradientSettings(Settings):
    lr: float = Field(default=0.002, gt=0, le=1e6)
    weight_decay: float = Field(default=0.01, ge=0, le=1e6)
    batch_size: int = Field(default=128, ge=4, le=65_536)
    epochs: float = Field(default=5, gt=0)
    min_steps: int = Field(default=30, ge=1)

    def steps(self, rows: int, epochs: float | None = None) -> int:
        epochs = self.epochs if epochs is None else epochs
        return max(self.min_steps, math.ceil(epochs * rows / self.batch_size)) if epochs else 0


def minimise(
    losses: Callable[[], dict[str, Tensor]],
    parameters: Iterable[nn.Parameter],
    steps: int,
    settings: GradientSettings,
    stage: str,
    record: Recorder,
) -> None:
    """AdamW with a cosine schedule, on the sum of the terms that `losses` gives for a fresh batch."""
    parameters = list(parameters)
    if not parameters or not steps:
        return
    optimiser = torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay, fused=True)
    warm_up, interval = max(1, steps // 20), math.ceil(steps / LOG_ENTRIES_A_STAGE)
    for step in range(steps):
        schedule = min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = settings.lr * schedule
        with torch.enable_grad():
            terms = losses()
            loss = torch.stack(list(terms.values())).sum()
            if not loss.isfinite():
                raise Diverged(f"The {stage} loss became {loss.item()} at step {step + 1} of {steps}. Lower lr.")
            loss.backward(inputs=parameters)
        optimiser.step()
        optimiser.zero_grad()
        if step % interval == 0 or step == steps - 1:
            record({"stage": stage, "step": step, "loss": loss.item(), **{k: v.item() for k, v in terms.items()}})


def shuffled_batches(rows: int, size: int, device: torch.device) -> Iterator[Tensor]:
    """Row numbers without end. Every row comes once before any comes again."""
    while True:
        order = torch.randperm(rows, device=device)
        yield from order.tensor_split(math.ceil(rows / size))
