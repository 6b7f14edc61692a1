"""How a model library makes itself known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.schema.features import Preprocessing


@dataclass(frozen=True)
class TextTower:
    embed: Callable[[list[str]], Tensor]  # on the device that `network` is on
    network: nn.Module
    words: nn.Embedding  # the layer of `network` that takes the tokens


def check_lengths(prompts: list[str], lengths: list[int], limit: int) -> None:
    for prompt, length in zip(prompts, lengths, strict=True):
        if length > limit:
            raise IconError(f"The prompt {prompt[:60]!r}… has {length} tokens; the text encoder takes {limit}.")


@dataclass(frozen=True)
class BackboneRequest:
    name: str  # the spec, after its library and the colon
    weights: Path | None  # absolute
    image_size: int | None
    activation: str | None  # that of stored features, where the name alone does not settle it


@dataclass(frozen=True)
class Pretrained:
    """What a library's loader returns."""

    network: nn.Module  # normalised images to features, as the library computes them
    preprocessing: Preprocessing
    own_size: int
    activation: str
    all_weights_hash: str  # taken before anything is resampled, which is not bit-exact across machines
    as_vit: Callable[[], ViT] | None = None  # may raise, or give a wrong answer, for another kind of network
    text_tower: TextTower | None = None


Load = Callable[[BackboneRequest], Pretrained]


@dataclass(frozen=True)
class Library:
    usage: str
    load: Load
    extra: str | None


LIBRARIES: dict[str, Library] = {}


def register_library(prefix: str, usage: str, extra: str | None = None) -> Callable[[Load], Load]:
    """For `--backbone PREFIX:USAGE`. `extra` names the optional dependencies that it needs."""

    def decorate(load: Load) -> Load:
        LIBRARIES[prefix] = Library(f"{prefix}:{usage}", load, extra)
        return load

    return decorate
