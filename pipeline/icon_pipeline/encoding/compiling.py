"""Networks that take a while to build and then run faster: by torch.compile, or by OpenVINO on a CPU."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.encoding.precision import choose_precision
from icon_pipeline.environment.extras import require
from icon_pipeline.environment.failures import cause_of
from icon_pipeline.environment.terminal import note

Network = Callable[[Tensor], Tensor]
Compiling = Literal["never", "if possible", "always", "with OpenVINO"]

FROM_ROWS_ON_CUDA, FROM_ROWS_A_THREAD = 500_000, 1_000


def when_to_compile(asked: bool | None, device: torch.device, rows: int) -> Compiling:
    if asked is not None:
        return "always" if asked else "never"
    if device.type == "cuda":
        return "if possible" if rows >= FROM_ROWS_ON_CUDA else "never"
    return "with OpenVINO" if rows >= FROM_ROWS_A_THREAD * torch.get_num_threads() else "never"


def on_openvino(vit: nn.Module, size: int) -> Network | None:
    """In bf16, if it can run so here."""
    if choose_precision("auto", torch.device("cpu")) != "bf16":  # OpenVINO would quietly compute in fp32
        return None
    try:
        require("openvino", "A faster bf16")
        from icon_pipeline.encoding.bf16 import Bf16Network

        note("Compiling the backbone with OpenVINO.")
        return Bf16Network(vit, size)
    except IconError as error:
        note(str(error))
        return None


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
