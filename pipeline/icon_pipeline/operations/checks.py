"""What a batch's images say of its labels, before it is learned."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from icon_core.errors import HeldBack, some
from icon_core.metrics import Floats
from icon_core.scenarios import Indices
from icon_core.statistics.shares import Additive
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.labels import places_among
from icon_pipeline.io import Json
from icon_pipeline.model.model import Model
from icon_pipeline.records import Frozen

CONFIDENT = 0.7  # a probability
FAMILIAR = 0.75  # a novelty
FEWEST_SUSPECTS = 3
SUSPECT_SHARE = 1 / 3
# These were chosen so that at most 1% of right batches are held back, as benchmarks/upkeep.py measures.
FEWEST_LEARNED = 5
FAR_BEYOND_CHANCE = 1.5
NEARER = 0.2
NEARER_BY_ALL_VOTES = 0.3
LEAST_VOTES = 0.2


class SuspectLabel(Frozen):
    """Images of one label that the model took for another class, before it learned them."""

    label: str
    images: int
    taken_for: str
    paths: list[str]  # of those that it took for that
    is_certain: bool  # enough to hold the batch back


def suspect_labels(
    model: Model, rows: Rows, chosen: Indices, expected: Collection[tuple[str, str]] = ()
) -> list[SuspectLabel]:
    """Any new class is taken for some known one, so its images count only where they also look familiar.

    `expected` are the labels and the classes that the user has said to be one.
    """
    if len(chosen) < FEWEST_SUSPECTS or not model.class_names:
        return []
    features = torch.from_numpy(rows.features[chosen])
    labels = rows.labels[chosen]
    own = places_among(rows.class_names, model.all_names)[labels]
    probabilities, best = (column[:, 0].numpy() for column in model.top(features))
    is_other = (best != own) & (best < len(model.class_names))
    if model.learner.calibrated:
        is_other &= probabilities >= CONFIDENT
    if (is_new := (own < 0) | (own >= len(model.class_names))).any():
        novelty = model.novelty(features)
        is_other &= ~is_new if novelty is None else ~is_new | (novelty.numpy() <= FAMILIAR)
    found = []
    for label in np.unique(labels).tolist():
        its = labels == label
        votes = np.bincount(best[its], minlength=model.class_count) / its.sum()
        twin = _class_instead(model, features[its], int(own[its][0]), votes)
        counts = Counter(best[its & is_other].tolist())
        others = [other for other, count in counts.items() if count >= max(FEWEST_SUSPECTS, SUSPECT_SHARE * its.sum())]
        for other in sorted(others) if twin is None else [twin]:
            if (name := rows.class_names[label], model.class_names[other]) not in expected:
                paths = rows.ids[chosen[its & (best == other) & (is_other | (other == twin))]].tolist()
                where: Json = {"label": name, "taken_for": model.class_names[other], "paths": paths}
                found.append(SuspectLabel(**where, images=int(its.sum()), is_certain=other == twin))
    return found


def _class_instead(model: Model, features: Tensor, own: int, votes: Floats) -> int | None:
    """The known class that these images are of beyond doubt, if that is not their `own`.

    The model's `votes` alone will not do, since they also go astray for a class's images from another domain. The mean
    of such images is far from every class's, where that of wrongly labelled ones is at another's.
    """
    counts = torch.tensor([count or 0 for count in model.ledger.counts], device=model.device)
    if not (isinstance(model.learner, Additive) and 0 <= own < len(counts) and counts[own] >= FEWEST_LEARNED):
        return None
    with model.changing():
        points, _ = model.learner.summed(model.as_learned(features), counts.new_zeros(len(features)))
        if len(points) < FEWEST_SUSPECTS:
            return None
        # What a squared distance between two means has by chance.
        noise = points.var(0).sum() * (1 / len(points) + 1 / counts.clamp_min(1))
        distances = (model.learner.means(counts) - points.mean(0)).square().sum(1) - noise
    other = int(distances.argmin())
    nearer = max(NEARER, NEARER_BY_ALL_VOTES * votes[other])
    is_far = distances[own] > FAR_BEYOND_CHANCE * noise[own] and distances[other] < nearer * distances[own]
    return other if is_far and votes[other] > max(votes[own], LEAST_VOTES) else None


def hold_back(suspects: Sequence[SuspectLabel]) -> None:
    if certain := [one for one in suspects if one.is_certain]:
        counted = (f"{len(one.paths):,} of the {one.images:,} new images of {one.label}" for one in certain)
        causes = some((f"{images} for {one.taken_for}" for images, one in zip(counted, certain, strict=True)), 3)
        raise HeldBack(
            f"The batch is held back, since the model takes {causes}, such as {certain[0].paths[0]}.\n"
            "Nothing was written. Correct the labels, or add --force if they are right."
        )
