"""The commands' work, as functions."""

import os
from pathlib import Path
from typing import Any

from icon_pipeline.cache.reader import Cache
from icon_pipeline.devices import choose_device
from icon_pipeline.extraction.options import ExtractOptions
from icon_pipeline.runs.config import make_config, split_list
from icon_pipeline.runs.training import train

AnyPath = str | os.PathLike[str]


def extract(dataset: AnyPath, out: AnyPath | None = None, **options: Any) -> Cache:
    """`icon extract`. Each flag is a keyword, such as `backbone="timm:resnet18.a1_in1k"` or `per_class=10`."""
    from icon_pipeline.extraction.extract import extract_features

    readers: dict[str, Any] = {
        "root": Path,
        "weights": Path,
        "shifts": split_list,
        "prompts": lambda one: [one],
    }
    options |= {key: read(options[key]) for key, read in readers.items() if isinstance(options.get(key), str)}
    return extract_features(os.fspath(dataset), Path(out) if out else None, ExtractOptions(**options)).cache


def open_cache(path: AnyPath) -> Cache:
    """The cache's `class_names`, its `text_embeddings`, and `load(split)` with `features` and `labels`."""
    return Cache(Path(path))


def run_scenario(
    cache: Cache | AnyPath, *, out: AnyPath | None = None, device: str = "auto", **config: Any
) -> dict[str, Any]:
    """`icon train`. Each config key is a keyword, and the result is what `icon train --json` prints."""
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    chosen = make_config(config, cache.exemplars)
    return train(cache, chosen, choose_device(device), Path(out) if out else None).results()
