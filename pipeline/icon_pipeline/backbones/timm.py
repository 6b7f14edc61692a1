"""Backbones from timm."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from icon_pipeline.backbones import base
from icon_pipeline.backbones.vit import AllTokens, Block, ClassToken, Stem, ViT
from icon_pipeline.description import Preprocessing
from icon_pipeline.environment import log

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "open_clip_model.safetensors")


def load_timm(request: base.BackboneRequest) -> base.Pretrained:
    import timm

    name = request.name
    weights = request.weights
    published = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    repo = published.hf_hub_id if published else name.partition("hf-hub:")[2]
    if repo and not weights:
        own_file = getattr(published, "hf_hub_filename", None)
        by_hand = f"fetch the weights from huggingface.co/{repo} elsewhere and give them with --weights FILE"
        base.require_from_hub(f"timm:{name}", repo, [*WEIGHT_FILES, own_file] if own_file else WEIGHT_FILES, by_hand)
    options = {"act_layer": "quick_gelu"} if _runs_quick_gelu(request, published) else {}
    network = timm.create_model(name, pretrained=weights is None, num_classes=0, **options).eval()
    config = timm.data.resolve_model_data_config(network)
    own_size = config["input_size"][-1]
    if weights:
        own_size = _load_weights(network, weights) or own_size
    all_weights_hash = base.hash_of_weights(network.state_dict().values())
    size = request.image_size or own_size
    if size != own_size and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(size, size))
    return base.Pretrained(
        network,
        Preprocessing(size=size, interpolation=config["interpolation"], mean=config["mean"], std=config["std"]),
        own_size,
        base.activation_of(network, ("QuickGELU", "GELU", "SiLU", "ReLU")),
        all_weights_hash,
        partial(timm_vit, network, size),
    )


def _load_weights(network: Any, path: Path) -> int | None:
    """Returns the image size of a ViT that was saved at another than its own.

    timm's loader goes lenient once the classifier is dropped, and would leave layers random.
    """
    weights = base.read_weights(path, network.state_dict())
    size = None
    side = base.patches_a_side(weights)
    if side and hasattr(network, "set_input_size") and side != base.patches_a_side(network.state_dict()):
        size = side * network.patch_embed.patch_size[0]
        network.set_input_size(img_size=(size, size))
    report = network.load_state_dict(weights, strict=False)
    base.require_fit(path, report.missing_keys, report.unexpected_keys)
    return size


def _runs_quick_gelu(request: base.BackboneRequest, published: Any) -> bool:
    """timm builds OpenAI's and some other CLIP weights with GELU, and only remarks that they need QuickGELU."""
    if "quickgelu" in request.name or "QuickGELU" not in str(getattr(published, "notes", "")):
        return False
    if request.activation == "GELU":
        log.info(f"The stored features of timm:{request.name} were made with GELU, so it is kept.")
    return request.activation != "GELU"


def timm_vit(network: Any, size: int, *after: nn.Module) -> ViT:
    """`after` are further layers on the pooled feature."""
    blocks = [
        Block(one.attn.num_heads, (one.norm1, one.norm2), one.attn.qkv, one.attn.proj, one.mlp, (one.ls1, one.ls2))
        for one in network.blocks
    ]
    stem = Stem(network.patch_embed.proj.weight, base.offsets_before(network.norm_pre, network, size))
    head: nn.Module
    if network.global_pool == "token":
        head = ClassToken(network.norm, network.fc_norm, network.head, *after)
    else:
        pool = network.attn_pool or _PatchMean(network.num_prefix_tokens)
        head = AllTokens(network.norm, pool, network.fc_norm, network.head, *after)
    return ViT(stem, network.norm_pre, blocks, head)


class _PatchMean(nn.Module):
    def __init__(self, first_patch: int) -> None:
        super().__init__()
        self.first_patch = first_patch

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.first_patch :].mean(1)
