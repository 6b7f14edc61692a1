"""Embeddings of class names."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.backbones import load_backbone, split_spec
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.libraries.hf import load_text_tower
from icon_pipeline.backbones.registry import TextTower
from icon_pipeline.datasets.class_texts import prompt_for, warn_of_ids
from icon_pipeline.environment.failures import explained
from icon_pipeline.schema.features import TextSettings

DEFAULT_PROMPTS = ("a photo of a {}.",)
PROMPTS_AT_ONCE = 64


def text_settings(backbone: Backbone, encoder: str | None, prompts: Sequence[str]) -> TextSettings | None:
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
    return TextSettings(encoder=encoder, prompts=templates, aligned=encoder == backbone.spec)


def embed_classes(backbone: Backbone, settings: TextSettings, names: Sequence[str]) -> NDArray[np.float32]:
    """For each class, the direction of the mean of its prompts' unit embeddings."""
    spec, templates = settings.encoder, settings.prompts
    assert spec and templates
    warn_of_ids(names)
    prompts = [prompt_for(template, name) for name in names for template in templates]
    with explained(f"embed the class names with {spec}", "Choose another --text-encoder, or none."), torch.no_grad():
        tower = backbone.text_tower if settings.aligned else _other_tower(spec)
        if tower is None:
            raise IconError(f"{spec} has no text tower, so it cannot be the --text-encoder.")
        batches = [tower.embed(prompts[at : at + PROMPTS_AT_ONCE]) for at in range(0, len(prompts), PROMPTS_AT_ONCE)]
    embeddings = F.normalize(torch.cat(batches).float(), dim=1).view(len(names), len(templates), -1)
    return F.normalize(embeddings.mean(1), dim=1).numpy()


def _other_tower(spec: str) -> TextTower | None:
    prefix, name = split_spec(spec)
    return load_text_tower(name) if prefix == "hf" else load_backbone(spec).text_tower
