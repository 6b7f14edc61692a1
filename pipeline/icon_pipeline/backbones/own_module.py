"""A user's own `nn.Module` as a backbone. Its weights are hashed, and are not stored."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.borrowing import hash_of_weights, probe_images, probe_output_of
from icon_pipeline.environment.failures import explained
from icon_pipeline.schema.features import BackboneIdentity, Preprocessing
from icon_pipeline.schema.sameness import conflicts

PREFIX = "module:"
UNNORMALISED = {"interpolation": "bilinear", "mean": (0, 0, 0), "std": (1, 1, 1)}
# These only lead from an image to floats from 0 to 1.
CONVERSIONS = ("ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "MaybeToTensor", "RGB")


@torch.no_grad()
def module_backbone(module: nn.Module, preprocessing: Preprocessing) -> Backbone:
    """Works on a copy, so that the caller's module keeps its device and its mode."""
    network, spec = copy.deepcopy(module).cpu().float().eval().requires_grad_(False), PREFIX + type(module).__name__
    with (
        explained(f"run {spec} at {preprocessing.size} px", "Check its preprocessing."),
        torch.autocast("cpu", enabled=False),
    ):
        features = network(probe_images(preprocessing.size, 2))
    if not isinstance(features, Tensor) or features.ndim != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise IconError(f"A backbone must give one tensor (images, dimensions), and {spec} gives {found}.")
    weights = hash_of_weights(network.state_dict().values())
    identity = BackboneIdentity(
        spec=spec,
        weights_hash=weights,
        all_weights_hash=weights,
        activation="other",
        preprocessing=preprocessing,
        update=None,
        probe_output=probe_output_of(features),
    )
    return Backbone(identity, None, preprocessing.size, network, None, None)


def recorded_module(module: nn.Module, identity: BackboneIdentity | None) -> Backbone:
    if identity is None:
        raise IconError("This model was trained on features from an unknown backbone, so it cannot read images.")
    backbone = module_backbone(module, identity.preprocessing)
    if changed := conflicts(identity, backbone.identity):
        raise IconError(f"This module is not the one that made the features ({'; '.join(changed)}).")
    return backbone.reading_as(identity)


def read_preprocessing(given: Any) -> Preprocessing:
    """From a dict of its fields, or from a torchvision transform."""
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
        kind, size = type(step).__name__, getattr(step, "size", None)
        sides = [size] if isinstance(size, int) else list(size or ())
        if kind == "Resize" and "size" not in fields and len(set(sides)) == 1:
            fields["interpolation"] = getattr(step.interpolation, "value", step.interpolation)
            fields |= {"size": sides[0], "resize": "shortest" if len(sides) == 1 else "squash"}
        elif kind == "CenterCrop" and len(set(sides)) == 1 and sides[0] <= fields.get("size", 0):
            fields |= {"size": sides[0], "cropped_from": fields["size"]}
        elif kind == "Normalize":
            fields |= {"mean": list(map(float, step.mean)), "std": list(map(float, step.std))}
        elif kind not in CONVERSIONS:
            raise IconError(
                f"The preprocessing has a {kind} that cannot be recorded. It may resize, then crop a central square, "
                "and normalise. Put anything else into the module."
            )
    return fields
