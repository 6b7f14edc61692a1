"""A ViT that has been verified once is kept, so that later commands need not import its library.

For CLIP that cuts `icon predict` to a third of its time.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.tuning import linear_of, with_replaced
from icon_pipeline.backbones import vit
from icon_pipeline.backbones.base import Backbone, probe_images
from icon_pipeline.description import BackboneIdentity
from icon_pipeline.digests import digest
from icon_pipeline.io import kept_path, make_room_beside
from icon_pipeline.migrations import VERIFIED_BACKBONE
from icon_pipeline.tensor_files import read_arrays, write_tensors


class QuickGelu(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * torch.sigmoid(1.702 * inputs)


class Gain(nn.Module):
    def __init__(self, gains: nn.Parameter) -> None:
        super().__init__()
        self.gains = gains

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.gains


# All that a kept file may build.
OURS = vit.ViT, vit.Stem, vit.Block, vit.AllTokens, vit.ClassToken, vit.AttentionPool, QuickGelu, Gain


PLAIN = (*OURS, nn.Identity, nn.GELU, nn.Linear, nn.LayerNorm, nn.Sequential, nn.ModuleList)


def image_tower(identity: BackboneIdentity, weights: Path | None, load: Callable[[], Backbone]) -> Backbone:
    """What `load` gives, perhaps without its text tower. It is called again once local weights or our code change."""
    local = Path(identity.spec.split(":", 1)[-1].removeprefix("local-dir:"))
    files = [Path(__file__), Path(vit.__file__), weights, *(sorted(local.iterdir()) if local.is_dir() else ())]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file and file.is_file()]
    path = kept_path(f"backbone-{digest(identity.of_the_network())}")
    made_from = digest(stamps, torch.__version__)
    with suppress(OSError, IconError), torch.serialization.safe_globals(list(PLAIN)):
        header, tensors = read_arrays(path, "", VERIFIED_BACKBONE, "pt")
        if header["made_from"] == made_from:
            network = torch.load(io.BytesIO(tensors["network"].numpy().data), weights_only=True)
            return Backbone(identity, weights, header["own_size"], network, network, None)
    backbone = load()
    with suppress(OSError, NotImplementedError):  # it then takes as long the next time
        _keep(backbone, path, made_from)
    return backbone


@torch.no_grad()
def _keep(backbone: Backbone, path: Path, made_from: str) -> None:
    if backbone.vit is None:
        return
    network = _with_plain_layers(backbone.vit).eval()
    probe = probe_images(backbone.preprocessing.size)
    if torch.allclose(network(probe), backbone.vit(probe), rtol=1e-4, atol=1e-5):
        torch.save(network, content := io.BytesIO())
        tensors = {"network": torch.frombuffer(content.getbuffer(), dtype=torch.uint8)}
        write_tensors(path, {"own_size": backbone.own_size, "made_from": made_from}, tensors, VERIFIED_BACKBONE)
        make_room_beside(path)


def _with_plain_layers(layer: nn.Module) -> nn.Module:
    """A guess for a library's own class, which the caller checks."""
    children = list(layer.children())
    parameters = list(layer.parameters())
    if type(layer) in PLAIN:
        return with_replaced(layer, {child: _with_plain_layers(child) for child in children})
    if isinstance(layer, nn.Linear):
        return linear_of(layer.weight, layer.bias)
    if isinstance(layer, nn.LayerNorm):
        norm = nn.LayerNorm(list(layer.normalized_shape), layer.eps)
        norm.weight = layer.weight
        norm.bias = layer.bias
        return norm
    if len(linears := [child for child in children if isinstance(child, nn.Linear)]) == 2:  # an MLP
        between = [child for child in children if child not in linears]
        return _with_plain_layers(nn.Sequential(linears[0], *between, linears[1]))
    if len(parameters) == 1:
        return Gain(parameters[0])
    probe = torch.linspace(-4, 4, 64).view(1, 8, 8)
    if not parameters and (found := layer(probe.clone())).shape == probe.shape:
        for function in (nn.Identity(), nn.GELU(), nn.GELU("tanh"), QuickGelu()):
            if torch.allclose(function(probe), found, atol=1e-6):
                return function
    raise NotImplementedError
