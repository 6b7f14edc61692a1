"""From a SPEC such as `timm:resnet18.a1_in1k` to a frozen network with real weights."""

from pathlib import Path

import torch
from torch import Tensor

from icon_core.errors import IconError, check_limit
from icon_pipeline.backbones import libraries, own_module
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.borrowing import hash_of_weights, probe_images, probe_output_of
from icon_pipeline.backbones.registry import LIBRARIES, BackboneRequest, Pretrained, TextTower
from icon_pipeline.backbones.updates import Update
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.environment.extras import import_all_of, require
from icon_pipeline.environment.failures import explained
from icon_pipeline.schema.features import BackboneIdentity, FeatureSource
from icon_pipeline.schema.sameness import conflicts
from icon_pipeline.storage.pointers import refuse_pointer
from icon_pipeline.storage.presence import absent


def split_spec(spec: str) -> tuple[str, str]:
    import_all_of(libraries)
    prefix, _, name = spec.partition(":")
    if prefix not in LIBRARIES or not name:
        usages = ", ".join(library.usage for library in LIBRARIES.values())
        raise IconError(f"{spec!r} is no model spec. Write one of: {usages}.")
    if extra := LIBRARIES[prefix].extra:
        require(extra, spec)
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
            loaded = LIBRARIES[prefix].load(BackboneRequest(name, weights, image_size, activation))
    except IconError:
        for file in Path(name.removeprefix("local-dir:")).glob("*"):
            refuse_pointer(file)
        raise
    network, size = loaded.network.eval().requires_grad_(False), loaded.preprocessing.size

    probe = probe_images(size)
    with explained(f"run {spec} at {size} px", "Try another --image-size."), torch.autocast("cpu", enabled=False):
        expected = network(probe)
    but_positions = (t for key, t in network.state_dict().items() if "pos_" not in key and "position" not in key)
    identity = BackboneIdentity(
        spec=spec,
        weights_hash=hash_of_weights(but_positions),
        all_weights_hash=loaded.all_weights_hash,
        activation=loaded.activation,
        preprocessing=loaded.preprocessing,
        update=None,
        probe_output=probe_output_of(expected),
    )
    vit = _checked_vit(loaded, probe, expected)
    return Backbone(identity, weights, loaded.own_size, network, vit, loaded.text_tower)


def load_recorded_backbone(
    identity: BackboneIdentity, update: Update, weights: Path | None, spec: str | None = None
) -> Backbone:
    """The backbone that made some stored features, from `spec` if it has moved. Refuses any other."""
    spec = spec or identity.spec
    if spec.startswith(own_module.PREFIX):
        raise IconError(
            f"These features are from your own {spec}, which is not stored. "
            "In Python, give it to load_model(path, backbone=module) or to extract."
        )
    backbone = load_backbone(spec, weights, None if update else identity.preprocessing.size, identity.activation)
    backbone = with_recorded_update(backbone, identity, update).resizing(identity.preprocessing.resize)
    backbone = backbone.joining(identity.inner)
    if changed := conflicts(identity, backbone.identity):
        raise IconError(
            f"This {spec} is not the one that made the features ({'; '.join(changed)}). "
            "Give the original weights with --weights, or their folder with --backbone."
        )
    return backbone.reading_as(identity)


def load_text_tower_of(source: FeatureSource | None, method: str) -> TextTower:
    """That of the backbone that made some stored features. Tuning and another image size leave it as it was."""
    if source and source.backbone and not source.backbone.spec.startswith(own_module.PREFIX):
        weights = Path(source.weights_file) if source.weights_file else None
        backbone = load_backbone(source.backbone.spec, weights, activation=source.backbone.activation)
        if backbone.identity.weights_hash != source.backbone.weights_hash:
            raise IconError(f"This {backbone.spec} is not the one that made the features: its weights differ.")
        if backbone.text_tower:
            return backbone.text_tower
    raise IconError(
        f"{method} learns through the backbone's text tower, and these features have none on record. "
        "Use icon extract, or name their --backbone in icon import."
    )


def with_recorded_update(backbone: Backbone, identity: BackboneIdentity, update: Update) -> Backbone:
    """Other weights are left as they are, for the caller to refuse by name."""
    if update and backbone.identity.weights_hash == identity.weights_hash:
        return backbone.tuned(update, identity.preprocessing.size)
    return backbone


def _checked_vit(loaded: Pretrained, probe: Tensor, expected: Tensor) -> ViT | None:
    """Our ViT reads the library's layers by name, so it serves only where it gives the library's answer."""
    if loaded.as_vit is None:
        return None
    try:
        vit = loaded.as_vit().eval().requires_grad_(False)
        return vit if (vit(probe) - expected).norm() <= 1e-3 * expected.norm() else None
    except (AttributeError, RuntimeError, TypeError):
        return None
