"""Class lists and orders of the standard benchmarks."""

import functools
import json
from importlib.resources import files

_FACTS = json.loads(files("icon_pipeline.datasets").joinpath("protocols.json").read_text("utf-8"))

CIFAR100_NAMES: list[str] = _FACTS["cifar100_names"]
CONTINUAL_CLIP_ORDER: list[int] = _FACTS["cifar100_continual_clip_order"]
IMAGENET100_LISTS: dict[str, list[str]] = _FACTS["imagenet100"]  # WordNet ids


@functools.cache
def imagenet_names() -> dict[str, str]:
    """From WordNet ids to the names that CLIP's zero-shot results use."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
