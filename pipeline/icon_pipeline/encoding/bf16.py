"""A ViT in bf16 on OpenVINO, which fuses and packs its layers as PyTorch does not."""

import importlib
import sys
from types import ModuleType

import torch
from torch import Tensor, nn

from icon_pipeline.encoding.onnx_graphs import graph_file


class Bf16Network:
    """Runs each image alone, one on each core."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        lanes = torch.get_num_threads()
        options = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": lanes,
            "NUM_STREAMS": lanes,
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
