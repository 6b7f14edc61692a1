"""Class lists and orders of the standard benchmarks."""

import json
from importlib.resources import files

_FACTS = json.loads(files("icon_pipeline.datasets").joinpath("protocols.json").read_text("utf-8"))

CIFAR100_NAMES: list[str] = _FACTS["cifar100_names"]
CONTINUAL_CLIP_ORDER: list[int] = _FACTS["cifar100_continual_clip_order"]
IMAGENET100_LISTS: dict[str, list[str]] = _FACTS["imagenet100"]  # WordNet ids
