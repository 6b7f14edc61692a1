"""Our ViT as JSON and tensors, and back, with PyTorch's own layers in the place of a library's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from icon_core.tuning.low_rank import linear_of
from icon_pipeline.backbones.vit import AllTokens, AttentionPool, Block, ClassToken, Stem, ViT
from icon_pipeline.storage.migrations import Tensors


class Unknown(Exception):
    """A layer that has no plain form."""


class QuickGelu(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * torch.sigmoid(1.702 * inputs)


class Gain(nn.Module):
    def __init__(self, gains: Tensor) -> None:
        super().__init__()
        self.gains = nn.Parameter(gains, requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.gains


def _norm(weight: Tensor, bias: Tensor, eps: float) -> nn.Module:
    norm = nn.LayerNorm(len(weight), eps)
    norm.weight, norm.bias = (nn.Parameter(values, requires_grad=False) for values in (weight, bias))
    return norm


def _block(heads: int, norm: nn.Module, qkv: nn.Linear, projection: nn.Sequential, rest: nn.Sequential) -> nn.Module:
    return Block(heads, (norm, rest[0]), qkv, projection[0], rest[1], (projection[1], rest[2]))


FUNCTIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
    "quick gelu": QuickGelu,
}
MAKERS: dict[str, Callable[..., nn.Module]] = {
    **FUNCTIONS,
    "vit": lambda stem, norm, head, *blocks: ViT(stem, norm, blocks, head),
    "stem": Stem,
    "block": _block,
    "class token": ClassToken,
    "all tokens": AllTokens,
    "attention pool": AttentionPool,
    "sequence": nn.Sequential,
    "linear": linear_of,
    "norm": _norm,
    "gain": Gain,
}


def described(part: Any, tensors: Tensors) -> Any:
    """A layer is a list of its maker's name and arguments. A tensor goes into `tensors`, and is its name there."""
    if isinstance(part, Tensor):
        tensors[name := str(len(tensors))] = part.detach()
        return name
    if not isinstance(part, nn.Module):
        return part
    maker, *arguments = _parts_of(part)
    return [maker, *(described(argument, tensors) for argument in arguments)]


def built(description: Any, tensors: Tensors) -> Any:
    if isinstance(description, list):
        return MAKERS[description[0]](*(built(argument, tensors) for argument in description[1:]))
    return tensors[description] if isinstance(description, str) else description


def _parts_of(layer: nn.Module) -> tuple[Any, ...]:
    match layer:
        case ViT():
            return "vit", layer.stem, layer.first_norm, layer.head, *layer.blocks
        case Stem():
            return "stem", layer.filters, layer.offsets
        case Block():
            return "block", layer.heads, layer.attention_norm, layer.qkv, layer.projection, layer.feed_forward
        case AllTokens():
            return "class token" if isinstance(layer, ClassToken) else "all tokens", *layer.layers
        case AttentionPool():
            return "attention pool", layer.norm, layer.query, layer.keys_values, layer.projection, layer.feed_forward
        case nn.Sequential():
            return "sequence", *layer
        case nn.Linear():
            return "linear", layer.weight, layer.bias
        case nn.LayerNorm() if layer.bias is not None:
            return "norm", layer.weight, layer.bias, layer.eps
    return _guessed_parts_of(layer)


def _guessed_parts_of(layer: nn.Module) -> tuple[Any, ...]:
    """Of a library's own class. The caller checks the whole network against the original."""
    parameters, linears = list(layer.parameters()), [one for one in layer.children() if isinstance(one, nn.Linear)]
    if len(linears) == 2:
        acting = [one for one in layer.children() if one not in linears and _parts_of(one) != ("identity",)]
        return "sequence", linears[0], *acting, linears[1]
    if len(parameters) == 1:
        return "gain", parameters[0]
    probe = torch.linspace(-4, 4, 64).view(1, 8, 8)
    if not parameters and (found := layer(probe.clone())).shape == probe.shape:
        for name, make in FUNCTIONS.items():
            if torch.allclose(make()(probe), found, atol=1e-6):
                return (name,)
    raise Unknown
