"""Features of new images, made the way that a model's own were."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.ready import image_tower
from icon_pipeline.datasets.images import RawImage
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.devices import device_name
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.models.model import Model

CHUNK_ROWS = 256


def backbone_of(model: Model, weights: Path | None = None, spec: str | None = None) -> Backbone:
    """`weights` and `spec` say where the model's backbone is now, and the model then remembers that."""
    source = model.source
    if source is None or source.backbone is None:
        raise IconError(
            "This model was trained on features from an unknown backbone, so it cannot read images. "
            "Give icon import the --backbone that made them, and train again."
        )
    if not (weights or spec) and source.weights_file and Path(source.weights_file).is_file():
        weights = Path(source.weights_file)
    backbone = load_recorded_backbone(source.backbone, model.backbone_update, weights, spec)
    text = source.text
    if text and text.encoder == source.backbone.spec:
        text = text.changed(encoder=backbone.spec)
    weights_file = str(backbone.weights) if backbone.weights else None
    model.source = source.changed(
        backbone=source.backbone.changed(spec=backbone.spec), text=text, weights_file=weights_file
    )
    return backbone


def image_tower_of(model: Model, weights: Path | None = None, spec: str | None = None) -> Backbone:
    """`backbone_of` for those who need no text, which is quicker from the second time on."""
    source = model.source
    if weights or spec or not (source and source.backbone):
        return backbone_of(model, weights, spec)
    recorded = Path(source.weights_file) if source.weights_file else None
    return image_tower(source.backbone, recorded, lambda: backbone_of(model))


def encoder_of(model: Model, backbone: Backbone, quiet: bool = False) -> Encoder:
    assert model.source
    encoder = Encoder.continuing(model.source, backbone, model.device)
    if not quiet:
        note(f"Running {backbone.spec} in {encoder.precision} on {device_name(encoder.device)}.")
    return encoder


def encode_images(
    encoder: Encoder, model: Model, images: Sequence[RawImage], names: Sequence[str], strict: bool, others: int = 0
) -> tuple[NDArray[np.float16], dict[int, str]]:
    """The features of the readable images, and why each of the rest is not. That none can be read is an error, unless
    the command has `others`.
    """
    jobs = (
        Job("the images", index, images[start : start + CHUNK_ROWS])
        for index, start in enumerate(range(0, len(images), CHUNK_ROWS))
    )
    blocks, unreadable = [], dict[int, str]()
    with progress("Reading", len(images), "images") as advance:
        for chunk in encode_jobs(jobs, encoder, model.space.dimensions, advance):
            blocks.append(np.delete(chunk.features, list(chunk.left_out), axis=0))
            unreadable |= {chunk.index * CHUNK_ROWS + position: why for position, why in chunk.left_out.items()}
    lines = [f"{names[row]} ({why})" for row, why in unreadable.items()]
    if lines and (strict or len(lines) == len(images) + others):
        raise IconError(f"Cannot read {some(lines, 3)}.")
    for line in lines:
        note(f"Left out {line}.")
    return np.concatenate(blocks), unreadable
