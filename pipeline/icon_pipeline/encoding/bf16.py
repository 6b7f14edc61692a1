"""A ViT in bf16 on OpenVINO, which fuses and packs its layers as PyTorch does not."""

import importlib
import sys
from types import ModuleType

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.onnx_graphs import graph_file
from icon_pipeline.encoding.pixels import patterns
from icon_pipeline.environment.failures import explained

LEAST_COSINE = 0.99
INSTEAD = "Going on with PyTorch."


class Bf16Network:
    """Runs each image alone, one on each core. It is checked when built, since it may continue PyTorch's rows."""

    @torch.no_grad()
    def __init__(self, network: nn.Module, size: int) -> None:
        images, lanes = patterns(size), torch.get_num_threads()
        options = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": lanes,
            "NUM_STREAMS": lanes,
            "ENABLE_CPU_PINNING": False,  # or two commands would take the same cores
        }
        with explained("compile the backbone with OpenVINO", INSTEAD):
            core = quiet_openvino().Core()
            core.set_property({"ENABLE_MMAP": False})  # the file is about to be deleted
            with graph_file(network, images[:1]) as path:
                self.compiled = core.compile_model(path, "CPU", options)
            cosine = fidelity_between(self(images), network(images)).mean_cosine
        if cosine < LEAST_COSINE:
            raise IconError(f"OpenVINO's features have a cosine of only {cosine:.3f} to the exact ones.\n{INSTEAD}")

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
