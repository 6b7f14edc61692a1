"""Backbones from open_clip."""

import re
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from icon_core.errors import IconError, unknown
from icon_core.optimisation import linear_of
from icon_pipeline.backbones import base
from icon_pipeline.backbones.timm import timm_vit
from icon_pipeline.backbones.vit import Block, ClassToken, Stem, ViT
from icon_pipeline.description import Preprocessing

WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
DRAWS = ("uniform_", "normal_", "kaiming_uniform_")
OPENAI_SIZES = ("input_resolution", "context_length", "vocab_size")  # which its state dicts hold as tensors


def resolve(name: str, weights: Path | None) -> dict[str, Any]:
    """The arguments of `create_model_from_pretrained` for ARCHITECTURE/TAG, local-dir:PATH or hf-hub:REPO."""
    import open_clip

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


def load_open_clip(request: base.BackboneRequest) -> base.Pretrained:
    arguments = resolve(request.name, request.weights)
    if not request.weights:
        _require_weights(request.name)
        return _load(request, arguments)
    tensors = base.read_weights(request.weights)
    if any(name.startswith("vision_model.") for name in tensors):
        raise IconError(
            f"{request.weights} holds weights in the naming of transformers, which open_clip does not read.\n"
            "Give them with --backbone hf:REPO, such as hf:openai/clip-vit-base-patch16."
        )
    own = {name: one for name, one in tensors.items() if name.split(".")[0] not in (*OPENAI_SIZES, *base.HEADS)}
    with base.as_safetensors(own) as file:
        try:
            return _load(request, arguments | {"pretrained": str(file)})
        except RuntimeError as error:  # open_clip gives only PyTorch's message
            listed = (re.search(rf"{kind} key\(s\) in \w+: (.*)", str(error)) for kind in ("Missing", "Unexpected"))
            base.require_fit(request.weights, *(re.findall(r'"(.*?)"', found[1]) if found else [] for found in listed))
            raise


class _Adopting(TorchFunctionMode):
    """A model that is made in this block draws no weights, and takes a checkpoint's own in place of copies."""

    def __enter__(self) -> Any:
        self.swapped = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)  # or loading would not go through `module_load`
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        torch.__future__.set_swap_module_params_on_conversion(self.swapped)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.module_load:
            return args[1].detach().to(args[0].dtype).contiguous()
        if function.__name__ in DRAWS and isinstance(weights := args[0] if args else kwargs["tensor"], nn.Parameter):
            return weights
        return function(*args, **kwargs or {})


def _load(request: base.BackboneRequest, arguments: dict[str, Any]) -> base.Pretrained:
    import open_clip

    with _Adopting():
        clip = open_clip.create_model_from_pretrained(**arguments, return_transform=False)
    own = _preprocessing(request.name, clip)
    all_weights_hash = base.hash_of_weights(clip.state_dict().values())
    size = request.image_size or own.size
    if size != own.size:  # only while it loads does open_clip resample every kind of tower
        clip = open_clip.create_model_from_pretrained(**arguments, force_image_size=size, return_transform=False)
    text_tower = _text_tower(arguments["model_name"], clip.eval())
    activation = base.activation_of(clip.visual, ("QuickGELU", "GELU", "ReLU"))
    as_vit = partial(_as_vit, clip.visual, size)
    network = base.Bound(clip.visual, _pooled)
    return base.Pretrained(network, own.changed(size=size), own.size, activation, all_weights_hash, as_vit, text_tower)


def _text_tower(model_name: str, clip: Any) -> base.TextTower:
    import open_clip

    words = next(layer for layer in getattr(clip, "text", clip).modules() if isinstance(layer, nn.Embedding))
    load_tokenizer = cache(partial(open_clip.get_tokenizer, model_name))

    def embed(prompts: list[str]) -> Tensor:
        if isinstance(tokenizer := load_tokenizer(), open_clip.SimpleTokenizer):
            lengths = [len(tokenizer.encode(prompt)) + 2 for prompt in prompts]
            base.check_lengths(prompts, lengths, tokenizer.context_length)
        tokens = tokenizer(prompts).to(words.weight.device)
        shortened = {}
        if getattr(clip, "text_pool_type", "") == "argmax" and getattr(clip, "attn_mask", None) is not None:
            # No word sees a later one, so the padding, which is most of the work, changes nothing.
            tokens = tokens[:, : (end := int(tokens.argmax(1).max()) + 1)]
            shortened["module.positional_embedding"] = clip.positional_embedding[:end]
            shortened["module.attn_mask"] = clip.attn_mask[:end, :end]
        encoding = base.Bound(clip, type(clip).encode_text)
        embeddings: Tensor = torch.func.functional_call(encoding, shortened, tokens)
        return embeddings

    return base.TextTower(embed, clip, words)


def _require_weights(name: str) -> None:
    import open_clip

    spec = f"open_clip:{name}"
    (scheme, _, place) = name.partition(":")
    if scheme == "local-dir":
        if not Path(place).is_dir():
            raise IconError(f"There is no folder at {place}. If it moved, give --backbone open_clip:local-dir:FOLDER.")
    elif scheme == "hf-hub":
        by_hand = f"run `hf download {place} --local-dir FOLDER` elsewhere and use open_clip:local-dir:FOLDER"
        base.require_from_hub(spec, place, WEIGHT_FILES, by_hand)
    elif on_hub := open_clip.get_pretrained_cfg(*name.split("/", 1)).get("hf_hub"):
        repo, _, file = on_hub.rpartition("/")
        files = [file] if file else WEIGHT_FILES
        by_hand = f"fetch {files[0]} from huggingface.co/{repo} elsewhere and give it with --weights FILE"
        base.require_from_hub(spec, repo, files, by_hand)


def _preprocessing(name: str, clip: nn.Module) -> Preprocessing:
    import open_clip

    config = open_clip.get_model_preprocess_cfg(clip)
    sides = {config["size"]} if isinstance(config["size"], int) else set(config["size"])
    if len(sides) > 1 or config["resize_mode"] not in ("shortest", "squash"):
        raise IconError(f"open_clip:{name} takes padded or oblong images, which icon does not support.")
    return Preprocessing.among(config | {"size": sides.pop(), "resize": config["resize_mode"]})


def _pooled(visual: nn.Module, images: Tensor) -> Tensor:
    """CoCa's tower also returns its tokens, for the caption decoder."""
    output = visual(images)
    features: Tensor = output[0] if isinstance(output, tuple) else output
    return features


def _as_vit(visual: Any, size: int) -> ViT:
    if hasattr(visual, "trunk"):
        return timm_vit(visual.trunk, size, visual.head)
    blocks = []
    for layer in visual.transformer.resblocks:
        attention = layer.attn
        norms = (layer.ln_1, layer.ln_2)
        gains = (layer.ls_1, layer.ls_2)
        qkv = linear_of(attention.in_proj_weight, attention.in_proj_bias)
        blocks.append(Block(attention.num_heads, norms, qkv, attention.out_proj, layer.mlp, gains))
    stem = Stem(visual.conv1.weight, base.offsets_before(visual.ln_pre, visual, size))
    return ViT(stem, visual.ln_pre, blocks, ClassToken(visual.ln_post, linear_of(visual.proj.T.contiguous(), None)))
