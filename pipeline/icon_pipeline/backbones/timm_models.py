"""Backbones from timm."""

from pathlib import Path

import timm
from timm.data import resolve_model_data_config

from icon_pipeline.backbones.base import Backbone, Preprocessing, require_all_weights


def load(name: str, weights: Path | None, image_size: int | None) -> Backbone:
    model = timm.create_model(name, pretrained=weights is None, num_classes=0).eval()
    if weights:
        # timm's own loader goes lenient once the classifier is dropped, and would leave layers random.
        state = timm.models.load_state_dict(str(weights))
        require_all_weights(model.load_state_dict(state, strict=False).missing_keys)
    config = resolve_model_data_config(model)
    size = image_size or config["input_size"][-1]
    if size != config["input_size"][-1] and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    kinds = {type(module).__name__ for module in model.modules()}
    return Backbone(
        f"timm:{name}",
        weights,
        Preprocessing(size, config["interpolation"], tuple(config["mean"]), tuple(config["std"])),
        next((kind for kind in ("QuickGELU", "GELU", "SiLU", "ReLU") if kind in kinds), "other"),
        model,
    )
