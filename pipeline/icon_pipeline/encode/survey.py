"""What a sample of training images says of how to read them all: their scale, their ground, and how they are fitted."""

from contextlib import suppress
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from icon_core.objectives import group_sums
from icon_core.scenarios import ranks_within_class
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.data.images import Levels, RawImage, UnreadableImage, flatten, read_image
from icon_pipeline.data.table import ImageTable
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.encode.pixels import decode_readable
from icon_pipeline.environment import in_threads, log

IMAGES_SURVEYED = 256
SIDE = 64
GROUNDS = ("white", "black", "grey")
FAINT = 0.15  # of full contrast to its ground, for what is not transparent
FEW_FAINT = 0.05  # of the images with transparency
OBLONG = 1.6  # the long side over the short one. A camera's 3:2 is not
MANY_OBLONG = 0.2
IMAGES_A_FIT = 120
FEWEST_A_CLASS = 4
SHARPNESS = 20


def surveyed(backbone: Backbone, table: ImageTable, device: torch.device, chooses_fit: bool) -> Backbone:
    levels = Levels()
    sample = table.images[np.random.default_rng(0).permutation(len(table))[:IMAGES_SURVEYED]]
    seen = [found for found in in_threads(partial(_looked_at, levels=levels), sample) if found]
    if scale := levels.shared():
        log.info(f"In images of more than 8 bits, {scale[0]:,.6g} is black and {scale[1]:,.6g} is white.")
        backbone = backbone.preprocessed(black=scale[0], white=scale[1])
    if transparent := [image for image, _ in seen if np.asarray(image.convert("RGBA"))[..., 3].min() < 255]:
        faint = {ground: np.mean([_is_faint(image, ground) for image in transparent]) for ground in GROUNDS}
        ground = min(GROUNDS, key=lambda ground: max(faint[ground], FEW_FAINT))
        backbone = backbone.preprocessed(ground=ground)
        if ground != GROUNDS[0]:
            log.info(f"What is transparent is painted {ground}, since white would hide these images.")
    oblong = sum(aspect >= OBLONG for _, aspect in seen)
    if chooses_fit and backbone.preprocessing.resize == "shortest" and oblong > MANY_OBLONG * len(seen):
        return _best_fitted(backbone, table, device)
    return backbone


def _looked_at(raw: RawImage, levels: Levels) -> tuple[Image.Image, float] | None:
    """A small copy, and its long side over its short one."""
    with suppress(UnreadableImage):
        image = read_image(raw, SIDE, levels)
        return image.resize((SIDE, SIDE), Image.Resampling.BOX), max(image.size) / min(image.size)
    return None


def _is_faint(image: Image.Image, ground: str) -> bool:
    """Whether nearly all of it has that colour."""
    opacity = np.asarray(image)[..., 3]
    plain = np.asarray(Image.new("RGB", (1, 1), ground), float)
    contrast = np.abs(np.asarray(flatten(image, ground)) - plain).max(2)
    return bool(contrast.sum() < FAINT * opacity.sum())


def _best_fitted(backbone: Backbone, table: ImageTable, device: torch.device) -> Backbone:
    """By how well a sample's classes part. The crop must be clearly best, since it may lose a later image's subject."""
    random = np.random.default_rng(0)
    labels = table.numbers
    classes = random.permutation(np.flatnonzero(np.bincount(labels + 1)[1:] > 1))[: IMAGES_A_FIT // FEWEST_A_CLASS]
    rule = "squash"
    if len(classes) > 1:
        log.info("Many images are far from square, so each way to fit them is tried on a few.")
        ranks = ranks_within_class(labels, random.random(len(labels)))
        sample = table[np.isin(labels, classes) & (ranks < IMAGES_A_FIT // len(classes))]
        scores = {one: _chances(backbone.resizing(one), sample, device) for one in ("squash", "pad", "shortest")}
        rule = max(("squash", "pad"), key=lambda one: float(scores[one].mean()))
        lead = scores["shortest"] - scores[rule]
        rule = "shortest" if lead.mean() > lead.std() / len(lead) ** 0.5 else rule
    log.info(f"The images are made square by --fit {rule.replace('shortest', 'crop')}.")
    return backbone.resizing(rule)


def _chances(backbone: Backbone, sample: ImageTable, device: torch.device) -> Tensor:
    """That each readable image gets its own label, by its cosines to the means of the other images."""
    if not (pixels := decode_readable(sample.images, backbone.preprocessing)):
        return torch.zeros(2)
    features = F.normalize(Encoder(backbone, device)(list(pixels.values())).cpu())
    features = F.normalize(features - features.mean(0))
    classes, labels = torch.from_numpy(sample.numbers[list(pixels)]).unique(return_inverse=True)
    sums = group_sums(features, labels, len(classes))
    to_own = (features * F.normalize(sums[labels] - features)).sum(1, keepdim=True)
    cosines = (features @ F.normalize(sums).T).scatter(1, labels[:, None], to_own)
    return (SHARPNESS * cosines).softmax(1).gather(1, labels[:, None])[:, 0]
