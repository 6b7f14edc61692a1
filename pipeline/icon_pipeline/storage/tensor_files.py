"""The files of `array_files`, from and to PyTorch's tensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from icon_pipeline.storage.array_files import checksum, read_arrays
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.json_files import Json
from icon_pipeline.storage.migrations import MODEL, Format

Tensors = dict[str, Tensor]


def write_tensors(path: Path, header: Json, tensors: Mapping[str, Any], kind: Format = MODEL) -> None:
    plain, text = _storable(tensors), json.dumps(header)
    metadata = {"format": kind.name, "version": str(kind.version), "header": text, "checksum": checksum(text, plain)}
    write_file(path, save(plain, metadata))


def read_tensors(path: Path, remedy: str, kind: Format = MODEL) -> tuple[Json, Tensors]:
    header, mapped = read_arrays(path, remedy, kind, "pt")
    return header, on_the_cpu(mapped)


def checksum_of(header: Json, tensors: Mapping[str, Tensor]) -> str:
    """The one that `write_tensors` would store."""
    return checksum(json.dumps(header), _storable(tensors))


def on_the_cpu(tensors: Mapping[str, Any]) -> Tensors:
    """Copies of tensors or arrays, which share no memory."""
    return {
        name: torch.as_tensor(one).detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, one in tensors.items()
    }


def _storable(tensors: Mapping[str, Any]) -> Tensors:
    """Contiguous, and each in memory of its own. Only those that are not are copied, since a state may be gigabytes."""
    storable, taken = {}, set()
    for name, one in tensors.items():
        tensor = torch.as_tensor(one).detach().cpu()
        address = tensor.untyped_storage().data_ptr()
        is_ready = tensor.numel() > 1 and tensor.is_contiguous() and address not in taken
        storable[name] = tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)
        taken.add(address)
    return storable


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    return checksum("", tensors)
