"""Backbones and text encoders from transformers."""

import tempfile
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor, nn

from icon_core.errors import IconError, some
from icon_pipeline.backbones.base import (
    Backbone,
    Preprocessing,
    TextTower,
    check_prompt_lengths,
    require_all_weights,
)
from icon_pipeline.backbones.vit import Block, Bound, ClassTokenViT, joined_linear

IMAGE_MODELS = ("vit", "dinov2", "dinov2_with_registers", "clip", "resnet")


def load(name: str, weights: Path | None, image_size: int | None) -> Backbone:
    model = _pretrained(name, weights)
    kind = model.config.model_type
    if kind not in IMAGE_MODELS:
        raise IconError(f"hf:{name} is a {kind} model. Supported: {some(IMAGE_MODELS)}; timm: has many more.")
    config = getattr(model.config, "vision_config", model.config)
    preprocessing = _preprocessing(name, image_size)
    options = {}
    if kind in ("vit", "clip"):
        options["interpolate_pos_encoding"] = preprocessing.size != config.image_size

    def run(module: nn.Module, images: Tensor) -> Any:
        return module(images, **options)

    tower: nn.Module
    if kind == "clip":
        pooled = Bound(model.vision_model, lambda module, images: run(module, images).pooler_output)
        tower = nn.Sequential(pooled, model.visual_projection)
    elif kind == "resnet":
        tower = Bound(model, lambda module, images: run(module, images).pooler_output.flatten(1))
    else:
        tower = Bound(model, lambda module, images: run(module, images).last_hidden_state[:, 0])
    try:
        shortcut = _class_token_model(model, config.num_attention_heads, run)
    except AttributeError:  # another family, or other layer names: the library's own forward serves
        shortcut = None
    text_tower = _text_tower(name, model) if kind == "clip" else None
    return Backbone(f"hf:{name}", weights, preprocessing, config.hidden_act, tower, shortcut, text_tower)


def load_text_tower(name: str) -> TextTower:
    return _text_tower(name, _pretrained(name, None))


def _pretrained(name: str, weights: Path | None) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if weights:
            transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).save_pretrained(folder)
            file_name = "model.safetensors" if weights.suffix == ".safetensors" else "pytorch_model.bin"
            Path(folder, file_name).symlink_to(weights.resolve())
        model, report = transformers.AutoModel.from_pretrained(
            folder if weights else name, dtype="float32", output_loading_info=True, trust_remote_code=False
        )
    require_all_weights(sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")))
    if model.config.model_type == "vit":
        model.pooler = None  # unused, and random in most checkpoints
    return model.eval()


def _preprocessing(name: str, image_size: int | None) -> Preprocessing:
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    sides = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    normalised = processor.do_normalize
    return Preprocessing(
        image_size or sides.get("height") or sides["shortest_edge"],
        Image.Resampling(processor.resample).name.lower(),
        tuple(processor.image_mean) if normalised else (0.0, 0.0, 0.0),
        tuple(processor.image_std) if normalised else (1.0, 1.0, 1.0),
    )


def _class_token_model(model: Any, heads: int, run: Any) -> ClassTokenViT:
    def qkv(attention: Any) -> nn.Linear:
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
        return joined_linear([part.weight for part in parts], biases)

    if model.config.model_type == "clip":
        vision = model.vision_model
        blocks = [
            Block(heads, (b.layer_norm1, b.layer_norm2), qkv(b.self_attn), b.self_attn.out_proj, b.mlp)
            for b in vision.encoder.layers
        ]
        stem = nn.Sequential(Bound(vision.embeddings, run), vision.pre_layrnorm)
        return ClassTokenViT(stem, blocks, nn.Sequential(vision.post_layernorm, model.visual_projection))
    if model.config.model_type == "vit":
        blocks = [
            Block(heads, (b.layernorm_before, b.layernorm_after), qkv(b.attention), b.attention.o_proj, b.mlp)
            for b in model.layers
        ]
    else:
        blocks = [
            Block(
                heads,
                (b.norm1, b.norm2),
                qkv(b.attention),
                b.attention.o_proj,
                b.mlp,
                (b.layer_scale1, b.layer_scale2),
            )
            for b in model.encoder.layer
        ]
    return ClassTokenViT(Bound(model.embeddings, run), blocks, model.layernorm)


def _text_tower(name: str, model: Any) -> TextTower:
    def embed(prompts: list[str]) -> Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokens = tokenizer(prompts, padding=True, return_tensors="pt")
        mask = tokens["attention_mask"]
        limit = getattr(model.config, "text_config", model.config).max_position_embeddings
        check_prompt_lengths(prompts, mask.sum(1).tolist(), limit)
        if model.config.model_type == "clip":
            embeddings: Tensor = model.text_projection(model.text_model(tokens["input_ids"], mask).pooler_output)
        else:
            embeddings = (model(**tokens).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return embeddings

    return embed
