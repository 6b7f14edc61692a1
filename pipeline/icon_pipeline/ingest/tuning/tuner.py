"""The one way in which a backbone is tuned: seeded steps on low-rank updates, kept on disk as they go."""

import copy
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from icon_core.errors import IconError
from icon_core.learner import seeded
from icon_core.optimisation import Fitting, linear_rates
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.updates import tunable
from icon_pipeline.encoding.pixels import Pixels, Uploader
from icon_pipeline.encoding.precision import choose_precision, computing_in
from icon_pipeline.environment.terminal import progress
from icon_pipeline.storage.migrations import TUNING_PROGRESS
from icon_pipeline.storage.tensor_files import Tensors, read_tensors, write_tensors

SECONDS_BETWEEN_CHECKPOINTS = 20.0
BETAS = (0.9, 0.95)

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's features (images, dimensions) and those images' positions (images,) to one number."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    seed: int
    rate: float
    rank: int = 8
    batch_size: int = 8
    attention_only: bool = False  # the queries, keys and values, and no other layer or position
    flips: bool = False
    kept_share: float = 1.0  # of the fitted change in the layers' weights (Wortsman et al., 2022)


class Workbench:
    """A hidden folder beside a cache that does not exist yet. It holds the tuning that a kill must not lose."""

    def __init__(self, cache_path: Path, key: str = "") -> None:
        """`key` names all that the work depends on. Files of another key are not read."""
        cache_path = cache_path.resolve()
        self.folder, self.key = cache_path.with_name(f".{cache_path.name}.icon-tuning"), key

    def load(self, name: str) -> Tensors | None:
        try:
            return read_tensors(self._path(name), "", TUNING_PROGRESS)[1]
        except (FileNotFoundError, IconError):  # whatever is missing or damaged is computed again
            return None

    def save(self, name: str, tensors: Tensors) -> None:
        write_tensors(self._path(name), {}, tensors, TUNING_PROGRESS)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.key}-{name}.safetensors"


@dataclass(frozen=True)
class Tuner:
    device: torch.device
    precision: str  # of the extraction
    workbench: Workbench

    @property
    def tuning_precision(self) -> str:
        """The device's own half precision, if it has one. Only on a CPU does `--precision fp32` keep it exact."""
        if self.precision == "bf16" or (self.precision == "fp32" and self.device.type == "cpu"):
            return self.precision
        return choose_precision("auto", self.device)

    def tune(self, backbone: Backbone, images: Sequence[Pixels], loss: Loss, schedule: Schedule, verb: str) -> Backbone:
        """`backbone` with an update, in float16 as it is stored, that lowers its `loss` on `images`.

        `verb` names the work, on the progress bar and on the workbench.
        """
        vit = backbone.required_vit("Tuning")
        with seeded(schedule.seed):
            if self.device.type == "cuda":
                vit = copy.deepcopy(vit)  # moving it would move the weights that it shares
            network, parameters = tunable(vit, schedule.rank, schedule.attention_only)
            batches = _batches(len(images), schedule)
            flipped = (torch.rand(batches.shape) < 0.5) & schedule.flips
        network.to(self.device)
        rates, size = linear_rates(schedule.rate, schedule.steps), backbone.preprocessing.size
        fitting = Fitting(parameters.values(), rates, "tuning", betas=BETAS, scales_loss=self.device.type == "cuda")
        if state := self.workbench.load(f"{verb}-{size}"):
            fitting.load_state(state)

        upload, saved_at = Uploader(backbone.preprocessing, self.device), time.monotonic()
        with progress(f"{verb} at {size} px", schedule.steps, "steps", fitting.steps_done) as advance:
            for step in range(fitting.steps_done, schedule.steps):
                rows = batches[step]
                pairs = zip(rows, flipped[step], strict=True)
                pixels = upload([images[row][:, ::-1] if flip else images[row] for row, flip in pairs])
                with torch.enable_grad():
                    with computing_in(self.tuning_precision, self.device):
                        features = network(pixels)
                    fitting.step(loss(features, rows))
                if time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS or fitting.steps_done == schedule.steps:
                    self.workbench.save(f"{verb}-{size}", fitting.state())
                    saved_at = time.monotonic()
                advance(1)
        update: Tensors = {"offsets": vit.stem.offsets}
        update |= {name: one * schedule.kept_share if name.endswith(".up") else one for name, one in parameters.items()}
        return backbone.tuned({name: one.detach().half().cpu().contiguous() for name, one in update.items()}, size)


def _batches(images: int, schedule: Schedule) -> Tensor:
    """(steps, batch size). Every image comes once before any comes again."""
    needed = schedule.steps * schedule.batch_size
    order = torch.cat([torch.randperm(images) for _ in range(math.ceil(needed / images))])
    return order[:needed].view(schedule.steps, schedule.batch_size)
