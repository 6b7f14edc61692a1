"""The commands' work, as functions."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import module_backbone, read_preprocessing
from icon_pipeline.cache import extraction
from icon_pipeline.cache.reader import Cache
from icon_pipeline.data.objects import as_raw_images
from icon_pipeline.devices import choose_device
from icon_pipeline.encode.encoder import Encoded, report_unreadable
from icon_pipeline.io import as_text
from icon_pipeline.model.model import Model
from icon_pipeline.operations.prediction import (
    Prediction,
    check_options,
    encode_images,
    encoder_of,
    predictions,
    with_folders_listed,
)
from icon_pipeline.operations.tagging import results_of, train_tags
from icon_pipeline.options import ExtractOptions, checked_options
from icon_pipeline.runs import store
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.training import Trainer

AnyPath = str | os.PathLike[str]


def fit(source: Any, out: AnyPath = "model.icon", *, force: bool = False, **options: Any) -> dict[str, Any]:
    """Makes a tested model and its report from images, as `icon fit` does. Repeat it when they have changed.

    Args:
        source: What `extract` takes as its dataset.
        out: The model's file. Its cache and its report are written beside it.
        force: Learns a batch that would be held back.
        **options: Those of `extract`. Without a `backbone`, it chooses one.

    Returns:
        What `icon fit --json` prints.

    Example:
        >>> fit("photos", "fitted.icon")["accuracy"]
        100.0
    """
    from icon_pipeline.api.fitting import fit_model  # only here, since a report's libraries are slow to import

    dataset, checked, module = _read(source, options)
    return fit_model(dataset, Path(out), checked, module, force).as_json()


def extract(dataset: Any = None, out: AnyPath | None = None, **options: Any) -> Cache:
    """Runs a backbone over a dataset and caches the features, as `icon extract` does. Repeat it to resume or update.

    Args:
        dataset: What `--dataset` takes: a name, a folder, a manifest or an archive. Or an object: a
            PyTorch or Hugging Face dataset, a DataFrame with the columns of a manifest, a list of (image, label),
            or a dict of those under `train` and `test`. With `unlabelled` or `corrections`, it may be left out.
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
    source, checked, module = _read(dataset, options)
    return extraction.extract_features(source, Path(out) if out else None, checked, module).cache


def _read(dataset: Any, options: dict[str, Any]) -> tuple[object, ExtractOptions, Backbone | None]:
    module = None
    if isinstance(options.get("backbone"), nn.Module):
        module = module_backbone(options.pop("backbone"), read_preprocessing(options.pop("preprocessing", None)))
        if strangers := sorted(options.keys() & {"weights", "image_size"}):
            raise IconError(f"{strangers[0]} is for a backbone that is named by a SPEC, not for a module.")
    source = os.fspath(dataset) if isinstance(dataset, os.PathLike) else dataset
    return source, checked_options(ExtractOptions(), options), module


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
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        **config: Config keys, of the scenario and of the method.

    Returns:
        What `icon train --json` prints. `accuracy_matrix` is (tasks, tasks), in percent.

    Example:
        >>> results = run_scenario("data/photos.zarr", method="lda", tasks=2)
        >>> results["last_accuracy"], len(results["accuracy_matrix"])
        (100.0, 2)
    """
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    if cache.has_tags:
        return results_of(train_tags(cache, config, Path(out) if out else None)).as_json()
    chosen = make_config(config, cache.header.exemplars)
    return Trainer(cache, choose_device(device)).train(chosen, Path(out) if out else None).results().as_json()


class Predictor:
    """What `load_model` returns.

    Attributes:
        class_names: In the order in which they were learned, and then those that are only named.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._encoder = encoder_of(model)
        self.class_names = model.all_names

    def predict(self, images: Any, top_k: int = 1, reject: float | None = None) -> list[dict[str, Any]]:
        """The entries of `icon predict --json`, one for each image. `path` is None for an image in memory.

        Args:
            images: One image or a list of them: files, folders, open files or their bytes, PIL images, or RGB arrays
                (height, width, channels) of 0 to 255. OpenCV reads BGR, so reverse its channels.
                A tensor may have its channels first, and floats may run from 0 to 1.
            top_k: Labels for each image.
            reject: Marks more images as `unknown`, at the cost of this share of the known classes' images.
        """
        return [entry.as_json() for entry in self._predictions(images, top_k, reject)]

    def predict_frame(self, images: Any, top_k: int = 1, reject: float | None = None) -> Any:
        """The same as a pandas DataFrame, with a row for each image."""
        import pandas

        from icon_pipeline.report.predictions import prediction_rows

        return pandas.DataFrame(prediction_rows(self._predictions(images, top_k, reject), wide=True))

    def predict_proba(self, images: Any) -> NDArray[np.float32]:
        """(images, classes), in the order of `class_names`. An unreadable image is an error."""
        features = torch.from_numpy(self.embed(images))
        return (self._model.probabilities(features) if len(features) else torch.zeros(0, len(self.class_names))).numpy()

    def embed(self, images: Any) -> NDArray[np.float16]:
        """(images, dimensions), as a cache has them. An unreadable image is an error."""
        return self._encoded(images, strict=True)[0].features

    def _encoded(self, images: Any, strict: bool) -> tuple[Encoded, list[str | None]]:
        if not (raw := with_folders_listed(as_raw_images(images))):
            return Encoded(np.zeros((0, self._model.space.dimensions), np.float16), {}), []
        paths = [as_text(image) if isinstance(image, str) else None for image in raw]
        names = [path or f"image {index}" for index, path in enumerate(paths)]
        encoded = encode_images(self._encoder, self._model, raw)
        report_unreadable(names, encoded.left_out, strict or len(encoded.left_out) == len(raw))
        return encoded, paths

    def _predictions(self, images: Any, top_k: int, reject: float | None) -> list[Prediction]:
        check_options(self._model, top_k, reject)
        encoded, paths = self._encoded(images, strict=False)
        return predictions(self._model, encoded, paths, top_k, reject) if paths else []


def load_model(
    path: AnyPath, *, device: str = "auto", weights: AnyPath | None = None, backbone: str | nn.Module | None = None
) -> Predictor:
    """Opens a model or a finished run, and keeps its backbone loaded.

    Args:
        path: The model's file or the run's folder.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        weights: The backbone's weights, if their file has moved.
        backbone: Its SPEC, if its folder has moved or is not on record, or the module that `extract` was given.

    Example:
        >>> model = load_model("runs/photos")
        >>> [entry["label"] for entry in model.predict(["photos/test/red/000.png"])]
        ['red']
    """
    backbone_is_at = Path(weights) if weights else None, backbone
    return Predictor(store.load_model(Path(path), choose_device(device), backbone_is_at))
