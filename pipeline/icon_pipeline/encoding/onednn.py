"""Linear layers whose weights are laid out once for oneDNN's CPU kernels, instead of at every call.

PyTorch offers these kernels only as private operators, and this file alone names them.
"""

import torch
from torch import Tensor, nn

from icon_core.tuning import AnyModule, linear_of, linears_in, with_replaced

TYPICAL_ROWS = 512


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return outputs


def packing_pays() -> bool:
    """With AVX2 alone, PyTorch's usual kernels are a little faster."""
    return torch.backends.cpu.get_cpu_capability() != "AVX2"


def packed(network: AnyModule) -> AnyModule:
    """A copy of `network` that shares its other weights, or `network` itself where the operators do not work."""
    if not _operators_work():
        return network
    return with_replaced(network, {layer: PackedLinear(layer) for layer in linears_in(network)})


def _operators_work() -> bool:
    layer, inputs = linear_of(torch.arange(6.0).view(2, 3), torch.ones(2)), torch.eye(3)
    try:
        return torch.allclose(PackedLinear(layer)(inputs), layer(inputs))
    except (AttributeError, RuntimeError, TypeError):
        return False
