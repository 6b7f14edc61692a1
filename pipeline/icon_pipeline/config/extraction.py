"""The options of an extraction, each with its flag. Importing this costs little, so that `--help` is quick."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from icon_pipeline.config.parsing import read_class_list, read_prompts, split_list
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.config.validation import validated
from icon_pipeline.schema.frozen import Frozen

DEFAULT_BACKBONE = "open_clip:ViT-B-16-quickgelu/openai"
SPEED, VIEWS = "Speed", "Views, for icon stabilize"
Positive, NotNegative = Field(gt=0), Field(ge=0)


@dataclass(frozen=True)
class Flag:
    help: str
    panel: str | None = None
    typed_as: Any = None  # on the command line, if not as the field


Texts = tuple[str, ...]
Repeatable = list[str] | None
Fit = Literal["crop", "pad", "squash"]


class ExtractOptions(Frozen):
    root: Annotated[Path | None, Flag("Your copy of the dataset, or the base of a manifest's paths.")] = None
    layout: Annotated[str, Flag("What names the classes: the top folders, the leaves, tables, or auto.")] = "auto"
    column: Annotated[
        Texts, Flag("A table's column, as label=NAME or group=NAME. Repeatable.", typed_as=Repeatable)
    ] = ()
    class_names: Annotated[Path | None, Flag("A file with a name for each label: in order, or beside it.")] = None
    unlabelled: Annotated[Path | None, Flag("A folder of images without labels, for icon review.")] = None
    corrections: Annotated[
        Path | None, Flag("The CSV from icon review's page. With --out, nothing else is needed.")
    ] = None
    domains: Annotated[bool, Flag("Read <domain>/<class>/ folders, each domain as a task.")] = False
    class_list: Annotated[str, Flag("For imagenet100: first100, pycil or cmc.")] = "first100"
    per_class: Annotated[int | None, Positive, Flag("Only the first N images of each class in each split.")] = None
    test_share: Annotated[float, Field(ge=0, lt=1), Flag("The share held out where there is no test split.")] = 0.2
    seed: Annotated[int, NotNegative, Flag("Seeds that split, the views, --fast and --adapt.")] = 0
    strict: Annotated[bool, Flag("Stop at an unreadable image instead of leaving it out.")] = False

    backbone: Annotated[str, Flag("open_clip:NAME/TAG, timm:NAME or hf:REPO. By default CLIP.")] = DEFAULT_BACKBONE
    weights: Annotated[Path | None, Flag("A local file with the backbone's weights.")] = None
    image_size: Annotated[int | None, Positive, Flag("The side in pixels, if not the backbone's own.")] = None
    fit: Annotated[
        Fit | None, Flag("crop, pad or squash, to a square. By default as the backbone does.", typed_as=str | None)
    ] = None
    text_encoder: Annotated[str | None, Flag("A SPEC or none. By default the backbone's text tower.")] = None
    prompts: Texts = ()  # from both --prompt and --prompts

    inner: Annotated[bool, Flag("Join a ViT's inner tokens to its feature: wider, and more accurate.")] = False
    adapt: Annotated[bool, Flag("First tune a ViT on the first task's training images.")] = False
    adapt_classes: Annotated[
        Texts | None, Field(min_length=1), Flag("Adapt on these instead: a list, a file, or all.", typed_as=str | None)
    ] = None
    tune: Annotated[Texts, Flag("A tuning recipe by its name, as fast or adapt. Repeatable.", typed_as=Repeatable)] = ()

    fast: Annotated[bool, Flag("First teach a ViT to give its features from smaller images.", SPEED)] = False
    precision: Annotated[str, Flag("auto, fp32, fp16, bf16 or int8.", SPEED)] = "auto"
    merge_tokens: Annotated[int, NotNegative, Flag("Tokens merged in each block: faster, less exact.", SPEED)] = 0
    min_fidelity: Annotated[float | None, Flag("The least mean cosine to the exact features to accept.", SPEED)] = None
    device: Annotated[str, BeforeValidator(str), Flag("auto, cpu, cuda or cuda:N.", SPEED)] = "auto"
    batch_size: Annotated[int | None, Positive, Flag("By default what suits the device.", SPEED)] = None
    chunk_size: Annotated[int, Field(ge=1, le=65_536), Flag("Rows that are stored at a time.", SPEED)] = 256
    compile: Annotated[
        bool | None, Flag("Use torch.compile. Unasked, large jobs use it on CUDA, and another runtime on a CPU.", SPEED)
    ] = None
    ray: Annotated[str | None, Flag("Spread the work over Ray: local, or a cluster's address.", SPEED)] = None
    workers: Annotated[int | None, Positive, Flag("Ray actors. By default one for each GPU.", SPEED)] = None

    views: Annotated[int, NotNegative, Flag("Augmented views of each training image.", VIEWS)] = 0
    shifts: Annotated[Texts, Flag("rotation, location, hue, blur, texture, background or all.", VIEWS, str | None)] = ()
    view_per_class: Annotated[int | None, Positive, Flag("Only a class's first N images get views.", VIEWS)] = None
    shift_per_class: Annotated[int | None, Positive, Flag("The same limit for test images.", VIEWS)] = None

    @field_validator("column", "prompts", "tune", "shifts", "adapt_classes", mode="before")
    @classmethod
    def _as_list(cls, given: object, field: Any) -> object:
        """One text stands for a list, as it does on the command line."""
        if field.field_name == "prompts" and isinstance(given, os.PathLike):
            return read_prompts(Path(given))
        if not isinstance(given, str):
            return given
        read = {"shifts": split_list, "adapt_classes": read_class_list}.get(field.field_name)
        return read(given) if read else [given]

    @property
    def reading(self) -> ReadingChoices:
        choices = ReadingChoices.of(self.layout, self.column, self.class_names, self.domains)
        return replace(choices, pile=self.unlabelled and Path(os.path.realpath(self.unlabelled)))

    @property
    def wants_a_clusters_gpus(self) -> bool:
        return self.device == "cuda" and self.ray not in (None, "local")

    @property
    def tuning(self) -> Texts:
        """The recipes, in the order in which they are applied."""
        by_flag = {"fast": self.fast, "adapt": self.adapt or bool(self.adapt_classes and not self.tune)}
        return tuple(dict.fromkeys([*(name for name, on in by_flag.items() if on or name in self.tune), *self.tune]))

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
