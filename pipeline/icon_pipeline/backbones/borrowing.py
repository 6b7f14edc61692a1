"""What the libraries' loaders share, to read a library's network and its weights."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.environment.hub import HubFailure, require_reachable
from icon_pipeline.storage.digests import digest

NEAREST_TO_CLIP = "hf:google/siglip-base-patch16-224"
PROBE_SUMS = 8


class Bound(nn.Module):
    """A function of a module and a tensor, as a module."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(self.module, inputs)


class _Reached(Exception):
    pass


def offsets_before(layer: nn.Module, network: nn.Module, size: int) -> Tensor:
    """The tokens (tokens, width) that reach `layer` for an image of zeros."""
    seen = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs[0])
        raise _Reached

    with layer.register_forward_pre_hook(stop), contextlib.suppress(_Reached):
        network(torch.zeros(1, 3, size, size))
    return seen[0][0]


def hash_of_weights(tensors: Iterable[Tensor]) -> str:
    """Sorted by content, because the libraries rename their layers between versions."""
    return digest(sorted(digest(t.detach().float().cpu().numpy()) for t in tensors if t.is_floating_point()))


def probe_images(size: int, count: int = 1) -> Tensor:
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def probe_output_of(features: Tensor) -> tuple[float, ...]:
    """A few sums over the first probe's feature, which any change to the network's code would move."""
    waves = torch.outer(torch.arange(1.0, PROBE_SUMS + 1), torch.arange(1.0, features.shape[1] + 1)).double().cos()
    return tuple(float(f"{value:.4g}") for value in (waves @ features[0].double().nan_to_num()).tolist())


def activation_of(network: nn.Module, among: Sequence[str]) -> str:
    kinds = {type(module).__name__ for module in network.modules()}
    return next((kind for kind in among if kind in kinds), "other")


def require_from_hub(spec: str, repo: str, files: Sequence[str], otherwise: str) -> None:
    """`files` are the names that the weights may have, and `otherwise` says how to supply them by hand."""
    try:
        require_reachable(repo, files)
    except HubFailure as error:
        advice = f"Set HF_ENDPOINT to a mirror, or {otherwise}."
        if "openai" in repo:
            advice += f" The nearest other backbone is --backbone {NEAREST_TO_CLIP}."
        raise IconError(f"Could not get {spec}: {error}.\n{advice}") from error
