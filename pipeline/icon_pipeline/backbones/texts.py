"""Embeddings of class names, and the text tower for the methods that learn prompts through it."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from icon_core.errors import IconError, some
from icon_pipeline.backbones.base import Backbone, TextTower
from icon_pipeline.backbones.hf import hf_text_tower
from icon_pipeline.backbones.loading import load_backbone, split_spec
from icon_pipeline.data.published import imagenet_names
from icon_pipeline.description import TextSettings
from icon_pipeline.environment import explained, warn

WORDNET_ID = r"n\d{8}"
ANY_ID = re.compile(r"(n|c|id|class|label|category)?[\W_]*\d[\d\W_]*", re.IGNORECASE)
DEFAULT_PROMPTS = ("a photo of a {}.",)
PROMPTS_AT_ONCE = 64
PLAIN_PROMPT = ("a", "photo", "of", "a")
TEXTS_AT_ONCE = 48  # more are computed again in the backward pass, or their activations would fill the memory


def spoken(name: str) -> str:
    """An ImageNet class's WordNet id gives way to its name, also where `distinct_names` has added it."""
    if re.fullmatch(WORDNET_ID, name):
        return imagenet_names().get(name, name)
    return re.sub(rf" \({WORDNET_ID}\)$", "", name).replace("_", " ")


def warn_of_ids(names: Sequence[str]) -> None:
    if ids := [name for name in names if ANY_ID.fullmatch(spoken(name))]:
        warn(f"a text encoder can make nothing of class names such as {some(ids, 3)}. Give --class-names FILE.")


def text_settings(backbone: Backbone, encoder: str | None, prompts: Sequence[str]) -> TextSettings | None:
    """How class texts will be embedded, or None where there will be none."""
    if encoder == "none" or (encoder is None and backbone.text_tower is None):
        if prompts:
            raise IconError("Prompts were given, and there is no text encoder. Add --text-encoder SPEC.")
        return None
    templates = list(prompts or DEFAULT_PROMPTS)
    for template in templates:
        if "{}" not in template:
            raise IconError(f"The prompt {template!r} has no {{}} to mark where the class name goes.")
    encoder = encoder or backbone.spec
    return TextSettings(encoder=encoder, prompts=templates, aligned=encoder == backbone.spec)


def embed_classes(backbone: Backbone, settings: TextSettings, names: Sequence[str]) -> NDArray[np.float32]:
    """For each class, the direction of the mean of its prompts' unit embeddings."""
    spec = settings.encoder
    templates = settings.prompts
    assert spec and templates
    warn_of_ids(names)
    prompts = [template.replace("{}", spoken(name)) for name in names for template in templates]
    with explained(f"embed the class names with {spec}", "Choose another --text-encoder, or none."), torch.no_grad():
        tower = backbone.text_tower
        if not settings.aligned:
            library, name = split_spec(spec)
            tower = hf_text_tower(name) if library == "hf" else load_backbone(spec).text_tower
        if tower is None:
            raise IconError(f"{spec} has no text tower, so it cannot be the --text-encoder.")
        batches = [tower.embed(prompts[at : at + PROMPTS_AT_ONCE]) for at in range(0, len(prompts), PROMPTS_AT_ONCE)]
    embeddings = F.normalize(torch.cat(batches).float(), dim=1).view(len(names), len(templates), -1)
    return F.normalize(embeddings.mean(1), dim=1).numpy()


class Prompter:
    """The core's `PromptTower`."""

    def __init__(self, tower: TextTower, device: torch.device) -> None:
        self.tower = tower
        self.width = tower.words.embedding_dim
        self.names: Sequence[str] = ()
        tower.network.requires_grad_(False).to(device)
        tokens: list[Tensor] = []
        with tower.words.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])):
            tower.embed(["a", "of"])
        self.first_word = int((tokens[0][0] != tokens[0][1]).byte().argmax())  # after a start token, if there is one

    def __call__(self, prompts: Tensor, classes: Tensor | None) -> Tensor:
        names = [""] if classes is None else [self.names[label] for label in classes.tolist()]
        plain = (PLAIN_PROMPT * prompts.shape[1])[-prompts.shape[1] :]
        texts = [" ".join([*plain, name]).strip() + "." for name in names] * len(prompts)
        offsets = prompts.repeat_interleave(len(names), 0)
        parts = []
        embed = partial(checkpoint, self._embed, use_reentrant=False) if len(texts) > TEXTS_AT_ONCE else self._embed
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            parts.append(embed(texts[start : start + TEXTS_AT_ONCE], offsets[start : start + TEXTS_AT_ONCE]))
        return torch.cat(parts).view(len(prompts), len(names), -1)

    def _embed(self, texts: list[str], offsets: Tensor) -> Tensor:
        def shifted(_: object, __: object, words: Tensor) -> Tensor:
            after = words.shape[1] - self.first_word - offsets.shape[1]
            return words + F.pad(offsets, (0, 0, self.first_word, after))

        with self.tower.words.register_forward_hook(shifted):
            return self.tower.embed(texts)
