"""Safetensors files with a JSON header and a checksum: the container of checkpoints and models.

PyTorch is imported only to write, or where it is asked for, so that a question about a model is answered quickly.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from icon_core.errors import IconError
from icon_pipeline.digests import digest
from icon_pipeline.io import Json, refuse_pointer, write_file
from icon_pipeline.migrations import MODEL, Arrays, Format

Value = TypeVar("Value")
NOT_IN_NUMPY = ("BF16", "F8", "F4")


def read_arrays(path: Path, remedy: str, kind: Format = MODEL, framework: str = "np") -> tuple[Json, Arrays]:
    """In today's format, and mapped from the file. `remedy` is what to tell the user if that is damaged."""
    try:
        with safe_open(path, framework) as file:
            metadata = file.metadata() or {}
            names = file.keys()
            if metadata.get("format") != kind.name:
                raise IconError(f"{path} is not an icon model.")
            stated = metadata.get("version", "")
            version = kind.checked_version(int(stated) if stated.isdecimal() else None, path)
            if framework == "np" and any(file.get_slice(name).get_dtype().startswith(NOT_IN_NUMPY) for name in names):
                return read_arrays(path, remedy, kind, "pt")
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        refuse_pointer(path)
        raise IconError(f"{path} is cut short, damaged or not an icon model ({error}). {remedy}") from error
    if metadata.get("checksum") != checksum(metadata.get("header", ""), arrays):
        raise IconError(f"{path} is damaged: its checksum is wrong. {remedy}")
    return kind.migrated(version, json.loads(metadata["header"]), arrays)


def write_tensors(path: Path, header: Json, tensors: Mapping[str, Any], kind: Format = MODEL) -> None:
    from safetensors.torch import save

    plain = storable(tensors)
    text = json.dumps(header)
    metadata = {"format": kind.name, "version": str(kind.version), "header": text, "checksum": checksum(text, plain)}
    write_file(path, save(plain, metadata))


def storable(tensors: Mapping[str, Any], copies: bool = False) -> Arrays:
    """Tensors on the CPU, contiguous and each in memory of its own. A state may be gigabytes, so few are copied."""
    import torch

    found = {}
    taken = set()
    for name, one in tensors.items():
        tensor = torch.as_tensor(one).detach().cpu()
        address = tensor.untyped_storage().data_ptr()
        is_ready = tensor.numel() > 1 and tensor.is_contiguous() and address not in taken and not copies
        found[name] = tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)
        taken.add(address)
    return found


def stored_metadata(path: Path) -> dict[str, str]:
    """Unchecked, and empty where it cannot be read."""
    with suppress(SafetensorError, OSError), safe_open(path, "np") as file:
        return dict(file.metadata() or {})
    return {}


def is_model_file(path: Path) -> bool:
    return stored_metadata(path).get("format") == MODEL.name


def prefixed(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {prefix + name: one for name, one in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {name.removeprefix(prefix): one for name, one in arrays.items() if name.startswith(prefix)}


def checksum(header: str, arrays: Mapping[str, Any]) -> str:
    """The same for NumPy's arrays as for PyTorch's tensors, whose names for the types it uses."""
    ordered = sorted(arrays.items())
    shapes = [(name, f"torch.{str(one.dtype).removeprefix('torch.')}", list(one.shape)) for name, one in ordered]
    return digest(header, shapes, *(_bytes_of(one.reshape(-1)) for _, one in ordered if one.nbytes))


def _bytes_of(flat: Any) -> Any:
    if isinstance(flat, np.ndarray):
        return flat.view(np.uint8)
    import torch

    return flat.view(torch.uint8).numpy()
