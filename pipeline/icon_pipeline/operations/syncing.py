"""`icon learn --sync`: how a model's classes differ from a cache's, and emptying those that must be learned again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from icon_core.errors import IconError, some
from icon_core.scenarios import Indices
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Lesson
from icon_pipeline.operations.names import canonical, places_of


@dataclass(frozen=True)
class Difference:
    outdated: dict[str, int]  # the images that a class of the model holds, and the cache does not give it
    spoilt: list[str]  # those classes, and any whose images are not all on record
    rows: Indices  # of the lesson, which the model lacks once the spoilt classes are emptied


def difference(model: Model, lesson: Lesson, classes: Sequence[int]) -> Difference:
    """In the lesson's `classes`. An image is compared together with its label."""
    ledger, in_model = model.ledger, lesson.places_in(model.class_names)
    rows = np.flatnonzero(np.isin(lesson.labels, classes))
    labels, shared = in_model[lesson.labels[rows]], set(in_model[list(classes)].tolist()) - {-1}
    given = list(zip(lesson.keys_in(ledger)[rows].tolist(), labels.tolist(), strict=True))
    held = set(zip(ledger.keys.tolist(), ledger.labels.tolist(), strict=True))
    gone = np.bincount(
        np.array([label for _, label in held - set(given)], dtype=np.int64), minlength=len(ledger.counts)
    )
    spoilt = sorted(shared & {*np.flatnonzero(gone).tolist(), *ledger.unrecorded()})
    return Difference(
        {model.class_names[label]: int(gone[label]) for label in spoilt if gone[label]},
        [model.class_names[label] for label in spoilt],
        rows[np.isin(labels, spoilt) | np.array([pair not in held for pair in given], dtype=bool)],
    )


def empty_classes(model: Model, spoilt: Sequence[str], lesson: Lesson, classes: Sequence[int]) -> list[str]:
    """They wait as named classes, which keeps their texts. Returns those that were emptied.

    A method that cannot drop a class begins again, if the lesson's `classes` are all that it has.
    """
    at_hand = places_of(lesson.names[label] for label in classes)
    lacking = [name for name in model.class_names if canonical(name) not in at_hand]
    if not model.can_regroup:
        if lacking:
            raise IconError(
                f"{model.method} cannot learn single classes again, as icon, lda and ncm can, and it is not given "
                f"{some(lacking)} to begin afresh."
            )
        spoilt = model.class_names
    is_kept = torch.from_numpy(~np.isin(model.class_names, spoilt))
    if model.texts is not None:
        model.named = model.named | dict(zip(spoilt, model.texts[~is_kept].cpu(), strict=True))
    if is_kept.any():
        model.regroup(torch.where(is_kept, is_kept.cumsum(0) - 1, -1))
        model.lessons = []  # or one of them could not be learned again
        if not lacking:
            labels = torch.from_numpy(lesson.places_in(model.class_names)[lesson.labels])
            model.pool_again(lesson.features[labels >= 0], labels[labels >= 0])
    else:
        model.forget_all()
    return list(spoilt)


def in_the_order_of(known: Sequence[str], classes: Sequence[int], lesson: Lesson) -> list[int]:
    places = lesson.places_in(known)
    return sorted(classes, key=lambda label: (places[label] < 0, places[label]))


def restore_order(model: Model, earlier: Sequence[str]) -> None:
    """So that each output of an exported graph keeps its meaning."""
    places = places_of(earlier)
    ranks = torch.tensor([places.get(canonical(name), len(places)) for name in model.class_names])
    if model.can_regroup and (ranks.diff() < 0).any():
        model.regroup(ranks.argsort(stable=True).argsort())
