"""A model with its backbone loaded, for labelling images from Python."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from icon_pipeline.backbones.own_module import recorded_module
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.in_memory import as_raw_image
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.operations.images import encode_images, encoder_of, image_tower_of
from icon_pipeline.operations.prediction import check_options, predictions
from icon_pipeline.runs import store


class Predictor:
    """What `load_model` returns.

    Attributes:
        class_names: In the order in which they were learned, and then those that are only named.
    """

    def __init__(self, path: Path, device: str, weights: Path | None, backbone: str | torch.nn.Module | None) -> None:
        model = self._model = store.load_model(path, choose_device(device))
        if isinstance(backbone, torch.nn.Module):
            loaded = recorded_module(backbone, model.source.backbone if model.source else None)
        else:
            loaded = image_tower_of(model, weights, backbone)
        self._encoder = encoder_of(model, loaded, quiet=True)
        self.class_names = model.all_names

    def predict(self, images: Any, top_k: int = 1, reject: float | None = None) -> list[dict[str, Any]]:
        """The entries of `icon predict --json`, one for each image. `path` is None for an image in memory.

        Args:
            images: One image or a list of them: paths, the bytes of files, PIL images, or arrays (height, width,
                channels) of 0 to 255. A tensor may have its channels first, and floats may run from 0 to 1.
            top_k: Labels for each image.
            reject: Marks images as `unknown`, at the cost of this share of the known classes' images.
        """
        check_options(self._model, top_k, reject)
        is_one = isinstance(images, str | bytes | os.PathLike | Image.Image)
        is_one |= isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3)
        raw = [as_raw_image(image) for image in ([images] if is_one else images)]
        if not raw:
            return []
        paths = [as_text(image) if isinstance(image, str) else None for image in raw]
        names = [path or f"image {index}" for index, path in enumerate(paths)]
        features, unreadable = encode_images(self._encoder, self._model, raw, names, strict=False)
        entries = predictions(self._model, torch.from_numpy(features), paths, unreadable, top_k, reject)
        return [entry.as_json() for entry in entries]


def load_model(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    backbone: str | torch.nn.Module | None = None,
) -> Predictor:
    """Opens a model or a finished run, and keeps its backbone loaded.

    Args:
        path: The model's file or the run's folder.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        weights: The backbone's weights, if their file has moved.
        backbone: Its SPEC, if its folder has moved, or the module that `extract` was given.

    Example:
        >>> model = load_model("runs/photos")
        >>> [entry["label"] for entry in model.predict(["photos/test/red/000.png"])]
        ['red']
    """
    return Predictor(Path(path), device, Path(weights) if weights else None, backbone)
