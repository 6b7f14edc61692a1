"""`icon explain`: what in an image spoke for the model's label."""

import io
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from pydantic import Field
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.learner import plain_torch
from icon_core.methods.icon.state import IconState
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.vit import EvenParts
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.images import thumbnail
from icon_pipeline.devices import CPU
from icon_pipeline.encode.encoder import Encoded, report_unreadable
from icon_pipeline.encode.pixels import Pixels, Uploader, decode
from icon_pipeline.environment import explained, progress
from icon_pipeline.io import as_text
from icon_pipeline.model.model import Model
from icon_pipeline.operations.prediction import Prediction, features_of, predictions, rows_in, with_folders_listed
from icon_pipeline.records import Frozen

STEPS = 16
NEIGHBOURS = 4
MOST_IMAGES = 200


class Neighbour(Frozen):
    id: str  # in the cache
    label: str
    cosine: float
    jpeg: bytes | None = Field(exclude=True)


class Explanation(Prediction):
    """Its `top` has the label and the runner-up."""

    heat: list[list[float]]  # top row first, over the square that the backbone saw. The strongest is 1 or -1
    nearest: list[Neighbour]
    seen: bytes = Field(exclude=True)  # that square, as a JPEG
    heated: bytes = Field(exclude=True)


def explain(model: Model, paths: Sequence[Path], cache: Path | None) -> list[Explanation]:
    if model.has_tags:
        raise IconError("A heat map shows what spoke for an image's one label, and this model gives tags.")
    if len(files := with_folders_listed(list(map(str, paths)))) > MOST_IMAGES:
        raise IconError(f"One page explains up to {MOST_IMAGES} images, and these are {len(files):,}. Name fewer.")
    train = rows_in(cache, "train", model) if cache else None
    encoded = features_of(model, files, [])
    report_unreadable(list(map(as_text, files)), encoded.left_out, len(encoded.left_out) == len(files))
    return explanations(model, files, encoded, train)


def explanations(model: Model, files: Sequence[str], encoded: Encoded, train: Rows | None) -> list[Explanation]:
    """Of the files that can be read."""
    if model.class_count < 2:
        raise IconError("This model has one class, so nothing in an image speaks for it.")
    backbone = model.load_backbone()
    entries = predictions(model, encoded, list(map(as_text, files)), 2, None)
    found = []
    with progress("Explaining", len(files), "images") as advance:
        for file, entry, feature in zip(files, entries, encoded.features, strict=True):
            if entry.label and not isinstance(pixels := decode(file, backbone.preprocessing), str):
                with explained(f"explain {model.method} on {backbone.spec}", "Both must have gradients."):
                    heat = heat_of(model, backbone, pixels, model.all_names.index(entry.label))
                nearest = _nearest(train, torch.from_numpy(feature)) if train else []
                seen, heated = map(_jpeg, (Image.fromarray(pixels), _heated(pixels, heat)))
                cells = heat.double().round(decimals=4).tolist()
                found.append(Explanation(**dict(entry), heat=cells, nearest=nearest, seen=seen, heated=heated))
            advance(1)
    return found


def heat_of(model: Model, backbone: Backbone, pixels: Pixels, label: int) -> Tensor:
    """To first order, what the label's log-odds would lose if a place were as the image is on average.

    That is the gradient times the place's difference from the mean, added up over the backbone's layers.
    """
    with plain_torch(CPU), torch.enable_grad():
        images = Uploader(backbone.preprocessing, CPU)([pixels]).requires_grad_()
        features, layers = _traced(backbone.merging(0), images)
        features = EvenParts(backbone.inner_dimensions)(features)
        gradients = torch.autograd.grad(
            features, layers, _pull(model, features.detach(), label), materialize_grads=True
        )
    grids = [(_grid(one.detach()), _grid(gradient)) for one, gradient in zip(layers, gradients, strict=True)]
    heats = [((values - values.mean((1, 2), keepdim=True)) * gradient).sum(0) for values, gradient in grids]
    # A finer layer than the last two knows edges, and no things.
    sides = sorted({len(heat) for heat in heats})[:2]
    alike = (F.interpolate(h[None, None] * len(h) ** 2, sides[-1], mode="bilinear") for h in heats if len(h) in sides)
    total = torch.cat(list(alike)).sum((0, 1))
    return total / total.abs().max().clamp_min(1e-30)


def _pull(model: Model, feature: Tensor, label: int) -> Tensor:
    """The gradient of the label's log-odds, as a mean along the way from the other classes to this feature.

    At the feature alone, the score of a clear case has levelled off, and its gradient is noise.
    """
    start = feature
    if isinstance(learner := model.learner, IconState) and len(model.class_names) > 1:
        means = learner.input_map.inverse(learner.statistics.moments.means)
        start = means[torch.arange(len(means)) != label].mean(0) * feature[:, : model.space.own_dimensions].norm()
    way = start.lerp(feature, torch.linspace(0, 1, STEPS)[:, None]).requires_grad_()
    scores = model.scores(way)
    odds = scores[:, label] - scores[:, torch.arange(scores.shape[1]) != label].logsumexp(1)
    return torch.autograd.grad(odds.mean(), way)[0].sum(0, keepdim=True)


def _traced(network: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The features, and a transformer's tokens on both sides of each norm, or else the last map of each size."""
    tokens: list[Tensor] = []
    maps = {images.shape[-1]: images}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(module, nn.LayerNorm) and inputs[0].ndim == 3 and inputs[0].shape[1] >= 4:
            tokens.extend((inputs[0], output))
        elif isinstance(output, Tensor) and output.ndim == 4 and output.requires_grad and output.shape[2] > 1:
            maps[output.shape[2]] = output

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(watch))
        features = network(images)
    return features, tokens or list(maps.values())


def _grid(layer: Tensor) -> Tensor:
    """(channels, side, side), without a class token."""
    if layer.ndim == 4:
        return layer[0] if layer.shape[2] == layer.shape[3] else layer[0].permute(2, 0, 1)
    side = math.isqrt(layer.shape[1])
    return layer[0, -(side**2) :].T.reshape(-1, side, side)


def _nearest(train: Rows, feature: Tensor) -> list[Neighbour]:
    parts = torch.from_numpy(train.features).split(4096)
    cosines = torch.cat([F.cosine_similarity(part.float(), feature[None].float()) for part in parts])
    return [
        Neighbour(
            id=train.ids[row],
            label=train.class_names[train.labels[row]],
            cosine=float(cosines[row]),
            jpeg=None if train.digests is None else thumbnail(train.paths[row], train.digests[row]),
        )
        for row in cosines.topk(min(NEIGHBOURS, len(cosines))).indices.tolist()
    ]


def _heated(pixels: Pixels, heat: Tensor) -> Image.Image:
    """In dim grey, and from red to yellow where it is hot."""
    levels = Image.fromarray((255 * heat.clamp_min(0) ** 0.7).byte().numpy())
    levels = levels.resize(pixels.shape[:2], Image.Resampling.BICUBIC)
    dim = Image.fromarray(np.asarray(Image.fromarray(pixels).convert("L")) // 3 * 2).convert("RGB")
    return Image.composite(ImageOps.colorize(levels, "red", "yellow", "orangered"), dim, levels)


def _jpeg(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()
