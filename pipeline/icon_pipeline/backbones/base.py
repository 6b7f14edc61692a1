"""What every backbone offers, whichever library it comes from."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.registry import TextTower
from icon_pipeline.backbones.updates import Update, combined, with_update
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.schema.features import BackboneIdentity, Preprocessing, Teaching
from icon_pipeline.storage.tensor_files import tensors_digest


@dataclass(frozen=True)
class Backbone:
    identity: BackboneIdentity
    weights: Path | None
    own_size: int
    network: nn.Module  # normalised images to exact features
    vit: ViT | None  # the same function, if it is a plain vision transformer
    text_tower: TextTower | None
    update: Update = field(default_factory=dict)
    teaching: Teaching | None = None  # if it has just been tuned without labels, so that results say what it saw

    @property
    def spec(self) -> str:
        return self.identity.spec

    @property
    def preprocessing(self) -> Preprocessing:
        return self.identity.preprocessing

    def reading_as(self, other: BackboneIdentity) -> "Backbone":
        """With the way of reading files that some stored features were made with."""
        return replace(self, identity=self.identity.reading_as(other))

    def resizing(self, rule: str) -> "Backbone":
        """Under another rule than its own, the whole image fills the side."""
        if rule == self.preprocessing.resize:
            return self
        preprocessing = self.preprocessing.changed(resize=rule, cropped_from=None)
        return replace(self, identity=self.identity.changed(preprocessing=preprocessing))

    def joining(self, blocks: tuple[int, ...]) -> "Backbone":
        """With those inner blocks after its feature. It comes after any tuning, which sees the feature alone."""
        if not blocks:
            return self
        vit = copy.copy(self.required_vit("--inner"))
        vit.inner = blocks
        return replace(self, identity=self.identity.changed(inner=blocks), network=vit, vit=vit)

    @property
    def inner_dimensions(self) -> int:
        return len(self.vit.inner) * self.vit.stem.offsets.shape[1] if self.vit else 0

    def blank_images(self, count: int = 1) -> Tensor:
        return torch.zeros(count, 3, self.preprocessing.size, self.preprocessing.size)

    def required_vit(self, purpose: str) -> ViT:
        if self.vit is None:
            raise IconError(f"{purpose} needs a plain vision transformer, and {self.spec} is not one.")
        return self.vit

    def tuned(self, update: Update, size: int) -> "Backbone":
        """With `update` folded into its weights. The update brings its own positions, for images of `size`."""
        vit = with_update(self.required_vit("A tuned backbone"), update)
        update = combined(self.update, update)
        identity = self.identity.changed(
            preprocessing=self.preprocessing.changed(size=size), update=tensors_digest(update), probe_output=None
        )
        return replace(self, identity=identity, network=vit, vit=vit, update=update)
