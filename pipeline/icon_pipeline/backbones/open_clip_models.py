"""Backbones from open_clip."""

from pathlib import Path
from typing import Any

import open_clip
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn

from icon_core.errors import IconError, unknown
from icon_pipeline.backbones.base import Backbone, Preprocessing, check_prompt_lengths
from icon_pipeline.backbones.vit import Block, Bound, ClassTokenViT, joined_linear


def resolve(name: str, weights: Path | None) -> dict[str, Any]:
    """The arguments of `create_model_from_pretrained` for ARCHITECTURE/TAG, local-dir:PATH or hf-hub:REPO."""
    if name.startswith(("local-dir:", "hf-hub:")):
        if weights:
            raise IconError(f"open_clip:{name} brings its own weights. With --weights, name an architecture.")
        return {"model_name": name}
    architecture, _, tag = name.partition("/")
    if architecture not in open_clip.list_models():
        raise unknown("open_clip architecture", architecture, open_clip.list_models())
    if not tag and not weights:
        raise IconError(f"open_clip:{name} names no weights. Add a tag, as in {name}/openai, or give --weights.")
    published = open_clip.get_pretrained_cfg(architecture, tag) if tag else {}
    if tag and not published:
        raise unknown(f"{architecture} tag", tag, open_clip.list_pretrained_tags_by_model(architecture))
    # open_clip forgets a tag's activation, and with a weights file its preprocessing too.
    return {
        "model_name": architecture,
        "pretrained": str(weights) if weights else tag,
        "force_quick_gelu": bool(published.get("quick_gelu")),
        **{f"image_{key}": published.get(key) for key in ("mean", "std", "interpolation", "resize_mode")},
    }


def load(name: str, weights: Path | None, image_size: int | None) -> Backbone:
    arguments = resolve(name, weights)
    clip = open_clip.create_model_from_pretrained(**arguments, force_image_size=image_size, return_transform=False)
    clip.eval()
    config = open_clip.get_model_preprocess_cfg(clip)
    sides = {config["size"]} if isinstance(config["size"], int) else set(config["size"])
    if len(sides) > 1 or config["resize_mode"] not in ("shortest", "squash"):
        raise IconError(f"open_clip:{name} takes padded or oblong images, which icon does not support.")

    def text_tower(prompts: list[str]) -> Tensor:
        tokenizer = open_clip.get_tokenizer(arguments["model_name"])
        if isinstance(tokenizer, open_clip.SimpleTokenizer):
            lengths = [len(tokenizer.encode(prompt)) + 2 for prompt in prompts]
            check_prompt_lengths(prompts, lengths, tokenizer.context_length)
        embeddings: Tensor = clip.encode_text(tokenizer(prompts))
        return embeddings

    kinds = {type(module).__name__ for module in clip.visual.modules()}
    return Backbone(
        f"open_clip:{name}",
        weights,
        Preprocessing(
            sides.pop(),
            config["interpolation"],
            tuple(config["mean"]),
            tuple(config["std"]),
            config["resize_mode"],
        ),
        next((kind for kind in ("QuickGELU", "GELU", "ReLU") if kind in kinds), "other"),
        clip.visual,
        _class_token_model(clip.visual),
        text_tower,
    )


def _class_token_model(visual: Any) -> ClassTokenViT | None:
    if type(visual) is not VisionTransformer or visual.pool_type != "tok" or visual.attn_pool is not None:
        return None
    layers = visual.transformer.resblocks
    if any(type(layer) is not ResidualAttentionBlock for layer in layers):
        return None
    blocks = [
        Block(
            layer.attn.num_heads,
            (layer.ln_1, layer.ln_2),
            joined_linear([layer.attn.in_proj_weight], [layer.attn.in_proj_bias]),
            layer.attn.out_proj,
            layer.mlp,
            (layer.ls_1, layer.ls_2),
        )
        for layer in layers
    ]
    projection = nn.Linear(visual.proj.shape[0], visual.proj.shape[1], bias=False, device="meta")
    projection.weight = nn.Parameter(visual.proj.detach().T.contiguous())
    return ClassTokenViT(Bound(visual, VisionTransformer._embeds), blocks, nn.Sequential(visual.ln_post, projection))
