"""Optional dependencies."""

import importlib.util
from collections.abc import Sequence

from icon_core.errors import IconError

MODULES = {
    "heic": ["pillow_heif"],
    "hf": ["transformers"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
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
