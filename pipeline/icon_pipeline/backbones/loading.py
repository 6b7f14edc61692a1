"""From a SPEC such as `timm:resnet18.a1_in1k`, a stored description or a user's own module, to a frozen network."""

import copy
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from icon_core.errors import IconError, check_limit
from icon_core.learner import plain_torch
from icon_core.optimisation import linear_of, with_replaced
from icon_pipeline.backbones import base, vit
from icon_pipeline.backbones.base import Backbone, probe_images
from icon_pipeline.backbones.hf import load_hf
from icon_pipeline.backbones.open_clip import load_open_clip
from icon_pipeline.backbones.timm import load_timm
from icon_pipeline.backbones.vit import Update, ViT
from icon_pipeline.description import BackboneIdentity, EncoderDescription, Preprocessing, conflicts
from icon_pipeline.devices import CPU
from icon_pipeline.digests import digest
from icon_pipeline.environment import explained
from icon_pipeline.io import Json, absent, kept_path, make_room_beside, refuse_pointer
from icon_pipeline.migrations import VERIFIED_BACKBONE
from icon_pipeline.tensor_files import read_arrays, write_tensors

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
    return Backbone(identity, weights, loaded.own_size, network, ours, loaded.text_tower)


def load_described_backbone(
    description: EncoderDescription, update: Update, weights: Path | None = None, source: SpecOrNetwork | None = None
) -> Backbone:
    """The one that made some stored features, from `weights` and `source` if it has moved. Refuses any other."""
    if (identity := description.backbone) is None:
        raise IconError("These features are from an unknown backbone. Give icon import their --backbone, and train.")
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
    return Backbone(identity, None, preprocessing.size, network, None, None)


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


class QuickGelu(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * torch.sigmoid(1.702 * inputs)


class Gain(nn.Module):
    def __init__(self, gains: nn.Parameter) -> None:
        super().__init__()
        self.gains = gains

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.gains


# All that a kept file may build.
OURS = vit.ViT, vit.Stem, vit.Block, vit.AllTokens, vit.ClassToken, vit.AttentionPool, QuickGelu, Gain


PLAIN = (*OURS, nn.Identity, nn.GELU, nn.Linear, nn.LayerNorm, nn.Sequential, nn.ModuleList)


def image_tower(identity: BackboneIdentity, weights: Path | None, load: Callable[[], Backbone]) -> Backbone:
    """What `load` gives, perhaps without its text tower. It is called again once local weights or our code change.

    A ViT is kept once it has been verified, so that later commands need not import its library.
    """
    local = Path(identity.spec.split(":", 1)[-1].removeprefix("local-dir:"))
    files = [Path(__file__), Path(vit.__file__), weights, *(sorted(local.iterdir()) if local.is_dir() else ())]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file and file.is_file()]
    path = kept_path(f"backbone-{digest(identity.of_the_network())}")
    made_from = digest(stamps, torch.__version__)
    with suppress(OSError, IconError), torch.serialization.safe_globals(list(PLAIN)):
        header, tensors = read_arrays(path, "", VERIFIED_BACKBONE, "pt")
        if header["made_from"] == made_from:
            network = torch.load(io.BytesIO(tensors["network"].numpy().data), weights_only=True)
            return Backbone(identity, weights, header["own_size"], network, network, None)
    backbone = load()
    with suppress(OSError, NotImplementedError):  # it then takes as long the next time
        _keep(backbone, path, made_from)
    return backbone


@torch.no_grad()
def _keep(backbone: Backbone, path: Path, made_from: str) -> None:
    if backbone.vit is None:
        return
    network = _with_plain_layers(backbone.vit).eval()
    probe = probe_images(backbone.preprocessing.size)
    if torch.allclose(network(probe), backbone.vit(probe), rtol=1e-4, atol=1e-5):
        torch.save(network, content := io.BytesIO())
        tensors = {"network": torch.frombuffer(content.getbuffer(), dtype=torch.uint8)}
        write_tensors(path, {"own_size": backbone.own_size, "made_from": made_from}, tensors, VERIFIED_BACKBONE)
        make_room_beside(path)


def _with_plain_layers(layer: nn.Module) -> nn.Module:
    """A guess for a library's own class, which the caller checks."""
    children = list(layer.children())
    parameters = list(layer.parameters())
    if type(layer) in PLAIN:
        return with_replaced(layer, {child: _with_plain_layers(child) for child in children})
    if isinstance(layer, nn.Linear):
        return linear_of(layer.weight, layer.bias)
    if isinstance(layer, nn.LayerNorm):
        norm = nn.LayerNorm(list(layer.normalized_shape), layer.eps)
        norm.weight = layer.weight
        norm.bias = layer.bias
        return norm
    if len(linears := [child for child in children if isinstance(child, nn.Linear)]) == 2:  # an MLP
        between = [child for child in children if child not in linears]
        return _with_plain_layers(nn.Sequential(linears[0], *between, linears[1]))
    if len(parameters) == 1:
        return Gain(parameters[0])
    probe = torch.linspace(-4, 4, 64).view(1, 8, 8)
    if not parameters and (found := layer(probe.clone())).shape == probe.shape:
        for function in (nn.Identity(), nn.GELU(), nn.GELU("tanh"), QuickGelu()):
            if torch.allclose(function(probe), found, atol=1e-6):
                return function
    raise NotImplementedError
