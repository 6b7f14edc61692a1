"""Weights files as training scripts save them."""

import argparse
import math
import pickle
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from icon_core.errors import IconError, some
from icon_pipeline.storage.pointers import refuse_pointer
from icon_pipeline.storage.tensor_files import on_the_cpu

Weights = dict[str, Tensor]

# An average of the weights over training comes first, as in timm.
CONTAINERS = (
    *("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "model_state"),
    *("net", "network", "teacher", "module"),
)
PREFIXES = ("module.", "model.", "_orig_mod.", "backbone.", "net.", "network.")
HEADS = ("head", "heads", "head_dist", "fc", "classifier", "classif", "last_linear", "AuxLogits")
UNUSED = ("mask_token", "num_batches_tracked", "position_ids")


def read_weights(path: Path, wanted: Collection[str] = ()) -> Weights:
    """The tensors, out of any wrapper and without its prefix. Where the `wanted` names are known, any prefix goes."""
    content = _load(path)
    while inner := next((key for key in CONTAINERS if isinstance(content.get(key), Mapping)), None):
        content = content[inner]
    weights = {name: value for name, value in content.items() if isinstance(value, Tensor)}
    if not weights:
        raise IconError(f"{path} holds no tensors at its top, only {some(content)}. Save the model's state_dict().")
    while prefix := _prefix_of(weights, wanted, path):
        weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


@contextmanager
def as_safetensors(weights: Weights) -> Iterator[Path]:
    """For a library that reads only files: alone in a folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a file that is mapped
        path = Path(folder, "model.safetensors")
        safetensors.torch.save_file(on_the_cpu(weights), path)
        yield path


def require_fit(path: Path | str, missing: Iterable[str], unexpected: Iterable[str] = ()) -> None:
    """A classifier's head may be left over. Any other tensor means that these are another model's weights."""
    extra = sorted(name for name in unexpected if not _is_spare(name))
    faults = {"lack {} of the model's tensors": sorted(missing), "have {} tensors that the model lacks": extra}
    if found := [f"{text.format(len(names))}, such as {names[0]}" for text, names in faults.items() if names]:
        raise IconError(
            f"The weights in {path} {', and '.join(found)}.\nName the model that they are of with --backbone."
        )


def patches_a_side(weights: Weights) -> int | None:
    """Of the images that a ViT's position table was made for."""
    names = (
        name for name in weights if name.endswith(("pos_embed", "position_embeddings", "position_embedding.weight"))
    )
    return next((math.isqrt(weights[name].shape[-2]) for name in names if "text" not in name), None)


def _load(path: Path) -> Mapping[str, Any]:
    refuse_pointer(path)
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise IconError(
                    f"{path} is TorchScript, as OpenAI's own CLIP files are. It holds code, so it is not read.\n"
                    "Use the model's open_clip_model.safetensors, or save torch.jit.load(FILE).state_dict() yourself."
                )
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise IconError(
            f"{path} is no PyTorch file, or holds more than tensors, such as a whole model. Save its state_dict()."
        ) from error
    if not isinstance(content, Mapping):
        raise IconError(f"{path} holds a {type(content).__name__}. Save the model's state_dict().")
    return content


def _is_spare(name: str) -> bool:
    return name.split(".")[0] in HEADS or name.endswith(UNUSED)


def _prefix_of(weights: Weights, wanted: Collection[str], path: Path) -> str:
    needed = [name for name in wanted if not _is_spare(name)]
    if needed:
        prefixes = [name.removesuffix(needed[0]) for name in weights if f".{name}".endswith(f".{needed[0]}")]
        whole = [prefix for prefix in prefixes if all(prefix + name in weights for name in needed)]
        if len(whole) > 1 and "" not in whole:
            raise IconError(f"{path} holds several networks, under {some(whole)}. Save the one that you want alone.")
        if whole:
            return min(whole)
    firsts = {"".join(name.partition(".")[:2]) for name in weights if not _is_spare(name)}
    return firsts.pop() if len(firsts) == 1 and firsts <= set(PREFIXES) else ""
