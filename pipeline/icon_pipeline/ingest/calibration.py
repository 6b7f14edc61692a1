"""What is tried on a few images before a cache is begun."""

from itertools import islice

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.backbones import at_size
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.encoding.encoder import Encoder, fidelity_between
from icon_pipeline.encoding.pixels import Pixels, decode
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.features import Fidelity

FIDELITY_IMAGES = 16
MIN_FIDELITY, MIN_FIDELITY_MERGED = 0.98, 0.90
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
    fidelity = encoder.fidelity(sample_pixels(split, encoder.backbone, FIDELITY_IMAGES))
    if least is None:
        least = MIN_FIDELITY_MERGED if encoder.merge_tokens else MIN_FIDELITY
    if fidelity.mean_cosine < least:
        remedy = "Merge fewer tokens" if encoder.merge_tokens else "Use --precision fp32"
        raise Unfaithful(
            f"These {encoder.precision} features have a mean cosine of {fidelity.mean_cosine:.4f} to the exact "
            f"ones, which is under {least}. {remedy}, or accept that with --min-fidelity."
        )
    return fidelity


def own_size_fidelity(backbone: Backbone, split: ImageSplit, device: torch.device) -> Fidelity | None:
    """Of an untuned backbone that is far from its own image size, with a warning."""
    size, own = backbone.preprocessing.size, backbone.own_size
    if backbone.update or max(size / own, own / size) < FAR_FROM_OWN_SIZE:
        return None
    features, exact = (
        Encoder(one, device).in_batches(sample_pixels(split, one, FIDELITY_IMAGES))
        for one in (backbone, at_size(backbone, own))
    )
    if features.shape != exact.shape:  # of a network that does not pool
        return None
    fidelity = fidelity_between(features, exact)
    remedy = " Add --fast to teach it that size, or --adapt." if backbone.vit and size < own else ""
    note(
        f"Warning: {backbone.spec} was made for {own} px. At {size} px its features have a mean cosine of "
        f"{fidelity.mean_cosine:.3f} to those, and may be far less accurate.{remedy}"
    )
    return fidelity
