"""A backbone's linear layers in eight bits. Stored int8 features depend on the exact values that come out of this."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from icon_core.optimisation import linears_in, with_replaced
from icon_pipeline.backbones.vit import Block, ViT
from icon_pipeline.encode.pixels import patterns

LARGEST_WEIGHT = 64  # a whole byte would overflow the 16-bit sums on processors without VNNI


def quantise(model: ir.Model) -> None:
    """Gives what ONNX Runtime's `quantize_dynamic` does, which would hold three more copies of the weights."""
    graph = model.graph
    for node in [node for node in graph if node.op_type in ("MatMul", "Gemm")]:
        inputs, weights, *bias = node.inputs
        is_plain = all(
            one.value == (name in ("alpha", "beta")) for name, one in node.attributes.items() if name != "transB"
        )
        if not is_plain or (matrix := _constant(weights)) is None or matrix.ndim != 2:
            continue
        matrix = matrix.T if node.attributes.get_int("transB") else matrix
        steps = np.abs(matrix).max(0) / LARGEST_WEIGHT
        steps[steps < np.finfo(np.float32).tiny] = 1
        stored = (matrix / steps).round().astype(np.int8, order="C"), np.zeros(len(steps), np.int8), steps
        tape = ir.tape.Tape()
        levels, zeros, scales = (tape.initializer(ir.tensor(one), f"{node.name}_{at}") for at, one in enumerate(stored))
        rounded, step, zero = tape.op_multi_out("DynamicQuantizeLinear", [inputs], num_outputs=3)
        sums = tape.op("Cast", [tape.op("MatMulInteger", [rounded, levels, zero, zeros])], {"to": ir.DataType.FLOAT})
        outputs = tape.op("Mul", [sums, tape.op("Mul", [step, scales])])
        outputs = tape.op("Add", [outputs, *bias]) if bias else outputs
        for initializer in tape.initializers:
            graph.register_initializer(initializer)
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [outputs])
    RemoveUnusedNodesPass()(model)


def _constant(value: ir.Value | None) -> NDArray[Any] | None:
    """The exporter leaves a large product of weights to the runtime."""
    if value and (node := value.producer()) and node.op_type == "Mul":
        first, second = map(_constant, node.inputs)
        return None if first is None or second is None else first * second
    return value.const_value.numpy() if value and value.const_value is not None else None


class SmoothedLinear(nn.Module):
    """Computes the same, with its inputs at one scale, so that eight bits can hold them.

    The runtime rounds a layer's whole input with one step size, and a few tokens and channels are far larger than the
    rest. So half of each channel's size moves into the weights (SmoothQuant; Xiao et al., 2023), and each token is
    scaled by its peak.
    """

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        """`inputs` (tokens, channels) are typical ones."""
        super().__init__()
        channel_sizes = _rms(inputs / _peaks(inputs))
        channel_sizes = channel_sizes.clamp_min(channel_sizes.mean() / 4 + 1e-6)  # other images may wake a quiet one
        scales = (channel_sizes / _rms(layer.weight).clamp_min(1e-5)).sqrt()
        self.gains = nn.Parameter(1 / scales, requires_grad=False)
        self.scales = nn.Parameter(scales[:, None], requires_grad=False)
        self.weight = nn.Parameter(layer.weight.T, requires_grad=False)  # not scaled yet, which would copy it
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs * self.gains
        peaks = _peaks(inputs)
        outputs = (inputs / peaks) @ (self.weight * self.scales) * peaks
        return outputs if self.bias is None else outputs + self.bias


@torch.no_grad()
def smoothed(vit: ViT, size: int) -> ViT:
    """The same channels are large for any image, so seeded patterns find them, and no dataset has a say."""
    replacements: dict[nn.Module, nn.Module] = {}

    def smooth(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        replacements[layer] = SmoothedLinear(layer, inputs[0].flatten(0, -2))

    mlps = [block.feed_forward for block in vit.blocks if isinstance(block, Block)]
    with ExitStack() as hooks:
        for layer in (layer for mlp in mlps for layer in linears_in(mlp)):
            hooks.enter_context(layer.register_forward_pre_hook(smooth))
        vit(patterns(size))
    return with_replaced(vit, replacements)


def _peaks(tokens: Tensor) -> Tensor:
    return tokens.abs().amax(-1, keepdim=True) + 1e-6


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(0).sqrt()
