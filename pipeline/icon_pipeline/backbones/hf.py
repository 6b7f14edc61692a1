"""Backbones and text encoders from transformers."""

import functools
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.optimisation import linear_of
from icon_pipeline.backbones import base
from icon_pipeline.backbones.vit import AttentionPool, Block, ClassToken, Stem, ViT
from icon_pipeline.description import Preprocessing
from icon_pipeline.environment import is_downloaded

CLASS_TOKEN_KINDS = ("vit", "dinov2", "dinov2_with_registers")
IMAGE_TEXT_KINDS = ("clip", "siglip")
ALWAYS_CROPPED_KINDS = (*CLASS_TOKEN_KINDS, "clip", "resnet")  # whatever their processor does, as stored features are
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "vocab.txt", "merges.txt")


def load_hf(request: base.BackboneRequest) -> base.Pretrained:
    name = request.name
    model, saved_size = _pretrained(name, request.weights)
    kind = model.config.model_type
    if model.main_input_name != "pixel_values" and not hasattr(model, "get_image_features"):
        raise IconError(f"hf:{name} is a {kind} model, which takes no images.")
    config = getattr(model.config, "vision_config", model.config)
    own = _preprocessing(name, kind)
    own = own.changed(size=saved_size or own.size)
    size = request.image_size or own.size
    options = {}
    takes_the_option = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if takes_the_option and size != getattr(config, "image_size", size):
        options["interpolate_pos_encoding"] = True

    def pooled(module: Any, images: Tensor) -> Tensor:
        output = getattr(module, "get_image_features", module)(images, **options)
        features = output.last_hidden_state[:, 0] if kind in CLASS_TOKEN_KINDS else output.get("pooler_output")
        if features is None:
            raise IconError(f"hf:{name} is a {kind} model, which has no pooled output to use as a feature.")
        flat: Tensor = features.flatten(1)
        return flat

    def as_vit() -> ViT:
        offsets = getattr(model, "vision_model", model).embeddings(torch.zeros(1, 3, size, size), **options)[0]
        build = _image_text_vit if kind in IMAGE_TEXT_KINDS else _class_token_vit
        return build(model, config.num_attention_heads, offsets)

    network: nn.Module = base.Bound(model.vision_model if kind in IMAGE_TEXT_KINDS else model, pooled)
    return base.Pretrained(
        nn.Sequential(network, model.visual_projection) if kind == "clip" else network,
        own.changed(size=size),
        own.size,
        str(getattr(config, "hidden_act", "other")),
        base.hash_of_weights(model.state_dict().values()),
        as_vit if kind in (*CLASS_TOKEN_KINDS, *IMAGE_TEXT_KINDS) else None,
        _text_tower(name, model) if kind in IMAGE_TEXT_KINDS else None,
    )


def hf_text_tower(name: str) -> base.TextTower:
    return _text_tower(name, _pretrained(name, None)[0])


def _opened(loader: Any, name: str, *needs: Sequence[str], **options: Any) -> Any:
    """Each of `needs` is the names that one file may have. With all of them here, the hub is not asked."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or a thread asks another host to convert a .bin
    is_here = Path(name).is_dir()
    repo, _, revision = (name, "", "") if is_here else name.partition("@")
    if not is_here:
        if Path(name).is_absolute() or name.startswith("."):
            raise IconError(f"There is no folder at {name}. If it has moved, name it with --backbone hf:FOLDER.")
        by_hand = f"run `hf download {repo} --local-dir FOLDER` elsewhere and give --backbone hf:FOLDER"
        for files in needs:
            base.require_from_hub(f"hf:{name}", name, [*files, *(f"{file}.index.json" for file in files)], by_hand)
        is_here = all(is_downloaded(repo, files, revision=revision or None) for files in needs)
    options["revision"] = revision or "main"
    return loader.from_pretrained(repo, trust_remote_code=False, local_files_only=is_here, **options)


def _pretrained(name: str, weights: Path | None) -> tuple[Any, int | None]:
    """The model, and the image size of a ViT whose `weights` were saved at another than its own."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"dtype": "float32", "output_loading_info": True}
    size = None
    if weights:
        config = _opened(transformers.AutoConfig, name, ["config.json"])
        tensors = base.read_weights(weights)
        vision = getattr(config, "vision_config", config)
        side = base.patches_a_side(tensors)
        is_a_vit = config.model_type in (*CLASS_TOKEN_KINDS, *IMAGE_TEXT_KINDS)
        if side and is_a_vit and side != vision.image_size // vision.patch_size:
            size = vision.image_size = side * vision.patch_size
        with base.as_safetensors(tensors) as file:
            config.save_pretrained(file.parent)
            model, report = _opened(transformers.AutoModel, str(file.parent), **options)
    else:
        model, report = _opened(transformers.AutoModel, name, WEIGHT_FILES, ["config.json"], **options)
    missing = report["missing_keys"]
    if model.config.model_type == "vit" or model.main_input_name != "pixel_values":
        model.pooler = None  # unused, and random in most checkpoints
        missing = [key for key in missing if not key.startswith("pooler.")]
    # A repository's own config fits its weights, and what is left over there served its training.
    base.require_fit(weights or name, missing, report["unexpected_keys"] if weights else ())
    return model.eval(), size


def _preprocessing(name: str, kind: str) -> Preprocessing:
    import transformers

    processor = _opened(transformers.AutoImageProcessor, name, ["preprocessor_config.json", "processor_config.json"])
    crops = getattr(processor, "do_center_crop", False)
    sides = dict(processor.crop_size if crops else processor.size)
    squashes = not crops and sides.get("height") and kind not in ALWAYS_CROPPED_KINDS
    return Preprocessing(
        size=sides.get("height") or sides["shortest_edge"],
        interpolation=Image.Resampling(processor.resample).name.lower(),
        mean=processor.image_mean if getattr(processor, "do_normalize", False) else (0.0, 0.0, 0.0),
        std=processor.image_std if getattr(processor, "do_normalize", False) else (1.0, 1.0, 1.0),
        resize="squash" if squashes else "shortest",
    )


def _qkv(attention: Any) -> nn.Linear:
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    biases = [part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return linear_of(torch.cat([part.weight for part in parts]), torch.cat(biases))


def _class_token_vit(model: Any, heads: int, offsets: Tensor) -> ViT:
    blocks = []
    for layer in model.layers if model.config.model_type == "vit" else model.encoder.layer:
        if model.config.model_type == "vit":
            norms = (layer.layernorm_before, layer.layernorm_after)
            gains = None
        else:
            norms = (layer.norm1, layer.norm2)
            gains = (layer.layer_scale1, layer.layer_scale2)
        blocks.append(Block(heads, norms, _qkv(layer.attention), layer.attention.o_proj, layer.mlp, gains))
    stem = Stem(model.embeddings.patch_embeddings.projection.weight, offsets)
    return ViT(stem, nn.Identity(), blocks, ClassToken(model.layernorm))


def _image_text_vit(model: Any, heads: int, offsets: Tensor) -> ViT:
    vision = model.vision_model
    stem = Stem(vision.embeddings.patch_embedding.weight, offsets)
    blocks = [
        Block(heads, (layer.layer_norm1, layer.layer_norm2), _qkv(layer.self_attn), layer.self_attn.out_proj, layer.mlp)
        for layer in vision.encoder.layers
    ]
    if model.config.model_type == "clip":
        return ViT(stem, vision.pre_layrnorm, blocks, ClassToken(vision.post_layernorm, model.visual_projection))
    attention = vision.head.attention
    width = offsets.shape[1]
    weight = attention.in_proj_weight
    bias = attention.in_proj_bias
    pool = AttentionPool(
        vision.post_layernorm,
        F.linear(vision.head.probe, weight[:width], bias[:width]).view(heads, 1, -1),
        linear_of(weight[width:], bias[width:]),
        linear_of(attention.out_proj.weight, attention.out_proj.bias),
        nn.Sequential(vision.head.layernorm, vision.head.mlp),
    )
    return ViT(stem, nn.Identity(), blocks, pool)


def _pooled_text(model: Any, tokens: Any) -> Any:
    if model.config.model_type == "siglip":
        return model.text_model(tokens["input_ids"]).pooler_output
    mask = tokens["attention_mask"]
    if model.config.model_type == "clip":
        return model.text_projection(model.text_model(tokens["input_ids"], mask).pooler_output)
    return (model(**tokens).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _text_tower(name: str, model: Any) -> base.TextTower:
    kind = model.config.model_type

    @functools.cache
    def tokenizer() -> Any:
        import transformers

        return _opened(transformers.AutoTokenizer, name, VOCABULARY_FILES, ["tokenizer_config.json"])

    def embed(prompts: list[str]) -> Tensor:
        if kind == "siglip":  # trained on lower case alone, which SigLIP 2's tokenizer leaves to its caller
            prompts = [prompt.lower() for prompt in prompts]
        limit = getattr(model.config, "text_config", model.config).max_position_embeddings
        base.check_lengths(prompts, [len(ids) for ids in tokenizer()(prompts)["input_ids"]], limit)
        # SigLIP pools the last position, and was trained on full-length padding with no mask.
        padding = {"padding": "max_length", "max_length": limit} if kind == "siglip" else {"padding": True}
        embeddings: Tensor = _pooled_text(model, tokenizer()(prompts, return_tensors="pt", **padding).to(model.device))
        return embeddings

    return base.TextTower(embed, model, getattr(model, "text_model", model).get_input_embeddings())
