"""Embeddings of class names."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.backbones import explained, load_backbone, split_spec
from icon_pipeline.backbones.base import Backbone, TextTower
from icon_pipeline.files import Json

DEFAULT_PROMPTS = ("a photo of a {}.",)
PROMPTS_AT_ONCE = 64


def text_settings(backbone: Backbone, encoder: str | None, prompts: Sequence[str]) -> Json | None:
    """How class texts will be embedded, or None where there will be none."""
    if encoder == "none" or (encoder is None and backbone.text_tower is None):
        if prompts:
            raise IconError("Prompts were given, and there is no text encoder. Add --text-encoder SPEC.")
        return None
    templates = [prompt.replace("{name}", "{}") for prompt in prompts or DEFAULT_PROMPTS]
    for template in templates:
        if "{}" not in template:
            raise IconError(f"The prompt {template!r} has no {{}} to mark where the class name goes.")
    encoder = encoder or backbone.spec
    return {"encoder": encoder, "prompts": templates, "aligned": encoder == backbone.spec}


def embed_classes(backbone: Backbone, settings: Json, names: Sequence[str]) -> NDArray[np.float32]:
    """For each class, the direction of the mean of its prompts' unit embeddings."""
    prompts = [template.replace("{}", name) for name in names for template in settings["prompts"]]
    spec = settings["encoder"]
    with (
        explained(f"embed the class names with {spec}", "Choose another --text-encoder, or none."),
        torch.no_grad(),
    ):
        tower = _tower(backbone, spec)
        batches = [tower(prompts[start : start + PROMPTS_AT_ONCE]) for start in range(0, len(prompts), PROMPTS_AT_ONCE)]
    embeddings = F.normalize(torch.cat(batches).float(), dim=1).view(len(names), len(settings["prompts"]), -1)
    return F.normalize(embeddings.mean(1), dim=1).numpy()


def _tower(backbone: Backbone, spec: str) -> TextTower:
    library, name = split_spec(spec)
    if spec != backbone.spec and library == "hf":
        from icon_pipeline.backbones.hf_models import load_text_tower

        return load_text_tower(name)
    tower = (backbone if spec == backbone.spec else load_backbone(spec)).text_tower
    if tower is None:
        raise IconError(f"{spec} has no text tower, so it cannot be the --text-encoder.")
    return tower
