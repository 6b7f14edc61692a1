"""A backbone as an ONNX graph, on the runtimes that are faster than PyTorch on some processors."""

import importlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from icon_core.optimisation import linears_in, with_replaced
from icon_pipeline.backbones.vit import Block, ViT
from icon_pipeline.digests import digest
from icon_pipeline.encode.encoder import data_parallel
from icon_pipeline.encode.pixels import patterns
from icon_pipeline.environment import explained, log
from icon_pipeline.io import kept_path, make_room_beside, replacing

GRAPH_REVISION = 3


def export_graph(network: nn.Module, example: Tensor, name: str, outputs: list[str], any_batch: bool = False) -> Any:
    """`name` is that of its one input."""
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.eval(),
            (example,),
            input_names=[name],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("batch")},) if any_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    return graph


@contextmanager
def graph_file(network: nn.Module, example: Tensor, any_batch: bool = False) -> Iterator[Path]:
    """A temporary graph from `images` to `features`, of any size, for another runtime to read."""
    graph = export_graph(network, example, "images", ["features"], any_batch)
    del graph.graph.value_info[:]  # the quantiser infers shapes again, and trips over recorded ones
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fp32.onnx")
        onnx.save(graph, path, save_as_external_data=True, location="fp32.data")
        del graph
        yield path


def one_thread_session(graph: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def features_from(session: onnxruntime.InferenceSession, images: Tensor) -> Tensor:
    return torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


class Fp32Network:
    """On ONNX Runtime, whose AVX2 kernels are faster than PyTorch's. Each core runs its part of a batch at once."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        with graph_file(network, example, any_batch=True) as path:
            self.session = one_thread_session(path)

    def __call__(self, images: Tensor) -> Tensor:
        parts = images.tensor_split(min(len(images), torch.get_num_threads()))
        return data_parallel(partial(features_from, self.session), parts)


class Bf16Network:
    """On OpenVINO, which fuses and packs its layers as PyTorch does not. Each core runs one image at a time."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        threads = torch.get_num_threads()
        options = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads,
            "ENABLE_CPU_PINNING": False,  # or two commands would take the same cores
        }
        core = quiet_openvino().Core()
        core.set_property({"ENABLE_MMAP": False})  # the file is about to be deleted
        with graph_file(network, example[:1]) as path:
            self.compiled = core.compile_model(path, "CPU", options)

    def __call__(self, images: Tensor) -> Tensor:
        requests = [self.compiled.create_infer_request() for _ in images]
        for request, image in zip(requests, images.split(1), strict=True):
            request.start_async(image.contiguous().numpy())
        for request in requests:
            request.wait()
        return torch.cat([torch.from_numpy(request.get_output_tensor().data) for request in requests])


def quiet_openvino() -> ModuleType:
    """Importing OpenVINO sends usage statistics, unless their package cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


class Int8Network:
    """On ONNX Runtime. Each core runs one image at a time, since it takes one activation scale for a whole batch."""

    def __init__(self, network: nn.Module, example: Tensor, identity: object, smooths: bool) -> None:
        key = digest(identity, smooths, GRAPH_REVISION, onnxruntime.__version__)
        path = kept_path(f"int8-{key}.onnx")
        if not path.exists():
            log.info(f"Quantising the backbone, once, into {path}.")
            with explained("quantise this backbone", "Use --precision fp32."), replacing(path) as scratch:
                if smooths and isinstance(network, ViT):
                    network = smoothed(network, example.shape[-1])
                with graph_file(network, example) as exact:
                    # Seven-bit weights, because eight overflow the 16-bit sums on processors without VNNI.
                    quantize_dynamic(exact, scratch, ["MatMul"], True, reduce_range=True, weight_type=QuantType.QInt8)
            make_room_beside(path)
        with explained(f"open {path}", "Delete that file, and it will be made again."):
            self.session = one_thread_session(path)
        self.path = path

    def __call__(self, images: Tensor) -> Tensor:
        return data_parallel(partial(features_from, self.session), images.split(1))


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
        self.weight = nn.Parameter((layer.weight * scales).T.contiguous(), requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs * self.gains
        peaks = _peaks(inputs)
        outputs = (inputs / peaks) @ self.weight * peaks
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
