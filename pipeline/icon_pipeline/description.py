"""The description of an encoder: all that decides an image's feature. Caches and models store it."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from icon_pipeline.io import Json
from icon_pipeline.records import Frozen, differences

# These give nearly the same features, or say only where the weights are and how they came about.
MAY_MIX = {"precision", "text", "spec", "weights_file", "teaching", "adaptation", "probe_output"}
READING = {"black", "white", "ground", "colour_profiles", "reduces_jpegs"}
PROBE_TOLERANCE = 0.01  # far above another processor's rounding


class Preprocessing(Frozen):
    size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Literal["shortest", "squash", "pad"] = "shortest"
    cropped_from: int | None = None  # what the short side is resized to, if more than `size`
    black: float | None = None  # this and the next in all images of more than 8 bits. With None, each has its own
    white: float | None = None
    ground: str | None = None  # the colour behind what is transparent. White, if no such image has been seen
    colour_profiles: bool = True
    reduces_jpegs: bool = False  # whether large ones are decoded at a half, a quarter or an eighth of their size


class BackboneIdentity(Frozen):
    """All about a backbone that changes a feature."""

    spec: str
    weights_hash: str  # of the image tower, without its position tables
    all_weights_hash: str | None  # of every weight as published. Format 1 did not record it
    activation: str
    preprocessing: Preprocessing
    update: str | None = None  # the digest of a tuned backbone's update
    probe_output: tuple[float, ...] | None = None  # tells apart networks of the same weights. Not once it is tuned
    inner: tuple[int, ...] = ()  # the blocks, counted from 1, whose mean tokens are joined to the feature

    def of_the_network(self) -> Json:
        """What decides the function from pixels to features."""
        return self.model_dump(mode="json", exclude={"preprocessing": {*READING, "resize"}})


class TextSettings(Frozen):
    """Of the class texts. Imported ones have no encoder or prompts on record."""

    encoder: str | None
    prompts: list[str] | None
    aligned: bool


class Fidelity(Frozen):
    """The cosine between two ways of encoding the same images."""

    images: int
    mean_cosine: float
    min_cosine: float


class Checks(Frozen):
    """Of an encoder, on a few of a cache's own images."""

    fidelity: Fidelity | None = None  # of a reduced precision or of merged tokens, to fp32
    jpeg_fidelity: Fidelity | None = None  # of large JPEGs that are decoded at a reduced size, to whole ones
    own_size_fidelity: Fidelity | None = None  # of an untuned backbone far from its own image size


class SizeTried(Frozen):
    size: int
    fidelity: Fidelity  # on held-out images, to the untuned backbone at its own size


class Distillation(Frozen):
    """What `--fast` fitted a backbone's update on, and how well."""

    own_size: int
    size: int  # the one that was chosen; `own_size` if no smaller one was good enough, and nothing was tuned
    images: int  # unlabelled, drawn from the whole training split, or with `--adapt` from its images
    seed: int
    tried: list[SizeTried]

    @property
    def fidelity(self) -> Fidelity | None:
        return next((attempt.fidelity for attempt in self.tried if attempt.size == self.size), None)


class Adaptation(Frozen):
    """What `--adapt` fitted a backbone's update on."""

    classes: list[str]
    task: str | None  # where a task column chose the images, its value
    images: int  # 0 if there were too few, and nothing was tuned
    seed: int


class EncoderDescription(Frozen):
    """Resolved once, from the flags and the data of a cache's first command."""

    backbone: BackboneIdentity | None  # None for imported features of unknown origin
    precision: str
    merge_tokens: int = 0
    text: TextSettings | None = None
    weights_file: str | None = None
    teaching: Distillation | None = None
    adaptation: Adaptation | None = None

    @property
    def is_imported(self) -> bool:
        return self.precision == "imported"

    @property
    def is_int8(self) -> bool:
        return self.precision.startswith("int8")

    @property
    def distilled(self) -> Distillation | None:
        """Only if `--fast` changed the backbone."""
        return self.teaching if self.teaching and self.teaching.fidelity else None

    @property
    def adapted(self) -> Adaptation | None:
        """Only if `--adapt` changed the backbone."""
        return self.adaptation if self.adaptation and self.adaptation.images else None

    def with_adapted_classes(self, names: Iterable[str]) -> Self:
        return self.changed(adaptation=self.adaptation and self.adaptation.changed(classes=list(dict.fromkeys(names))))

    def moved_to(self, spec: str, weights: Path | None) -> Self:
        assert self.backbone
        text = self.text.changed(encoder=spec) if self.text and self.text.encoder == self.backbone.spec else self.text
        return self.changed(backbone=self.backbone.changed(spec=spec), text=text, weights_file=weights and str(weights))


def conflicts(stored: EncoderDescription | BackboneIdentity, other: EncoderDescription | BackboneIdentity) -> list[str]:
    """Why features that are made in these two ways cannot mix. Any field counts that is not named above."""
    backbones = [one.backbone if isinstance(one, EncoderDescription) else one for one in (stored, other)]
    unrecorded = set() if all(one and one.all_weights_hash for one in backbones) else {"all_weights_hash"}
    if found := differences(stored.as_json(), other.as_json(), MAY_MIX | READING | unrecorded):
        return found
    own, theirs = (backbone and backbone.probe_output for backbone in backbones)
    if own and theirs and math.dist(own, theirs) > PROBE_TOLERANCE * math.hypot(*own):
        return ["the same weights give another feature for the same image"]
    return []
