"""What every backbone offers, whichever library it comes from."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.vit import ClassTokenViT
from icon_pipeline.files import Json, digest

TextTower = Callable[[list[str]], Tensor]
LONGEST_ASPECT_RESIZED_WHOLE = 32


@dataclass(frozen=True)
class Preprocessing:
    size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: str = "shortest"  # or "squash", which some open_clip models are trained with

    def fit(self, image: Image.Image) -> Image.Image:
        """Resizes the short side and crops the centre, pixel for pixel as torchvision does."""
        size, resample = self.size, Image.Resampling[self.interpolation.upper()]
        if self.resize == "squash":
            return image.resize((size, size), resample)
        short = min(image.size)
        if max(image.size) > LONGEST_ASPECT_RESIZED_WHOLE * short:  # a sliver would swell to gigabytes
            left, top = ((side - short) / 2 for side in image.size)
            return image.resize((size, size), resample, box=(left, top, left + short, top + short))
        width, height = (int(size * side / short) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        return image.resize((width, height), resample).crop((left, top, left + size, top + size))


@dataclass
class Backbone:
    spec: str
    weights: Path | None
    preprocessing: Preprocessing
    activation: str
    model: nn.Module  # normalised images to features, as its library computes them
    class_token_model: ClassTokenViT | None = None  # the same function, with less work
    text_tower: TextTower | None = None

    @cached_property
    def identity(self) -> Json:
        """All about the backbone that changes a feature."""
        # Position tables are resampled to the image size, which is not bit-exact across machines.
        tensors = (t for name, t in self.model.state_dict().items() if "pos_" not in name and "position" not in name)
        # Sorted by content, because the libraries rename their layers between versions.
        hashes = sorted(digest(t.detach().float().cpu().numpy()) for t in tensors if t.is_floating_point())
        return {
            "spec": self.spec,
            "weights_hash": digest(hashes),
            "activation": self.activation,
            "preprocessing": asdict(self.preprocessing),
        }

    def blank_images(self, count: int = 1) -> Tensor:
        return torch.zeros(count, 3, self.preprocessing.size, self.preprocessing.size)


def require_all_weights(missing: list[str]) -> None:
    if missing:
        raise ValueError(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}")


def check_prompt_lengths(prompts: list[str], lengths: list[int], limit: int) -> None:
    for prompt, length in zip(prompts, lengths, strict=True):
        if length > limit:
            raise IconError(f"The prompt {prompt[:60]!r}… has {length} tokens; the text encoder takes {limit}.")
