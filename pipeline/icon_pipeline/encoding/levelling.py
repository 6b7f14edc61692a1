"""A ViT that computes the same, with its MLPs' inputs brought to one scale, so that eight bits can hold them.

The runtime rounds a layer's whole input with one step size. A few tokens and channels are far larger than the
rest, which would then round to nothing.
"""

import torch
from torch import Tensor, nn

from icon_core.tuning import linears_in, with_replaced
from icon_pipeline.backbones.vit import Block, ViT
from icon_pipeline.encoding.pixels import patterns


class LevelledLinear(nn.Module):
    """Half of each channel's size moves into the weights (Xiao et al., 2023), and each token is scaled by its peak."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        """`inputs` (tokens, channels) are typical ones."""
        super().__init__()
        channel_sizes = _rms(inputs / _peaks(inputs))
        channel_sizes = channel_sizes.clamp_min(channel_sizes.mean() / 4 + 1e-6)  # other images may wake a quiet one
        scales = (channel_sizes / _rms(layer.weight).clamp_min(1e-5)).sqrt()
        self.gains = nn.Parameter(1 / scales, requires_grad=False)
        self.weight = nn.Parameter((layer.weight * scales).T.contiguous(), requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs * self.gains
        peaks = _peaks(inputs)
        outputs = (inputs / peaks) @ self.weight * peaks
        return outputs if self.bias is None else outputs + self.bias


@torch.no_grad()
def levelled(vit: ViT, size: int) -> ViT:
    """The same channels are large for any image, so seeded patterns find them, and no dataset has a say."""
    replacements: dict[nn.Module, nn.Module] = {}

    def level(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        replacements[layer] = LevelledLinear(layer, inputs[0].flatten(0, -2))

    mlps = [block.feed_forward for block in vit.blocks if isinstance(block, Block)]
    hooks = [layer.register_forward_pre_hook(level) for mlp in mlps for layer in linears_in(mlp)]
    try:
        vit(patterns(size))
    finally:
        for hook in hooks:
            hook.remove()
    return with_replaced(vit, replacements)


def _peaks(tokens: Tensor) -> Tensor:
    return tokens.abs().amax(-1, keepdim=True) + 1e-6


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(0).sqrt()
