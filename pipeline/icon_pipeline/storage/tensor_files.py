"""Safetensors files with a JSON header and a checksum: the container of checkpoints and models."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.json_files import Json
from icon_pipeline.storage.migrations import MODEL, Format, Tensors
from icon_pipeline.storage.pointers import refuse_pointer


def write_tensors(path: Path, header: Json, tensors: Mapping[str, Tensor], kind: Format = MODEL) -> None:
    plain, text = on_the_cpu(tensors), json.dumps(header)
    metadata = {"format": kind.name, "version": str(kind.version), "header": text, "checksum": _checksum(text, plain)}
    write_file(path, save(plain, metadata))


def read_tensors(path: Path, remedy: str, kind: Format = MODEL) -> tuple[Json, Tensors]:
    """In today's format. `remedy` is what to tell the user if the file is damaged."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind.name:
                raise IconError(f"{path} is not an icon model.")
            stated = metadata.get("version", "")
            version = kind.checked_version(int(stated) if stated.isdecimal() else None, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        refuse_pointer(path)
        raise IconError(f"{path} is cut short, damaged or not an icon model ({error}). {remedy}") from error
    if metadata.get("checksum") != _checksum(metadata.get("header", ""), tensors):
        raise IconError(f"{path} is damaged: its checksum is wrong. {remedy}")
    return kind.migrated(version, json.loads(metadata["header"]), tensors)


def is_model_file(path: Path) -> bool:
    return _metadata(path).get("format") == MODEL.name


def stored_checksum(path: Path) -> str | None:
    return _metadata(path).get("checksum")


def stored_header(path: Path) -> Json:
    """Unchecked, and empty where it cannot be read."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(_metadata(path).get("header", "")))
    return {}


def checksum_of(header: Json, tensors: Mapping[str, Tensor]) -> str:
    """The one that `write_tensors` would store."""
    return _checksum(json.dumps(header), on_the_cpu(tensors))


def on_the_cpu(tensors: Mapping[str, Tensor]) -> Tensors:
    """Copies that share no memory."""
    return {name: one.detach().cpu().clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    return _checksum("", tensors)


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata() or {})
    except (SafetensorError, OSError):
        return {}


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    shapes = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    contents = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in names if tensors[name].numel())
    return digest(header, shapes, *contents)
