"""Reading safetensors files with a JSON header and a checksum: the container of checkpoints and models.

It needs no PyTorch, so that a question about a model is answered quickly. `tensor_files` is for those that compute.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from icon_core.errors import IconError
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import Json
from icon_pipeline.storage.migrations import MODEL, Arrays, Format
from icon_pipeline.storage.pointers import refuse_pointer

Value = TypeVar("Value")
NOT_IN_NUMPY = ("BF16", "F8", "F4")


def read_arrays(path: Path, remedy: str, kind: Format = MODEL, framework: str = "np") -> tuple[Json, Arrays]:
    """In today's format. `remedy` is what to tell the user if the file is damaged."""
    try:
        with safe_open(path, framework) as file:
            metadata, names = file.metadata() or {}, file.keys()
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


def is_model_file(path: Path) -> bool:
    return _metadata(path).get("format") == MODEL.name


def stored_checksum(path: Path) -> str | None:
    return _metadata(path).get("checksum")


def stored_header(path: Path) -> Json:
    """Unchecked, and empty where it cannot be read."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(_metadata(path).get("header", "")))
    return {}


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


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return dict(file.metadata() or {})
    except (SafetensorError, OSError):
        return {}
