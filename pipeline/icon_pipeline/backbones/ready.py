"""A ViT that has been loaded and verified once is kept ready, so that later commands need not import its library."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.plain_layers import Unknown, built, described
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.schema.features import BackboneIdentity
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.keeping import kept_path
from icon_pipeline.storage.migrations import READY_BACKBONE, Tensors
from icon_pipeline.storage.tensor_files import read_tensors, write_tensors


def image_tower(identity: BackboneIdentity, weights: Path | None, load: Callable[[], Backbone]) -> Backbone:
    """What `load` gives, perhaps without its text tower. Local files that have changed are loaded again."""
    local = Path(identity.spec.split(":", 1)[-1].removeprefix("local-dir:"))
    files = [
        file for file in (weights, *(sorted(local.iterdir()) if local.is_dir() else ())) if file and file.is_file()
    ]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    path = kept_path(f"backbone-{digest(identity.of_the_network())}.safetensors")
    with contextlib.suppress(OSError, IconError):
        header, tensors = read_tensors(path, "", READY_BACKBONE)
        if header["files"] == digest(stamps):
            vit = built(header["layers"], tensors).eval()
            assert isinstance(vit, ViT)
            return Backbone(identity, weights, header["own_size"], vit, vit, None)
    backbone = load()
    with contextlib.suppress(OSError, Unknown):  # it then takes as long the next time
        _keep(backbone, path, digest(stamps))
    return backbone


@torch.no_grad()
def _keep(backbone: Backbone, path: Path, files: str) -> None:
    if backbone.vit is None:
        return
    tensors: Tensors = {}
    layers = described(backbone.vit, tensors)
    probe = torch.randn(backbone.blank_images().shape, generator=torch.Generator().manual_seed(0))
    if torch.allclose(built(layers, tensors)(probe), backbone.vit(probe), rtol=1e-4, atol=1e-5):
        write_tensors(path, {"layers": layers, "own_size": backbone.own_size, "files": files}, tensors, READY_BACKBONE)
