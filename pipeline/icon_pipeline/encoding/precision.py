"""Which number format a backbone runs in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from icon_core.errors import IconError, unknown
from icon_core.tuning import linear_of, linears_in, with_replaced
from icon_pipeline.environment.devices import cpu_capabilities
from icon_pipeline.environment.extras import is_installed, require

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
FLOATING = ("fp32", *AUTOCAST)
PRECISIONS = (*FLOATING, "int8")


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        if device.type == "cuda":
            return "fp16"
        return "bf16" if _cpu_has_bf16() else "fp32"
    if name not in PRECISIONS:
        raise unknown("precision", name, ("auto", *PRECISIONS))
    if name == "int8":
        require("onnx", "--precision int8")
        if device.type != "cpu":
            raise IconError("--precision int8 runs on the CPU. Add --device cpu, or use fp16.")
    return name


def fastest_precision(device: torch.device) -> str:
    """Of those that can run here. It is what `auto` means with `--fast`, which has already given up exactness."""
    precision = choose_precision("auto", device)
    if device.type != "cpu" or not is_installed("onnx"):
        return precision
    from icon_pipeline.encoding.int8 import pays_here

    return "int8" if pays_here(precision) else precision


def precision_to_continue(recorded: str, device: torch.device) -> str:
    """For more features like stored ones. Half precision only approximates fp32, which a CPU does many times faster."""
    if recorded == "imported":
        return "fp32"
    if device.type == "cpu" and (recorded == "fp16" or (recorded == "bf16" and not _cpu_has_bf16())):
        return "fp32"
    return choose_precision(recorded, device)


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    if precision in AUTOCAST:
        with torch.autocast(device.type, AUTOCAST[precision]):
            yield
        return
    # Left alone, CUDA rounds a convolution's float32 inputs to ten bits.
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    before = {backend: backend.fp32_precision for backend in backends if device.type == "cuda"}
    try:
        for backend in before:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, setting in before.items():
            backend.fp32_precision = setting


def with_weights_in(precision: str, network: nn.Module) -> nn.Module:
    """A copy whose linear layers are rounded once. Autocast would round them in the same way at every call."""
    dtype, layers = AUTOCAST[precision], linears_in(network)
    return with_replaced(network, {layer: linear_of(layer.weight, layer.bias).to(dtype) for layer in layers})


def _cpu_has_bf16() -> bool:
    return bool(cpu_capabilities().get("avx512_bf16"))
