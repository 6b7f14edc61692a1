"""From a SPEC such as `timm:resnet18.a1_in1k` to a frozen model with real weights."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from icon_core.errors import IconError
from icon_core.limits import check_limit
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.extras import require
from icon_pipeline.files import Json, differences

LIBRARIES = ("open_clip", "timm", "hf")


def split_spec(spec: str) -> tuple[str, str]:
    library, _, name = spec.partition(":")
    if library not in LIBRARIES or not name:
        raise IconError(f"{spec!r} is no model spec. Write open_clip:ARCHITECTURE/TAG, timm:NAME or hf:REPO.")
    if library == "hf":
        require("hf", spec)
    return library, name


@contextmanager
def explained(action: str, remedy: str) -> Iterator[None]:
    """Turns whatever a model library raises or logs into one short error."""
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    except IconError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:240].rstrip(".") or type(error).__name__
        raise IconError(f"Could not {action}: {cause}.\n{remedy}") from error
    finally:
        logging.disable(silenced)


def load_backbone(spec: str, weights: Path | None = None, image_size: int | None = None) -> Backbone:
    library, name = split_spec(spec)
    if weights is not None and not weights.is_file():
        raise IconError(f"There is no weights file at {weights}.")
    if image_size is not None:
        check_limit("pixels a side", image_size, "--image-size")
    remedy = "Check the name and the connection, or give this model's weights (.safetensors) with --weights FILE."
    with explained(f"load {spec}", remedy):
        loader = importlib.import_module(f"{__name__}.{library}_models")
        backbone: Backbone = loader.load(name, weights and weights.absolute(), image_size)
    backbone.model.eval().requires_grad_(False)

    probe = torch.randn(backbone.blank_images().shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), explained(f"run {spec} at {probe.shape[-1]} px", "Try another --image-size."):
        expected = backbone.model(probe)
        # The shortcut reads the library's layers by name, so it serves only where it gives the same answer.
        shortcut = backbone.class_token_model
        if shortcut and (shortcut.eval().requires_grad_(False)(probe) - expected).norm() > 1e-3 * expected.norm():
            backbone.class_token_model = None
    return backbone


def load_recorded_backbone(identity: Json, weights: Path | None) -> Backbone:
    """The backbone that made some stored features. Refuses one that would make different ones."""
    backbone = load_backbone(identity["spec"], weights, identity["preprocessing"]["size"])
    if changed := differences(identity, backbone.identity):
        raise IconError(
            f"This {identity['spec']} is not the one that made the features ({'; '.join(changed)}). "
            "Give the original weights with --weights."
        )
    return backbone
