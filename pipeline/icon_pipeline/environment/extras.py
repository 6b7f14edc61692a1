"""Modules that are looked for when they are needed: optional dependencies, and files that register themselves."""

import importlib.util
import pkgutil
from collections.abc import Sequence
from types import ModuleType

from icon_core.errors import IconError

MODULES = {
    "heic": ["pillow_heif"],
    "hf": ["transformers"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
    "openvino": ["openvino", "onnx", "onnxscript"],
    "ray": ["ray"],
    "sweep": ["optuna"],
    "tensorboard": ["tensorboard"],
}


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in MODULES[extra])


def require(extra: str, purpose: str, modules: Sequence[str] = ()) -> None:
    """`modules` are those of the extra that only this purpose needs."""
    missing = [module for module in modules or MODULES[extra] if importlib.util.find_spec(module) is None]
    if missing:
        raise IconError(f"{purpose} needs the '{extra}' extra. Install it with: pip install {' '.join(missing)}")


def import_all_of(package: ModuleType) -> None:
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
