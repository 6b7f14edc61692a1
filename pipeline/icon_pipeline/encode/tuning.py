"""Tuning a ViT by low-rank updates: `--adapt` on a first task's labels, and `--fast` for smaller images."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import IconError
from icon_core.learner import seeded
from icon_core.objectives import CLIP_TEMPERATURE, group_sums, nce_logits
from icon_core.optimisation import Fitting, distillation_loss, linear_rates, smaller_position_tables
from icon_core.scenarios import DEFAULT_SEED, DEFAULT_TASKS, Indices, hold_out, ranks_within_class, seeded_order
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.vit import Update, tunable
from icon_pipeline.data.images import RawImage, read_image
from icon_pipeline.data.table import Cells, ImageTable
from icon_pipeline.description import Adaptation, Distillation, Fidelity, SizeTried
from icon_pipeline.devices import choose_precision, computing_in
from icon_pipeline.encode.encoder import MIN_FIDELITY, Encoder
from icon_pipeline.encode.pixels import Pixels, Uploader, decode_readable
from icon_pipeline.encode.runtimes import fidelity_between
from icon_pipeline.environment import log, progress
from icon_pipeline.migrations import TUNING_PROGRESS
from icon_pipeline.options import ExtractOptions, find_classes
from icon_pipeline.tensor_files import read_arrays, storable, write_tensors

SECONDS_BETWEEN_CHECKPOINTS = 20.0
BETAS = (0.9, 0.95)
Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's features (images, dimensions) and those images' positions (images,) to one number."""

KEPT_BACK = 0.25  # of each class, so that validation and the learner's calibration have rows that were never fitted
FEWEST_CLASSES = 2
FEWEST_TO_ADAPT = 64
MOST_IMAGES = 1000
# A longer fit serves the first task at the cost of the later ones.
ADAPTING_RATE = 0.001
EPOCHS = 6
MOST_STEPS = 125
MEAN_TEMPERATURE = 1 / 16
# The whole update would move the images away from the texts of later classes.
SHARE_WITH_TEXTS = 0.5
SHARES_OF_THE_SIDE = (1 / 2, 5 / 8, 3 / 4, 7 / 8)
# Where shrinking throws pixels away, what the feature loses is the detail that tells fine classes apart.
LEAST_COSINE_OF_SMALL_IMAGES = 0.95
LEAST_COSINE = 0.975
SAMPLE_SHARE = 1 / 8
SMALLEST_SAMPLE = 800
LARGEST_SAMPLE = 4000
HELD_OUT_IMAGES = 128
PROBE_IMAGES = 32
FEWEST_STEPS = 100
DISTILLING_RATE = 0.002
ERROR_FOR_FULL_RATE = 0.15
STEP_COST = 2.3  # of an image in a step, in forward passes
TEACHER_CHUNK = 128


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


class TuningProgress(NamedTuple):
    """A hidden folder beside a cache that does not exist yet. It holds the tuning that a kill must not lose."""

    folder: Path
    key: str  # of all that the work depends on

    def load(self, name: str) -> Update | None:
        with suppress(FileNotFoundError, IconError):  # whatever is missing or damaged is computed again
            return storable(read_arrays(self.folder / f"{self.key}-{name}", "", TUNING_PROGRESS)[1], copies=True)
        return None

    def save(self, name: str, tensors: Update) -> None:
        write_tensors(self.folder / f"{self.key}-{name}", {}, tensors, TUNING_PROGRESS)


class Tuner(NamedTuple):
    device: torch.device
    precision: str  # of the extraction
    saved: TuningProgress

    @property
    def tuning_precision(self) -> str:
        """The device's own half precision, if it has one. Only on a CPU does `--precision fp32` keep it exact."""
        if self.device.type == "mps":  # whose gradients in fp16 are not scaled
            return "fp32"
        if self.precision == "bf16" or (self.precision == "fp32" and self.device.type == "cpu"):
            return self.precision
        return choose_precision("auto", self.device)

    def tune(self, backbone: Backbone, images: Sequence[Pixels], loss: Loss, schedule: Schedule, verb: str) -> Backbone:
        """`backbone` with an update, in float16 as it is stored, that lowers its `loss` on `images`.

        `verb` names the work, on the progress bar and in what is saved.
        """
        vit = backbone.required_vit("Tuning")
        with seeded(schedule.seed):
            if self.device.type != "cpu":
                vit = copy.deepcopy(vit)  # moving it would move the weights that it shares
            network, parameters = tunable(vit, schedule.rank, schedule.attention_only)
            batches = _batches(len(images), schedule)
            flipped = (torch.rand(batches.shape) < 0.5) & schedule.flips
        network.to(self.device)
        rates = linear_rates(schedule.rate, schedule.steps)
        size = backbone.preprocessing.size
        fitting = Fitting(parameters.values(), rates, "tuning", betas=BETAS, scales_loss=self.device.type == "cuda")
        if state := self.saved.load(f"{verb}-{size}"):
            fitting.load_state(state)

        upload = Uploader(backbone.preprocessing, self.device)
        saved_at = time.monotonic()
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
                    self.saved.save(f"{verb}-{size}", fitting.state())
                    saved_at = time.monotonic()
                advance(1)
        update: Update = {"offsets": vit.stem.offsets}
        update |= {name: one * schedule.kept_share if name.endswith(".up") else one for name, one in parameters.items()}
        return backbone.tuned({name: one.detach().half().cpu().contiguous() for name, one in update.items()}, size)


def _batches(images: int, schedule: Schedule) -> Tensor:
    """(steps, batch size). Every image comes once before any comes again."""
    needed = schedule.steps * schedule.batch_size
    order = torch.cat([torch.randperm(images) for _ in range(math.ceil(needed / images))])
    return order[:needed].view(schedule.steps, schedule.batch_size)


def first_task(train: ImageTable, named: Sequence[str] | None, seed: int) -> tuple[Indices, Adaptation]:
    """The rows that `--adapt` may read, with the classes taking turns, or none if they are too few.

    Nothing about a later task's images or a test image changes which they are.
    """
    labels = train.numbers
    task = None
    if named:
        wanted = np.isin(labels, labels if tuple(named) == ("all",) else find_classes(named, train.classes))
    elif any(train.tasks):
        task = train.tasks[0]
        wanted = train.tasks == task
    else:
        size = max(FEWEST_CLASSES, -(-len(train.classes) // DEFAULT_TASKS))
        wanted = np.isin(labels, seeded_order(range(len(train.classes)), DEFAULT_SEED)[:size])
    rows = np.flatnonzero(wanted)
    classes = [train.classes[label] for label in np.unique(labels[rows])]
    kept_back = hold_out(labels[rows], KEPT_BACK, seed, groups=train[rows].units)
    rows = np.random.default_rng(seed).permutation(rows[~kept_back])
    rows = rows[np.lexsort((labels[rows], ranks_within_class(labels[rows])))][:MOST_IMAGES]
    if len(classes) < FEWEST_CLASSES or len(rows) < FEWEST_TO_ADAPT:
        rows = rows[:0]
    return rows, Adaptation(classes=classes, task=task, images=len(rows), seed=seed)


def adapt(backbone: Backbone, table: ImageTable, texts: Tensor | None, tuner: Tuner, seed: int) -> Backbone:
    """By the NCE loss. Without `texts`, a class's vector is the mean of its untuned features."""
    readable = decode_readable(table.images, backbone.preprocessing)
    if not (pixels := list(readable.values())):
        raise IconError(f"None of the images to adapt on can be read, such as {table.ids[0]}.")
    classes, labels = torch.from_numpy(table.numbers[list(readable)]).to(tuner.device).unique(return_inverse=True)
    if texts is None:
        features = F.normalize(Encoder(backbone, tuner.device)(pixels))
        vectors = group_sums(features, labels, len(classes))
        temperature = MEAN_TEMPERATURE
    else:
        vectors = texts.to(tuner.device)[classes]
        temperature = CLIP_TEMPERATURE

    def loss(features: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(nce_logits(features.float(), vectors, temperature), labels[rows])

    steps = min(MOST_STEPS, max(1, EPOCHS * len(pixels) // Schedule.batch_size))
    share = 1.0 if texts is None else SHARE_WITH_TEXTS
    schedule = Schedule(steps, seed, ADAPTING_RATE, attention_only=True, flips=True, kept_share=share)
    return tuner.tune(backbone, pixels, loss, schedule, "Adapting")


class Examples(NamedTuple):
    """Readable images, and the features that the untuned backbone gives them at its own size."""

    images: Cells
    targets: Tensor

    def first(self, count: int) -> "Examples":
        return Examples(self.images[:count], self.targets[:count])

    def pixels(self, backbone: Backbone) -> list[Pixels]:
        if len(decoded := decode_readable(self.images, backbone.preprocessing)) < len(self.images):
            raise IconError("An image can no longer be read. Repeat the command.")
        return list(decoded.values())

    def loss(self, features: Tensor, rows: Tensor) -> Tensor:
        return distillation_loss(features, self.targets[rows].to(features.device))

    def fidelity(self, encoder: Encoder) -> Fidelity:
        return fidelity_between(encoder(self.pixels(encoder.backbone)), self.targets)


def distil(
    teacher: Backbone, images: Cells, rows: int, options: ExtractOptions, tuner: Tuner
) -> tuple[Backbone, Distillation]:
    """The backbone at the smallest size that is faithful enough. `rows` are those of the whole extraction."""
    sizes = _sizes(teacher, options.image_size)
    order = np.random.default_rng(options.seed).permutation(len(images))
    held_out_count = min(HELD_OUT_IMAGES, math.ceil(len(order) / 8))
    sample_count = min(max(SMALLEST_SAMPLE, round(SAMPLE_SHARE * rows)), LARGEST_SAMPLE, len(order) - held_out_count)
    drawn = images[order[: held_out_count + sample_count]]
    steps = max(FEWEST_STEPS, sample_count // Schedule.batch_size)
    warn_if_no_saving((sizes[0] / teacher.own_size) ** 2, rows, len(drawn), steps * Schedule.batch_size)

    held_out = _examples("held-out", drawn[:held_out_count], Encoder(teacher, tuner.device), tuner)
    sample = _examples("sample", drawn[held_out_count:], _quick_teacher(teacher, held_out, tuner), tuner)
    native_side = usual_side(held_out.first(PROBE_IMAGES).images)

    chosen = teacher
    tried = list[SizeTried]()
    error_left = 0.0
    for size in sizes:
        least = options.min_fidelity
        if least is None:
            least = LEAST_COSINE_OF_SMALL_IMAGES if native_side <= size else LEAST_COSINE
        start, untuned_error = _best_start(teacher, size, held_out.first(PROBE_IMAGES), tuner.device)
        if 1 - error_left * untuned_error < least:
            continue  # distillation mends no greater share of the error here than it did at a smaller size
        # A longer fit, or one that has less far to go, ends closer with smaller steps.
        rate = DISTILLING_RATE * math.sqrt(FEWEST_STEPS / steps * min(1, max(untuned_error, 0) / ERROR_FOR_FULL_RATE))
        schedule = Schedule(steps, options.seed, rate)
        student = tuner.tune(start, sample.pixels(start), sample.loss, schedule, "Distilling")
        fidelity = held_out.fidelity(Encoder(student, tuner.device))
        tried.append(SizeTried(size=size, fidelity=fidelity))
        verdict = "enough" if fidelity.mean_cosine >= least else f"under the {least} that is wanted"
        log.info(f"At {size} px, held-out images have a cosine of {fidelity.mean_cosine:.4f}: {verdict}.")
        if fidelity.mean_cosine >= least or options.image_size:
            chosen = student
            break
        error_left = (1 - fidelity.mean_cosine) / max(untuned_error, 1 - fidelity.mean_cosine, 1e-9)

    size = chosen.preprocessing.size
    if chosen is teacher:
        log.info(f"No smaller size is faithful enough, so the backbone stays untuned at {size} px.")
    count = len(sample.images)
    return chosen, Distillation(own_size=teacher.own_size, size=size, images=count, seed=options.seed, tried=tried)


def warn_if_no_saving(share_of_patches: float, rows: int, teacher_images: int, images_stepped: int) -> None:
    """At the smallest size. Work is counted in images encoded at the backbone's own."""
    cost = teacher_images + STEP_COST * images_stepped * share_of_patches
    saving = rows * (1 - share_of_patches)
    if cost > saving:
        log.info(
            f"For {rows:,} images, --fast costs more than it saves: its set-up is as much work as "
            f"{cost:,.0f} images, and it saves that of {saving:,.0f} at the most. Going on."
        )


def usual_side(images: Iterable[RawImage]) -> float:
    return float(np.median([min(read_image(image).size) for image in images]))


def _sizes(teacher: Backbone, wanted: int | None) -> list[int]:
    patch = teacher.required_vit("--fast").stem.patch_size
    own = teacher.own_size
    if wanted and not patch <= wanted < own:
        raise IconError(f"With --fast, --image-size must be at least a patch, {patch}, and under the backbone's {own}.")
    sizes = {patch * math.ceil(share * (own // patch)) for share in SHARES_OF_THE_SIDE}
    return [wanted] if wanted else sorted(size for size in sizes if size < own)


def _quick_teacher(teacher: Backbone, held_out: Examples, tuner: Tuner) -> Encoder:
    """In the job's precision, unless that would give other features than the exact ones."""
    quick = Encoder(teacher, tuner.device, tuner.precision)
    if quick.is_exact or held_out.first(PROBE_IMAGES).fidelity(quick).mean_cosine >= MIN_FIDELITY:
        return quick
    return Encoder(teacher, tuner.device)


def _examples(name: str, images: Cells, teacher: Encoder, tuner: Tuner) -> Examples:
    starts = range(0, len(images), TEACHER_CHUNK)
    blocks = {start: stored["features"] for start in starts if (stored := tuner.saved.load(f"{name}-{start}"))}
    lacking = {start: images[start : start + TEACHER_CHUNK] for start in starts if start not in blocks}
    dimensions = teacher.backbone.dimensions
    with progress(f"Encoding at full size ({name})", len(images), "images", sum(map(len, blocks.values()))) as advance:
        for start, chunk in zip(lacking, teacher.stream(list(lacking.values()), dimensions, advance), strict=True):
            blocks[start] = torch.from_numpy(chunk.features)
            tuner.saved.save(f"{name}-{start}", {"features": blocks[start]})
    targets = torch.cat([torch.zeros(0, dimensions), *(blocks[start] for start in starts)])
    readable = ~targets[:, 0].isnan()
    if not readable.any():
        raise IconError("--fast needs more readable training images than there are.")
    return Examples(images[readable.numpy()], targets[readable])


def _best_start(teacher: Backbone, size: int, examples: Examples, device: torch.device) -> tuple[Backbone, float]:
    """The untuned backbone at `size` with the positions that suit it best, and 1 less its cosine."""
    stem = teacher.required_vit("--fast").stem
    tables = smaller_position_tables(stem.offsets, teacher.own_size // stem.patch_size, size // stem.patch_size)
    starts = [teacher.tuned({"offsets": table}, size) for table in tables]
    errors = [1 - examples.fidelity(Encoder(start, device)).mean_cosine for start in starts]
    return starts[errors.index(min(errors))], min(errors)
