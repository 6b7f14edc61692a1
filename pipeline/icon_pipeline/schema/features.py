"""How features are made."""

from typing import Any, Literal, Self

from icon_pipeline.schema.frozen import Frozen


class Preprocessing(Frozen):
    size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Literal["shortest", "squash", "pad"] = "shortest"
    cropped_from: int | None = None  # what the short side is resized to, if more than `size`
    decoding: Literal[1, 2] = 2  # the rule from a file to 8-bit colour; see `datasets.images`
    reduces_jpegs: bool = False  # whether large ones are decoded at a half, a quarter or an eighth of their size

    def reading_as(self, other: Self) -> Self:
        return self.changed(decoding=other.decoding, reduces_jpegs=other.reduces_jpegs)


class BackboneIdentity(Frozen):
    """All about a backbone that changes a feature."""

    spec: str
    weights_hash: str  # of the image tower, without its position tables
    all_weights_hash: str | None  # of every weight as published. Format 1 did not record it
    activation: str
    preprocessing: Preprocessing
    update: str | None  # the digest of a tuned backbone's update
    probe_output: tuple[float, ...] | None = None  # tells apart networks of the same weights. Not once it is tuned
    inner: tuple[int, ...] = ()  # the blocks, counted from 1, whose mean tokens are joined to the feature

    def reading_as(self, other: "BackboneIdentity") -> Self:
        return self.changed(preprocessing=self.preprocessing.reading_as(other.preprocessing))

    def of_the_network(self) -> dict[str, Any]:
        """What decides the function from pixels to features."""
        return self.model_dump(mode="json", exclude={"preprocessing": {"decoding", "reduces_jpegs", "resize"}})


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


class SizeTried(Frozen):
    size: int
    fidelity: Fidelity  # on held-out images, to the untuned backbone at its own size


class Teaching(Frozen):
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


class Encoding(Frozen):
    """All that decides an image's feature and a class's text."""

    backbone: BackboneIdentity | None
    precision: str
    merge_tokens: int
    int8_levelling: bool = True  # format 1 had none, and its features go on as they began
    text: TextSettings | None


class FeatureSource(Encoding):
    """What a model must know to make more features like those that it was trained on."""

    weights_file: str | None
    teaching: Teaching | None  # if it tuned the backbone
    adaptation: Adaptation | None  # likewise
