"""Where to compute, and in which number format."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from icon_core.errors import IconError, plural, unknown
from icon_pipeline.environment import cause_of, warn

CPU = torch.device("cpu")
AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = ("fp32", *AUTOCAST, "int8")


def choose_device(name: str = "auto") -> torch.device:
    """A GPU is chosen only once it has run a kernel."""
    if not re.fullmatch(r"auto|mps|(cpu|cuda)(:\d+)?", name := str(name)):
        raise IconError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    # PyTorch counts no GPU if it was built without CUDA or the driver is too old, and the user should hear of that.
    has_driver = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    found = "mps" if torch.backends.mps.is_available() else "cuda" if has_driver or torch.cuda.is_available() else "cpu"
    if (wanted := name.replace("auto", found)).startswith("cpu"):
        return CPU
    try:
        device = torch.device(wanted)
        torch.ones(2, device=device).sum().item()
        return device
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        fault = f"PyTorch {torch.__version__} cannot use the GPU: {cause_of(error)}."
    remedy = "Check it with nvidia-smi, or install a build that suits the card and its driver from pytorch.org"
    remedy = "It needs Apple silicon, and a recent macOS" if wanted == "mps" else remedy
    if name != "auto":
        raise IconError(f"{fault}\n{remedy}. Or use --device cpu.")
    warn(f"running on the CPU. {fault} {remedy}.")
    return CPU


def learning_device(device: torch.device) -> torch.device:
    """Only the backbone runs on MPS, which has no float64 for the statistics."""
    return CPU if device.type == "mps" else device


def device_name(device: torch.device, with_model: bool = False) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    model = cpu_capabilities().get("cpu_name") if with_model else None
    return f"cpu, {plural(torch.get_num_threads(), 'thread')}" + (f" ({model})" if model else "")


def cpu_capabilities() -> Mapping[str, Any]:
    """Older releases of PyTorch do not say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        if device.type != "cpu":
            return "fp16"
        return "bf16" if cpu_has_bf16() else "fp32"
    if name not in PRECISIONS:
        raise unknown("precision", name, ("auto", *PRECISIONS))
    if name == "int8" and device.type != "cpu":
        raise IconError("--precision int8 runs on the CPU. Drop it, or --device.")
    return name


def precision_to_continue(recorded: str, device: torch.device) -> str:
    """For more features like stored ones. Half precision only approximates fp32, which a CPU does many times faster."""
    if recorded == "imported":
        return "fp32"
    if device.type == "cpu" and (recorded == "fp16" or (recorded == "bf16" and not cpu_has_bf16())):
        return "fp32"
    return recorded


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    if precision in AUTOCAST:
        with torch.autocast(device.type, AUTOCAST[precision]):
            yield
        return
    # Left alone, CUDA rounds a convolution's float32 inputs to ten bits.
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    with ExitStack() as restoring, torch.autocast(device.type, enabled=False):
        for backend in backends if device.type == "cuda" else ():
            restoring.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def cpu_has_bf16() -> bool:
    return bool(cpu_capabilities().get("avx512_bf16"))
