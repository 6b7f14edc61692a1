"""How a classifier does, class by class. All shares are in percent."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from icon_pipeline.schema.frozen import Frozen


class ClassScores(Frozen):
    images: int
    recall: float | None
    precision: float | None


class Confusion(Frozen):
    label: str
    predicted: str
    images: int


class Mistake(Frozen):
    path: str
    label: str
    predicted: str
    probability: float


class ByClass(Frozen):
    per_class: dict[str, ClassScores]
    confusions: list[Confusion]  # the most frequent first

    @classmethod
    def of(cls, classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]) -> Self:
        given, chosen, pairs = Counter(labels), Counter(predicted), Counter(zip(labels, predicted, strict=True))

        def scores(name: str) -> ClassScores:
            recall, precision = (100 * pairs[name, name] / n if n else None for n in (given[name], chosen[name]))
            return ClassScores(images=given[name], recall=recall, precision=precision)

        confusions = [Confusion(label=a, predicted=b, images=n) for (a, b), n in pairs.most_common() if a != b]
        return cls(per_class={name: scores(name) for name in (*classes, *given)}, confusions=confusions)

    @property
    def mean_recall(self) -> float | None:
        recalls = [scores.recall for scores in self.per_class.values() if scores.recall is not None]
        return sum(recalls) / len(recalls) if recalls else None


class Change(Frozen):
    """Images that only the newer model gets right, and that only the older does."""

    won: int
    lost: int


class Against(Change):
    model: str
    accuracy: float
    per_class: dict[str, Change]
    lost_images: list[Mistake]  # the most confident first


class OldClasses(Frozen):
    """The accuracy on the images of the classes that the older model knows."""

    images: int
    before: float
    after: float
    interval: tuple[float, float]  # of after less before: 95%, by a paired bootstrap over the images


class NewClasses(Frozen):
    """The same for the classes that only the newer model knows."""

    images: int
    accuracy: float


class Assessment(ByClass):
    """What `icon evaluate` prints of a model."""

    model: str
    images: int
    accuracy: float
    mistakes: list[Mistake]  # the most confident first
    unknown_classes: list[str]  # to the model, so that their images count as wrong
    learned_images: int  # which the model was trained on
    against: Against | None
    old_classes: OldClasses | None
    new_classes: NewClasses | None
