"""From a SPEC such as `timm:resnet18.a1_in1k`, a stored description or a user's own module, to a frozen network."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from icon_core.errors import IconError, check_limit
from icon_core.learner import plain_torch
from icon_pipeline.backbones import base
from icon_pipeline.backbones.base import Backbone, probe_images
from icon_pipeline.backbones.hf import load_hf
from icon_pipeline.backbones.open_clip import load_open_clip
from icon_pipeline.backbones.timm import load_timm
from icon_pipeline.backbones.vit import Update, ViT
from icon_pipeline.description import BackboneIdentity, EncoderDescription, Preprocessing, conflicts
from icon_pipeline.devices import CPU
from icon_pipeline.environment import explained, log
from icon_pipeline.io import Json, absent, refuse_pointer

LIBRARIES = {"open_clip": load_open_clip, "timm": load_timm, "hf": load_hf}
SpecOrNetwork = str | nn.Module | Backbone
MODULE_PREFIX = "module:"
UNNORMALISED = {"interpolation": "bilinear", "mean": (0, 0, 0), "std": (1, 1, 1)}
# These only lead from an image to floats from 0 to 1.
CONVERSIONS = ("ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "MaybeToTensor", "RGB")


def split_spec(spec: str) -> tuple[str, str]:
    prefix, _, name = spec.partition(":")
    if prefix not in LIBRARIES or not name:
        raise IconError(f"{spec!r} is no model spec. Write open_clip:ARCHITECTURE/TAG, timm:NAME or hf:REPO.")
    return prefix, name


@torch.no_grad()
def load_backbone(
    spec: str, weights: Path | None = None, image_size: int | None = None, activation: str | None = None
) -> Backbone:
    prefix, name = split_spec(spec)
    if weights is not None and not weights.is_file():
        raise absent("weights file", weights)
    if image_size is not None:
        check_limit("pixels a side", image_size, "--image-size")
    weights = weights and weights.absolute()
    remedy = "Check the name that --backbone gives, or give this model's weights (.safetensors) with --weights FILE."
    if weights:
        remedy = f"Check that {weights} is whole, and holds the weights of the model that --backbone names."
    try:
        with explained(f"load {spec}", remedy):
            loaded = LIBRARIES[prefix](base.BackboneRequest(name, weights, image_size, activation))
    except IconError:
        for file in Path(name.removeprefix("local-dir:")).glob("*"):
            refuse_pointer(file)
        raise
    network = loaded.network.eval().requires_grad_(False)
    size = loaded.preprocessing.size

    probe = probe_images(size)
    with explained(f"run {spec} at {size} px", "Try another --image-size."), plain_torch(CPU):
        expected = network(probe)
    but_positions = (t for key, t in network.state_dict().items() if "pos_" not in key and "position" not in key)
    identity = BackboneIdentity(
        spec=spec,
        weights_hash=base.hash_of_weights(but_positions),
        all_weights_hash=loaded.all_weights_hash,
        activation=loaded.activation,
        preprocessing=loaded.preprocessing,
        probe_output=base.probe_output_of(expected),
    )
    ours = _checked_vit(loaded, probe, expected)
    return Backbone(identity, weights, loaded.own_size, expected.shape[1], network, ours, loaded.text_tower)


def load_described_backbone(
    description: EncoderDescription, update: Update, weights: Path | None = None, source: SpecOrNetwork | None = None
) -> Backbone:
    """The one that made some stored features, from `weights` and `source` if it has moved. Refuses any other."""
    if (identity := description.backbone) is None:
        raise IconError(
            "These features are from an unknown backbone. Name it with --backbone, or in Python give save() its cache."
        )
    source = identity.spec if source is None else source
    if not isinstance(source, str):
        backbone = source if isinstance(source, Backbone) else module_backbone(source, identity.preprocessing)
    elif source.startswith(MODULE_PREFIX):
        raise IconError(f"Your own {source} is not stored. In Python, give it to load_model(path, backbone=module).")
    else:
        if not weights and source == identity.spec and Path(description.weights_file or "").is_file():
            weights = Path(description.weights_file or "")
        backbone = load_backbone(source, weights, None if update else identity.preprocessing.size, identity.activation)
    if backbone.identity.weights_hash == identity.weights_hash:  # other weights are refused below, by name
        backbone = backbone.tuned(update, identity.preprocessing.size) if update else backbone
        backbone = backbone.resizing(identity.preprocessing.resize).joining(identity.inner)
    if changed := conflicts(identity, backbone.identity):
        raise IconError(
            f"This {backbone.spec} is not the one that made the features ({'; '.join(changed)}). "
            "Give the original weights with --weights, or their folder with --backbone."
        )
    return replace(backbone, identity=identity.changed(spec=backbone.spec))


def backbone_of_width(spec: str, weights: Path | None, dimensions: int) -> Backbone:
    """For features of which nothing else is on record, as `icon extract` makes them by default."""
    backbone = load_backbone(spec, weights)
    if backbone.vit and backbone.dimensions != dimensions:
        backbone = backbone.with_inner_part()
    if backbone.dimensions != dimensions:
        raise IconError(f"{spec} gives features of {backbone.dimensions} dimensions, and the model takes {dimensions}.")
    log.info(f"The model's backbone is not on record, so only the width of {spec} was checked.")
    return backbone


def load_text_tower_of(source: EncoderDescription | None, method: str) -> base.TextTower:
    """That of the backbone that made some stored features. Tuning and another image size leave it as it was."""
    if source and source.backbone and not source.backbone.spec.startswith(MODULE_PREFIX):
        weights = Path(source.weights_file) if source.weights_file else None
        backbone = load_backbone(source.backbone.spec, weights, activation=source.backbone.activation)
        if backbone.identity.weights_hash != source.backbone.weights_hash:
            raise IconError(f"This {backbone.spec} is not the one that made the features: its weights differ.")
        if backbone.text_tower:
            return backbone.text_tower
    raise IconError(f"{method} needs a text tower, and these features have none. Give icon import their --backbone.")


def _checked_vit(loaded: base.Pretrained, probe: Tensor, expected: Tensor) -> ViT | None:
    """Our ViT reads the library's layers by name, so it serves only where it gives the library's answer."""
    if loaded.as_vit is None:
        return None
    try:
        ours = loaded.as_vit().eval().requires_grad_(False)
        return ours if (ours(probe) - expected).norm() <= 1e-3 * expected.norm() else None
    except (AttributeError, RuntimeError, TypeError):
        return None


@torch.no_grad()
def module_backbone(module: nn.Module, preprocessing: Preprocessing) -> Backbone:
    """Works on a copy, so that the caller's module keeps its device and its mode."""
    network = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)
    spec = MODULE_PREFIX + type(module).__name__
    with explained(f"run {spec} at {preprocessing.size} px", "Check its preprocessing."), plain_torch(CPU):
        features = network(probe_images(preprocessing.size, 2))
    if not isinstance(features, Tensor) or features.ndim != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise IconError(f"A backbone must give one tensor (images, dimensions), and {spec} gives {found}.")
    weights = base.hash_of_weights(network.state_dict().values())
    marks: Json = {"weights_hash": weights, "all_weights_hash": weights, "probe_output": base.probe_output_of(features)}
    identity = BackboneIdentity(spec=spec, activation="other", preprocessing=preprocessing, **marks)
    return Backbone(identity, None, preprocessing.size, features.shape[1], network, None, None)


def read_preprocessing(given: Any) -> Preprocessing:
    if given is None:
        raise IconError("A module needs preprocessing: a torchvision transform, or a dict with size, mean and std.")
    fields = given if isinstance(given, Mapping) else _fields_of(given)
    try:
        return Preprocessing.model_validate({**UNNORMALISED, **fields})
    except ValidationError as error:
        fault = error.errors()[0]
        raise IconError(f"The preprocessing's {fault['loc'][0]} is wrong: {fault['msg']}.") from error


def _fields_of(transform: Any) -> dict[str, Any]:
    if hasattr(transform, "crop_size"):  # as a torchvision model's weights give it
        crop = {"size": transform.crop_size[0], "cropped_from": transform.resize_size[0]}
        return crop | {"interpolation": transform.interpolation.value, "mean": transform.mean, "std": transform.std}
    fields: dict[str, Any] = {}
    for step in getattr(transform, "transforms", [transform]):
        kind = type(step).__name__
        size = getattr(step, "size", None)
        sides = [size] if isinstance(size, int) else list(size or ())
        if kind == "Resize" and "size" not in fields and len(set(sides)) == 1:
            fields["interpolation"] = getattr(step.interpolation, "value", step.interpolation)
            fields |= {"size": sides[0], "resize": "shortest" if len(sides) == 1 else "squash"}
        elif kind == "CenterCrop" and len(set(sides)) == 1 and sides[0] <= fields.get("size", 0):
            fields |= {"size": sides[0], "cropped_from": fields["size"]}
        elif kind == "Normalize":
            fields |= {"mean": list(map(float, step.mean)), "std": list(map(float, step.std))}
        elif kind not in CONVERSIONS:
            raise IconError(f"A {kind} cannot be recorded, as resizing, a central crop and normalising can.")
    return fields
