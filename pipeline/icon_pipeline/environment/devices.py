"""Where to compute."""

import functools
import os
import shutil
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from icon_core.errors import IconError
from icon_pipeline.environment.failures import first_words
from icon_pipeline.environment.terminal import note

OLDER_BUILD = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"


def choose_device(name: str = "auto") -> torch.device:
    """A GPU is chosen only once it has run a kernel."""
    if name == "auto":
        return _automatic_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise IconError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if device.index and device.index >= count:
            raise IconError(f"There is no device {name}: PyTorch sees {count} GPUs here.")
        if not _has_a_gpu():
            raise IconError(f"There is no device {name}: PyTorch sees no GPU here.")
        if fault := _gpu_fault(device):
            raise IconError(f"{fault}\nOr use --device cpu.")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {(threads := torch.get_num_threads())} thread{'s' * (threads > 1)}"


def timed_device(device: torch.device) -> str:
    """As a run records it: with the processor's model, where PyTorch knows that."""
    model = cpu_capabilities().get("cpu_name") if device.type == "cpu" else None
    return device_name(device) + (f" ({model})" if model else "")


def cpu_capabilities() -> Mapping[str, Any]:
    """Older releases of PyTorch do not say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@functools.cache
def _automatic_device() -> torch.device:
    if _has_a_gpu():
        if not (fault := _gpu_fault(torch.device("cuda"))):
            return torch.device("cuda")
        note(f"Warning: running on the CPU. {fault}")
    return torch.device("cpu")


def _has_a_gpu() -> bool:
    """Whether there is one, usable or not. A PyTorch without CUDA counts none, so the driver's tool stands in."""
    if torch.backends.cuda.is_built():
        with warnings.catch_warnings(action="ignore"):
            return torch.cuda.device_count() > 0
    return shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _gpu_fault(device: torch.device) -> str | None:
    """Why the GPU cannot run a small kernel, and what to do about it."""
    if not torch.backends.cuda.is_built():
        return "This PyTorch was built without CUDA, so it cannot use the GPU. Install a CUDA build from pytorch.org."
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns at length of what the error then says
            _run_a_kernel(device)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = first_words(str(error).partition("\n")[0].partition(" Please ")[0])
        if "driver" in cause.lower():
            remedy = f"Update the NVIDIA driver for CUDA {torch.version.cuda}, or take an older build: {OLDER_BUILD}"
        elif "no kernel image" in cause:
            remedy = f"This build has no code for that card. For one older than Turing: {OLDER_BUILD}"
        else:
            remedy = "See with nvidia-smi whether it is healthy, and free of other jobs."
        return f"PyTorch {torch.__version__} cannot use the GPU: {cause}. {remedy}"
    return None


def _run_a_kernel(device: torch.device) -> None:
    torch.ones(2, device=device).add(1).sum().item()
