"""The default method's settings."""

from typing import Literal

from pydantic import Field, model_validator

from icon_core.methods.icon.network import LatentDim, NetworkSettings


class IconSettings(NetworkSettings):
    epochs: float = Field(default=1.75, gt=0)
    min_steps: int = Field(default=10, ge=1)
    latent_dim: LatentDim = "all"
    flow_blocks: int = Field(default=1, ge=0, le=64)
    flow_width: int = Field(default=64, ge=1, le=16_384)
    posterior_std: float = Field(default=0.05, gt=0)
    head_width: int = Field(default=768, ge=1, le=65_536)
    similarity: Literal["cosine", "dot"] = "dot"
    likelihood_epochs: float = Field(default=0.1, ge=0)
    kl_epochs: float = Field(default=0.1, ge=0)
    memory: int = Field(default=0, ge=0)
    new_share: float = Field(default=0.25, gt=0, lt=1)
    clusters: int = Field(default=32, ge=1, le=1024)
    rank: int = Field(default=32, ge=0, le=8192)
    ridge: float = Field(default=0.3, gt=0)
    class_weight: float = Field(default=0.4, ge=0)
    input_map: bool = True
    statistical_replay: bool = True
    adjust_logits: bool = True
    nce_head: bool = True
    likelihood_head: bool = True
    centre_head: bool = True
    zero_shot_head: bool = True
    fit_head_weights: bool = True

    @model_validator(mode="after")
    def _has_a_head(self) -> "IconSettings":
        if not (self.nce_head or self.likelihood_head or self.centre_head):
            raise ValueError("nce_head, likelihood_head and centre_head cannot all be off")
        return self
