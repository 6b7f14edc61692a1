"""A backbone with 8-bit matrix products, on ONNX Runtime."""

import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from icon_core.learner import threads_for
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.encoding.lanes import side_by_side
from icon_pipeline.encoding.levelling import levelled
from icon_pipeline.encoding.onnx_graphs import graph_file
from icon_pipeline.encoding.onnx_runtime import features_from, one_thread_session
from icon_pipeline.environment.failures import explained
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.atomic import replacing
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.keeping import kept_path, make_room_beside

GRAPH_REVISION = 2
LEAST_GAIN = 1.4


class Int8Network:
    """Runs each image alone, one on each core: the runtime takes one activation scale for a whole batch."""

    def __init__(self, network: nn.Module, example: Tensor, identity: object, levelling: bool) -> None:
        key = digest(identity, levelling, GRAPH_REVISION, onnxruntime.__version__)
        path = kept_path(f"int8-{key}.onnx")
        if not path.exists():
            note(f"Quantising the backbone, once, into {path}.")
            with explained("quantise this backbone", "Use --precision fp32."), replacing(path) as scratch:
                if levelling and isinstance(network, ViT):
                    network = levelled(network, example.shape[-1])
                _quantise(network, example, scratch)
            make_room_beside(path)
        with explained(f"open {path}", "Delete that file, and it will be made again."):
            self.session = one_thread_session(path)
        self.path = path

    def __call__(self, images: Tensor) -> Tensor:
        return side_by_side(partial(features_from, self.session), images.split(1))


def pays_here(instead_of: str = "fp32") -> bool:
    """Whether this processor multiplies 8-bit matrices clearly faster than fp32 or bf16 ones. Zen 2 does not."""
    floating = _bf16_product_seconds() if instead_of == "bf16" else _product_seconds("MatMul", "f4", "f4", "f4")
    return floating > LEAST_GAIN * _product_seconds("MatMulInteger", "u1", "i1", "i4")


def _bf16_product_seconds() -> float:
    rows, matrix = torch.ones(192, 768, dtype=torch.bfloat16), torch.ones(768, 768, dtype=torch.bfloat16)
    with threads_for(0):
        return min(timeit.repeat(lambda: rows @ matrix, number=1, repeat=20))


def _product_seconds(operator: str, inputs: str, weights: str, outputs: str) -> float:
    def declared(name: str, dtype: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    matrix = onnx.numpy_helper.from_array(np.ones((768, 768), weights), "w")
    node = onnx.helper.make_node(operator, ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "product", [declared("x", inputs)], [declared("y", outputs)], [matrix])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    session, rows = one_thread_session(model.SerializeToString()), np.ones((192, 768), inputs)
    return min(timeit.repeat(lambda: session.run(None, {"x": rows}), number=1, repeat=20))


def _quantise(network: nn.Module, example: Tensor, target: Path) -> None:
    with graph_file(network, example) as exact:
        # Seven-bit weights, because eight overflow the 16-bit sums on processors without VNNI.
        quantize_dynamic(exact, target, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
