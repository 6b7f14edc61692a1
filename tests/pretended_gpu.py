"""A GPU that is not there. All runs on the CPU, and what a real one would refuse raises `WrongDevice`."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "_parse_to", "type_as"}
INDEXING = {"__getitem__", "__setitem__"}


class WrongDevice(BaseException):
    """No `except Exception` may swallow it."""


def is_there(tensor):
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "is_pretended", False)


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


class PretendedGpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ == "device" and is_there(args[0]):
            return self.device
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        inputs = tensors_in(args, kwargs)
        any_there = any(map(is_there, inputs))
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            target = args[1] if not isinstance(args[1], Tensor) else self.device if is_there(args[1]) else "cpu"
            args = (args[0], args[1] if isinstance(args[1], Tensor) else "cpu", *args[2:])
        goes_there = any_there if target is None else torch.device(target).type == self.device.type
        kwargs |= {key: value for key, value in (("device", "cpu"), ("pin_memory", False)) if kwargs.get(key)}
        if target is None and any_there and name not in MAY_MIX:
            self._check(name, args, inputs)
        if goes_there and kwargs.get("generator"):
            raise WrongDevice(f"{name} got a generator of the CPU")
        result = function(*args, **kwargs)
        if target is not None and inputs and isinstance(result, Tensor) and is_there(result) != goes_there:
            result = result.clone()
        for tensor in tensors_in(result) if goes_there and name != "copy_" else ():
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise WrongDevice(f"{name} made float64 on MPS")
            tensor.untyped_storage().is_pretended = True
            self.operations += 1
        return result

    def _check(self, name, args, inputs):
        if name in ("numpy", "__array__"):
            raise WrongDevice(f"{name} of a tensor on the GPU")
        if name in INDEXING:  # indices may stay behind, and a plain slice is assigned by copying
            is_copy = not tensors_in(args[1])
            inputs = [] if is_copy else [args[0], *filter(is_there, tensors_in(args[1])), *tensors_in(args[2:])]
        if len({is_there(tensor) for tensor in inputs if tensor.ndim}) > 1:
            raise WrongDevice(f"{name} mixes devices")


@contextmanager
def pretended_gpu(kind):
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    autocast = torch.autocast
    with pytest.MonkeyPatch.context() as patch, PretendedGpu(kind) as mode:
        patch.setattr(torch.cuda if kind == "cuda" else torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_name", lambda device: "a pretended GPU")
        patch.setattr(torch.cuda, "current_stream", lambda device: stream)
        patch.setattr(torch.cuda, "synchronize", lambda device: None)
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        patch.setattr(torch.accelerator, "current_accelerator", lambda *given, **options: None)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch, "autocast", lambda device, *more, **options: autocast("cpu", *more, **options))
        patch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=1.0))
        yield mode
