"""What is tried on a few images before a cache is begun."""

import contextlib
from itertools import islice

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.datasets.images import is_reducible
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import Pixels, decode, decode_all
from icon_pipeline.environment.devices import timed_device
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.features import Fidelity
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import write_json
from icon_pipeline.storage.keeping import kept_path

FIDELITY_IMAGES, JPEGS_COMPARED = 16, 6
MIN_FIDELITY, MIN_FIDELITY_MERGED, MIN_FIDELITY_REDUCED = 0.98, 0.90, 0.99
FAR_FROM_OWN_SIZE = 1.25  # times larger or smaller


class Unfaithful(IconError):
    """A reduced precision or merged tokens change the features too much."""


def sample_pixels(split: ImageSplit, backbone: Backbone, count: int) -> list[Pixels]:
    """The same readable images for any backbone."""
    order = np.random.default_rng(0).permutation(len(split.images))
    results = (decode(split.images[row], backbone.preprocessing) for row in order)
    sample = list(islice((result for result in results if not isinstance(result, str)), count))
    if not sample:
        reason = decode(split.images[0], backbone.preprocessing)
        raise IconError(f"No training image can be read. {split.ids[0]}: {reason}.")
    return sample


def checked_fidelity(encoder: Encoder, split: ImageSplit, least: float | None) -> Fidelity | None:
    """Of a reduced precision or of merged tokens. Too low a one stops the job."""
    if encoder.is_exact:
        return None
    fidelity = _fidelity_once(encoder, split)
    if least is None:
        least = MIN_FIDELITY_MERGED if encoder.merge_tokens else MIN_FIDELITY
    if fidelity.mean_cosine < least:
        remedy = "Merge fewer tokens" if encoder.merge_tokens else "Use --precision fp32"
        raise Unfaithful(
            f"These {encoder.precision} features have a mean cosine of {fidelity.mean_cosine:.4f} to the exact "
            f"ones, which is under {least}. {remedy}, or accept that with --min-fidelity."
        )
    return fidelity


def _fidelity_once(encoder: Encoder, split: ImageSplit) -> Fidelity:
    """Measured on the first dataset that a backbone meets on a device, and remembered if it is good."""
    runtime = type(encoder.runtime or encoder.network).__name__, torch.__version__
    how = encoder.precision, encoder.merge_tokens, timed_device(encoder.device), runtime
    path = kept_path(f"fidelity-{digest(encoder.backbone.identity.of_the_network(), how)}.json")
    with contextlib.suppress(OSError, ValueError):
        return Fidelity.model_validate_json(path.read_bytes())
    fidelity = encoder.fidelity(sample_pixels(split, encoder.backbone, FIDELITY_IMAGES))
    if fidelity.mean_cosine >= MIN_FIDELITY:
        with contextlib.suppress(OSError):  # a read-only home only costs the time again
            write_json(path, fidelity.as_json())
    return fidelity


def reduce_jpegs_if_faithful(encoder: Encoder, split: ImageSplit, least: float | None) -> Fidelity | None:
    """Sets the encoder to decode large JPEGs at a reduced size, if a sample has some and they stay faithful."""
    backbone, whole = encoder.backbone, encoder.backbone.preprocessing
    reduced, side = whole.changed(reduces_jpegs=True), whole.cropped_from or whole.size
    drawn = (split.images[row] for row in np.random.default_rng(0).permutation(len(split.images))[:FIDELITY_IMAGES])
    large = [image for image in drawn if is_reducible(image, side)][:JPEGS_COMPARED]
    pairs = zip(decode_all(large, reduced), decode_all(large, whole), strict=True)
    readable = [(one, other) for one, other in pairs if not isinstance(one, str) and not isinstance(other, str)]
    if readable:
        of_reduced, of_whole = (encoder.in_batches(pixels) for pixels in zip(*readable, strict=True))
        fidelity = fidelity_between(of_reduced, of_whole, backbone.inner_dimensions)
        if fidelity.mean_cosine >= (MIN_FIDELITY_REDUCED if least is None else least):
            encoder.backbone = backbone.reading_as(backbone.identity.changed(preprocessing=reduced))
            return fidelity
    return None


def own_size_fidelity(backbone: Backbone, split: ImageSplit, device: torch.device) -> Fidelity | None:
    """Of an untuned backbone that is far from its own image size, with a warning."""
    size, own = backbone.preprocessing.size, backbone.own_size
    if backbone.update or max(size / own, own / size) < FAR_FROM_OWN_SIZE:
        return None
    as_made = load_backbone(backbone.spec, backbone.weights, own, backbone.identity.activation)
    as_made = as_made.reading_as(backbone.identity).resizing(backbone.preprocessing.resize)
    features, exact = (
        Encoder(one, device).in_batches(sample_pixels(split, one, FIDELITY_IMAGES))
        for one in (backbone, as_made.joining(backbone.identity.inner))
    )
    if features.shape != exact.shape:  # of a network that does not pool
        return None
    fidelity = fidelity_between(features, exact, backbone.inner_dimensions)
    remedy = " Add --fast to teach it that size, or --adapt." if backbone.vit and size < own else ""
    note(
        f"Warning: {backbone.spec} was made for {own} px. At {size} px its features have a mean cosine of "
        f"{fidelity.mean_cosine:.3f} to those, and may be far less accurate.{remedy}"
    )
    return fidelity
