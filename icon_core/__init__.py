"""The maths of icon: tensors in, tensors out. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from icon_core.errors import IconError

if TYPE_CHECKING:
    from icon_core.learner import FeatureSpace, Learner, Settings, Task
    from icon_core.methods import register

__all__ = ["FeatureSpace", "IconError", "Learner", "Settings", "Task", "register"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `icon --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("icon_core.methods" if name == "register" else "icon_core.learner"), name)
