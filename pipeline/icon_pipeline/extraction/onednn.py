"""Linear layers whose weights are laid out once for oneDNN's CPU kernels, instead of at every call."""

import copy

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 512)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return outputs


def packed(model: nn.Module) -> nn.Module:
    """A copy of `model` that shares its other weights, or `model` itself on a build without oneDNN."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return model
    if type(model) is nn.Linear:
        return PackedLinear(model)
    twin = copy.copy(model)
    twin._modules = {name: None if child is None else packed(child) for name, child in model._modules.items()}
    return twin
