"""The options of an extraction. Importing this costs little, so that `--help` can show the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.config.validation import validated
from icon_pipeline.schema.frozen import Frozen

DEFAULT_BACKBONE = "open_clip:ViT-B-16-quickgelu/openai"


class ExtractOptions(Frozen):
    """One field for each flag of `icon extract`."""

    root: Path | None = None
    class_list: str = "first100"
    layout: str = "auto"
    column: tuple[str, ...] = ()
    domains: bool = False
    class_names: Path | None = None
    per_class: PositiveInt | None = None
    test_share: float = Field(default=0.2, ge=0, lt=1)
    seed: NonNegativeInt = 0
    strict: bool = False

    backbone: str = DEFAULT_BACKBONE
    weights: Path | None = None
    image_size: PositiveInt | None = None
    text_encoder: str | None = None
    prompts: tuple[str, ...] = ()

    adapt: bool = False
    adapt_classes: tuple[str, ...] | None = Field(default=None, min_length=1)

    fast: bool = False
    precision: str = "auto"
    merge_tokens: NonNegativeInt = 0
    min_fidelity: float | None = None
    device: Annotated[str, BeforeValidator(str)] = "auto"  # or a torch.device
    batch_size: PositiveInt | None = None
    chunk_size: int = Field(default=256, ge=1, le=65_536)
    compile: bool | None = None
    ray: str | None = None
    workers: PositiveInt | None = None

    views: NonNegativeInt = 0
    shifts: tuple[str, ...] = ()
    view_per_class: PositiveInt | None = None
    shift_per_class: PositiveInt | None = None

    @property
    def reading(self) -> ReadingChoices:
        return ReadingChoices.of(self.layout, self.column, self.class_names, self.domains)

    @property
    def wants_a_clusters_gpus(self) -> bool:
        return self.device == "cuda" and self.ray not in (None, "local")

    @property
    def adapts(self) -> bool:
        return self.adapt or self.adapt_classes is not None

    @model_validator(mode="after")
    def _limits_have_something_to_limit(self) -> Self:
        if self.workers and not self.ray:
            raise ValueError("--workers counts Ray actors. Add --ray local or --ray ADDRESS")
        if self.ray not in (None, "local") and self.device.startswith("cuda:"):
            raise ValueError("a cluster hands out its own GPUs. Use --device cuda, and --workers for their number")
        if (self.view_per_class or self.shift_per_class) and not (self.views or self.shifts):
            raise ValueError("--view-per-class and --shift-per-class limit views. Add --views or --shifts")
        return self


def extract_options(given: Mapping[str, Any]) -> ExtractOptions:
    return validated(ExtractOptions(), given, "option", lambda name: "--" + name.replace("_", "-"))
