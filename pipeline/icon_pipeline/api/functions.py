"""The commands' work, as functions."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from icon_core.errors import IconError
from icon_pipeline.backbones.own_module import module_backbone, read_preprocessing
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.extraction import extract_options
from icon_pipeline.config.keys import make_config
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.name_files import with_names
from icon_pipeline.datasets.objects import read_object
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.ingest.extracting import extraction
from icon_pipeline.runs.training import Trainer

AnyPath = str | os.PathLike[str]


def extract(dataset: Any = None, out: AnyPath | None = None, **options: Any) -> Cache:
    """Runs a backbone over a dataset and caches the features, as `icon extract` does. Repeat it to resume or update.

    Args:
        dataset: What `--dataset` takes: a name, a folder, a manifest or an archive. Or an object: a
            PyTorch or Hugging Face dataset, a list of (image, label), or a dict of those under `train` and `test`.
            With `unlabelled` or `corrections`, it may be left out.
        out: The cache's folder. By default `data/NAME.zarr`.
        **options: The command's flags, with underscores: `backbone="timm:resnet18.a1_in1k"`, `per_class=10`,
            `fast=True`. `prompts` stands for both `--prompt` and `--prompts`: one template, a list of them, or
            the `Path` of a file of them. `shifts`, `column` and `adapt_classes` may be lists.
            `backbone` may be your own `nn.Module`, from normalised images to (images, dimensions). It then needs
            `preprocessing`: a torchvision transform that resizes, crops and normalises, or a dict with `size`,
            `mean` and `std`.

    Returns:
        The finished cache.

    Example:
        >>> cache = extract("photos", "data/photos.zarr")
        >>> cache.class_names
        ['blue', 'green', 'red', 'yellow']
    """
    module = None
    if isinstance(options.get("backbone"), nn.Module):
        module = module_backbone(options.pop("backbone"), read_preprocessing(options.pop("preprocessing", None)))
        if strangers := sorted(options.keys() & {"weights", "image_size"}):
            raise IconError(f"{strangers[0]} is for a backbone that is named by a SPEC, not for a module.")
    chosen = extract_options(options)
    images: str | ImageDataset | None = None
    if isinstance(dataset, str | os.PathLike):
        images = os.fspath(dataset)
    elif dataset is not None:
        images = with_names(read_object(dataset, chosen.test_share, chosen.seed, chosen.reading), chosen.class_names)
    return extraction.extract_features(images, Path(out) if out else None, chosen, module).cache


def open_cache(path: AnyPath) -> Cache:
    """Opens a cache that `icon extract` or `icon import` made.

    Args:
        path: Its folder.

    Example:
        >>> cache = open_cache("data/photos.zarr")
        >>> train = cache.load("train")
        >>> train.features.shape == (len(train.labels), cache.dimensions)
        True
    """
    return Cache(Path(path))


def run_scenario(
    cache: Cache | AnyPath, *, out: AnyPath | None = None, device: str = "auto", **config: Any
) -> dict[str, Any]:
    """Learns a cache's classes task after task, as `icon train` does. A finished run is reused.

    Args:
        cache: A cache, or its folder.
        out: The run's folder. By default under `runs/`, named by its settings.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        **config: Config keys, of the scenario and of the method.

    Returns:
        What `icon train --json` prints. `accuracy_matrix` is (tasks, tasks), in percent.

    Example:
        >>> results = run_scenario("data/photos.zarr", method="lda", tasks=2)
        >>> results["last_accuracy"], len(results["accuracy_matrix"])
        (100.0, 2)
    """
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    chosen = make_config(config, cache.exemplars)
    return Trainer(cache, choose_device(device)).train(chosen, Path(out) if out else None).results().as_json()
