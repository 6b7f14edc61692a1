"""Networks that take a while to build and then run faster: by torch.compile, or on a CPU by another runtime."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.onednn import packing_pays
from icon_pipeline.encoding.pixels import patterns
from icon_pipeline.encoding.precision import choose_precision
from icon_pipeline.environment.extras import require
from icon_pipeline.environment.failures import cause_of, explained
from icon_pipeline.environment.terminal import note

Network = Callable[[Tensor], Tensor]
Compiling = Literal["never", "if possible", "always", "for another runtime"]

FROM_ROWS_ON_CUDA, FROM_ROWS_A_THREAD = 500_000, 1_000
INSTEAD = "Going on with PyTorch."


def when_to_compile(asked: bool | None, device: torch.device, rows: int) -> Compiling:
    if asked is not None:
        return "always" if asked else "never"
    if device.type == "cuda":
        return "if possible" if rows >= FROM_ROWS_ON_CUDA else "never"
    return "for another runtime" if rows >= FROM_ROWS_A_THREAD * torch.get_num_threads() else "never"


def on_another_runtime(vit: nn.Module, backbone: Backbone, precision: str) -> Network | None:
    """Where one is faster than PyTorch on this processor, and can be built."""
    try:
        # Without the processor's bf16, OpenVINO would quietly compute in fp32.
        if precision == "bf16" == choose_precision("auto", torch.device("cpu")):
            require("openvino", "A faster bf16")
            from icon_pipeline.encoding.bf16 import Bf16Network

            return _checked("OpenVINO", Bf16Network, vit, backbone, least_cosine=0.99)
        if precision == "fp32" and not packing_pays():
            require("onnx", "A faster fp32")
            from icon_pipeline.encoding.fp32 import Fp32Network

            return _checked("ONNX Runtime", Fp32Network, vit, backbone, least_cosine=0.9999)
    except IconError as error:
        note(str(error))
    return None


@torch.no_grad()
def _checked(
    name: str, build: Callable[[nn.Module, Tensor], Network], vit: nn.Module, backbone: Backbone, least_cosine: float
) -> Network:
    """Compared with PyTorch, whose rows it may continue."""
    note(f"Compiling the backbone with {name}.")
    images = patterns(backbone.preprocessing.size)
    with explained(f"compile the backbone with {name}", INSTEAD):
        compiled = build(vit, images)
        cosine = fidelity_between(compiled(images), vit(images), backbone.inner_dimensions).mean_cosine
    if cosine < least_cosine:
        raise IconError(f"{name}'s features have a cosine of only {cosine:.4f} to the exact ones.\n{INSTEAD}")
    return compiled


class TorchCompiled:
    """`torch.compile` builds at its first call with each shape, and needs a C compiler and, on a GPU, Triton."""

    def __init__(self, network: nn.Module, required: bool) -> None:
        self.network, self.required = network, required
        self.compiled: Any = None
        self.has_failed = False

    def __call__(self, images: Tensor) -> Tensor:
        if not self.has_failed:
            try:
                if self.compiled is None:
                    self.compiled = torch.compile(self.network)
                features: Tensor = self.compiled(images)
                return features
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # of the tracer, the code generator or the compiler
                problem = f"torch.compile failed: {cause_of(error)}."
                if self.required:
                    raise IconError(f"{problem}\nDrop --compile.") from error
                note(f"{problem} Going on without it.")
                self.has_failed = True
        uncompiled: Tensor = self.network(images)
        return uncompiled
