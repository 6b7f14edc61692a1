"""Features of new images, made the way that a model's own were."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.datasets.images import ImageSource
from icon_pipeline.extraction.encoder import Encoder, choose_precision
from icon_pipeline.extraction.streaming import Job, encode_jobs
from icon_pipeline.models.model import Model
from icon_pipeline.progress import note, progress

CHUNK_ROWS = 256


def backbone_of(model: Model, weights: Path | None) -> Backbone:
    if not model.source.get("backbone"):
        raise IconError(
            "This model was trained on features from an unknown backbone, so it cannot read images. "
            "Give icon import the --backbone that made them, and train again."
        )
    recorded = model.source.get("weights_file")
    if weights is None and recorded and Path(recorded).is_file():
        weights = Path(recorded)
    return load_recorded_backbone(model.source["backbone"], weights)


def encode_images(
    model: Model, backbone: Backbone, images: Sequence[ImageSource], names: Sequence[str], strict: bool
) -> tuple[NDArray[np.float16], dict[int, str]]:
    """The features of the readable images, and why each of the others is not."""
    device, precision = model.classifier.device, model.source["precision"]
    if precision == "int8":
        device = torch.device("cpu")
    elif precision == "imported" or (precision != "fp32" and device.type == "cpu"):
        precision = choose_precision("auto", device) if precision == "bf16" else "fp32"
    encoder = Encoder(backbone, device, choose_precision(precision, device), model.source["merge_tokens"])
    jobs = (
        Job("the images", index, images[start : start + CHUNK_ROWS])
        for index, start in enumerate(range(0, len(images), CHUNK_ROWS))
    )
    blocks, unreadable = [], dict[int, str]()
    with progress("Reading", len(images), "images") as advance:
        for chunk in encode_jobs(jobs, encoder, model.classifier.learner.space.dimensions, advance):
            blocks.append(np.delete(chunk.features, list(chunk.left_out), axis=0))
            unreadable |= {chunk.index * CHUNK_ROWS + position: why for position, why in chunk.left_out.items()}
    lines = [f"{names[row]} ({why})" for row, why in unreadable.items()]
    if lines and (strict or len(lines) == len(images)):
        raise IconError(f"Cannot read {some(lines, 3)}.")
    for line in lines:
        note(f"Left out {line}.")
    return np.concatenate(blocks), unreadable
