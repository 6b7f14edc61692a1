"""`--fast`: a ViT is taught to give its own features from smaller images. No label and no test image is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from icon_core.errors import IconError
from icon_core.tuning import distillation_loss, smaller_position_tables
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.datasets.images import RawImage, read_image
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.fidelity import MIN_FIDELITY
from icon_pipeline.encoding.pixels import Pixels, decode_all
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.ingest.tuning.applying import TuningJob, register_recipe
from icon_pipeline.ingest.tuning.tuner import Schedule, Tuner
from icon_pipeline.schema.features import Fidelity, SizeTried, Teaching

SHARES_OF_THE_SIDE = (1 / 2, 5 / 8, 3 / 4, 7 / 8)
# Where shrinking throws pixels away, what the feature loses is the detail that tells fine classes apart.
LEAST_COSINE_OF_SMALL_IMAGES, LEAST_COSINE = 0.95, 0.975
SAMPLE_SHARE, SMALLEST_SAMPLE, LARGEST_SAMPLE = 1 / 8, 800, 4000
HELD_OUT_IMAGES, GLANCE_IMAGES = 128, 32
FEWEST_STEPS = 100
RATE, ERROR_FOR_FULL_RATE = 0.002, 0.15
STEP_COST = 2.3  # of an image in a step, in forward passes
TEACHER_CHUNK = 128


@dataclass(frozen=True)
class Examples:
    """Readable images, and the features that the untuned backbone gives them at its own size."""

    images: list[RawImage]
    targets: Tensor

    def first(self, count: int) -> "Examples":
        return Examples(self.images[:count], self.targets[:count])

    def pixels(self, backbone: Backbone) -> list[Pixels]:
        decoded = decode_all(self.images, backbone.preprocessing)
        if reasons := [result for result in decoded if isinstance(result, str)]:
            raise IconError(f"An image can no longer be read ({reasons[0]}). Repeat the command.")
        return [result for result in decoded if not isinstance(result, str)]

    def loss(self, features: Tensor, rows: Tensor) -> Tensor:
        return distillation_loss(features, self.targets[rows].to(features.device))

    def fidelity(self, encoder: Encoder) -> Fidelity:
        return fidelity_between(encoder.in_batches(self.pixels(encoder.backbone)), self.targets)


@register_recipe("fast", reads_labels=False)
def teach(teacher: Backbone, job: TuningJob) -> Backbone:
    """The backbone at the smallest size that is faithful enough."""
    training_images, rows, options, tuner = job.train.images, job.rows, job.options, job.tuner
    sizes = _sizes(teacher, options.image_size)
    order = np.random.default_rng(options.seed).permutation(len(training_images))
    held_out_count = min(HELD_OUT_IMAGES, math.ceil(len(order) / 8))
    sample_count = min(max(SMALLEST_SAMPLE, round(SAMPLE_SHARE * rows)), LARGEST_SAMPLE, len(order) - held_out_count)
    drawn = [training_images[row] for row in order[: held_out_count + sample_count]]
    steps = max(FEWEST_STEPS, sample_count // Schedule.batch_size)
    warn_if_no_saving((sizes[0] / teacher.own_size) ** 2, rows, len(drawn), steps * Schedule.batch_size)

    held_out = _examples("held-out", drawn[:held_out_count], Encoder(teacher, tuner.device), tuner)
    sample = _examples("sample", drawn[held_out_count:], _quick_teacher(teacher, held_out, tuner), tuner)
    native_side = usual_side(held_out.first(GLANCE_IMAGES).images)

    chosen, tried, error_left = teacher, list[SizeTried](), 0.0
    for size in sizes:
        least = options.min_fidelity
        if least is None:
            least = LEAST_COSINE_OF_SMALL_IMAGES if native_side <= size else LEAST_COSINE
        start, untaught_error = _best_start(teacher, size, held_out.first(GLANCE_IMAGES), tuner.device)
        if 1 - error_left * untaught_error < least:
            continue  # teaching mends no greater share of the error here than it did at a smaller size
        # A longer fit, or one that has less far to go, ends closer with smaller steps.
        rate = RATE * math.sqrt(FEWEST_STEPS / steps * min(1, max(untaught_error, 0) / ERROR_FOR_FULL_RATE))
        student = tuner.tune(start, sample.pixels(start), sample.loss, Schedule(steps, options.seed, rate), "Teaching")
        fidelity = held_out.fidelity(Encoder(student, tuner.device))
        tried.append(SizeTried(size=size, fidelity=fidelity))
        verdict = "enough" if fidelity.mean_cosine >= least else f"under the {least} that is wanted"
        note(f"At {size} px, {fidelity.images} held-out images have a cosine of {fidelity.mean_cosine:.4f}: {verdict}.")
        if fidelity.mean_cosine >= least or options.image_size:
            chosen = student
            break
        error_left = (1 - fidelity.mean_cosine) / max(untaught_error, 1 - fidelity.mean_cosine, 1e-9)

    size = chosen.preprocessing.size
    if chosen is teacher:
        note(f"No smaller size is faithful enough, so the backbone stays untuned at {size} px.")
    record = Teaching(own_size=teacher.own_size, size=size, images=len(sample.images), seed=options.seed, tried=tried)
    return replace(chosen, teaching=record)


def warn_if_no_saving(share_of_patches: float, rows: int, teacher_images: int, images_stepped: int) -> None:
    """At the smallest size. Work is counted in images encoded at the backbone's own."""
    cost, saving = teacher_images + STEP_COST * images_stepped * share_of_patches, rows * (1 - share_of_patches)
    if cost > saving:
        note(
            f"For {rows:,} images, --fast costs more than it saves: its set-up is as much work as "
            f"{cost:,.0f} images, and it saves that of {saving:,.0f} at the most. Going on."
        )


def usual_side(images: Sequence[RawImage]) -> float:
    """The median of the images' shorter sides."""
    return float(np.median([min(read_image(image).size) for image in images]))


def _sizes(teacher: Backbone, wanted: int | None) -> list[int]:
    patch, own = teacher.required_vit("--fast").stem.patch_size, teacher.own_size
    if wanted and not patch <= wanted < own:
        raise IconError(f"With --fast, --image-size must be at least a patch, {patch}, and under the backbone's {own}.")
    sizes = {patch * math.ceil(share * (own // patch)) for share in SHARES_OF_THE_SIDE}
    return [wanted] if wanted else sorted(size for size in sizes if size < own)


def _quick_teacher(teacher: Backbone, held_out: Examples, tuner: Tuner) -> Encoder:
    """In the job's precision, unless that would teach other features than the exact ones."""
    quick = Encoder(teacher, tuner.device, tuner.precision)
    if quick.is_exact or held_out.first(GLANCE_IMAGES).fidelity(quick).mean_cosine >= MIN_FIDELITY:
        return quick
    return Encoder(teacher, tuner.device)


def _examples(name: str, images: Sequence[RawImage], teacher: Encoder, tuner: Tuner) -> Examples:
    starts = range(0, len(images), TEACHER_CHUNK)
    blocks = {start: stored["features"] for start in starts if (stored := tuner.workbench.load(f"{name}-{start}"))}
    jobs = [Job(name, start, images[start : start + TEACHER_CHUNK]) for start in starts if start not in blocks]
    dimensions = teacher.backbone.network(teacher.backbone.blank_images()).shape[1]
    with progress(f"Encoding at full size ({name})", len(images), "images", sum(map(len, blocks.values()))) as advance:
        for chunk in encode_jobs(jobs, teacher, dimensions, advance):
            blocks[chunk.index] = torch.from_numpy(chunk.features)
            tuner.workbench.save(f"{name}-{chunk.index}", {"features": blocks[chunk.index]})
    targets = torch.cat([torch.zeros(0, dimensions), *(blocks[start] for start in starts)])
    readable = ~targets[:, 0].isnan()
    if not readable.any():
        raise IconError("--fast needs more readable training images than there are.")
    return Examples([image for image, kept in zip(images, readable, strict=True) if kept], targets[readable])


def _best_start(teacher: Backbone, size: int, examples: Examples, device: torch.device) -> tuple[Backbone, float]:
    """The untaught backbone at `size` with the positions that suit it best, and 1 less its cosine."""
    stem = teacher.required_vit("--fast").stem
    tables = smaller_position_tables(stem.offsets, teacher.own_size // stem.patch_size, size // stem.patch_size)
    starts = [teacher.tuned({"offsets": table}, size) for table in tables]
    errors = [1 - examples.fidelity(Encoder(start, device)).mean_cosine for start in starts]
    return starts[errors.index(min(errors))], min(errors)
