"""Continual learning on frozen vision models. Only the names in `__all__` are public."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icon_pipeline.api.estimator import IconClassifier
    from icon_pipeline.api.functions import extract, fit, load_model, open_cache, run_scenario

__all__ = ["IconClassifier", "extract", "fit", "load_model", "open_cache", "run_scenario"]

# ONNX Runtime sends usage statistics unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `icon --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "estimator" if name == "IconClassifier" else "functions"
    return getattr(importlib.import_module(f"icon_pipeline.api.{module}"), name)
