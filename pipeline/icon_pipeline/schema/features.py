"""How features are made."""

from typing import Any, Literal, Self

from icon_pipeline.schema.frozen import Frozen


class Preprocessing(Frozen):
    size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Literal["shortest", "squash"] = "shortest"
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

    def as_known_to(self, other: "BackboneIdentity | None") -> Self:
        """Without what `other` has no record of, so that the two can be compared."""
        return self.changed(all_weights_hash=None) if other and not other.all_weights_hash else self

    def reading_as(self, other: "BackboneIdentity") -> Self:
        return self.changed(preprocessing=self.preprocessing.reading_as(other.preprocessing))

    def conflicts(self, other: Self) -> list[str]:
        """Why the two give different features. Another spec alone, such as a moved folder, is no reason.

        Nor is another way of reading files, which gives ordinary images the same features, or nearly.
        """
        own, theirs = self.as_known_to(other), other.as_known_to(self).reading_as(self)
        return [] if own == theirs.changed(spec=own.spec) else own.differences(theirs)

    def of_the_network(self) -> dict[str, Any]:
        """What decides the function from pixels to features."""
        return self.model_dump(mode="json", exclude={"preprocessing": {"decoding", "reduces_jpegs"}})

    def caveat(self, other: Self) -> str | None:
        if self.preprocessing.decoding == other.preprocessing.decoding:
            return None
        return (
            "Warning: these features were read from their files by different rules. That matters only for images of "
            "more than 8 bits or with a colour profile. Give such images to the model with --dataset."
        )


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


class FeatureSource(Frozen):
    """What a model must know to make more features like those that it was trained on."""

    backbone: BackboneIdentity | None
    precision: str
    merge_tokens: int
    int8_levelling: bool = True
    text: TextSettings | None
    weights_file: str | None
    teaching: Teaching | None  # if it tuned the backbone
    adaptation: Adaptation | None  # likewise
