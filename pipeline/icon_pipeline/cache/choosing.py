"""Which backbone suits a dataset, by cross-validation on a sample of its training images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.learner import Settings, seeded
from icon_core.methods.icon.state import IconSettings
from icon_core.methods.memory import dealt_folds
from icon_core.methods.tags import POOLED, TagRidge
from icon_core.metrics import Floats, mean_average_precision
from icon_core.scenarios import Indices, ranks_within_class
from icon_core.space import FeatureSpace
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.cache.reader import CacheHeader
from icon_pipeline.data.table import ImageTable
from icon_pipeline.data.tags import Marks
from icon_pipeline.devices import CPU
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.environment import log, progress, warn
from icon_pipeline.options import DEFAULT_BACKBONE
from icon_pipeline.records import Frozen

# With the time that each takes for an image. A tie goes to the first.
CANDIDATES = {DEFAULT_BACKBONE: 1.0, "hf:google/siglip-base-patch16-224": 1.0, "hf:facebook/dinov2-small": 0.35}
FEWEST_IMAGES = 20
FIRST_SAMPLE = 240
LARGEST_SAMPLE = 1920
SHARE_OF_THE_TIME = 0.3  # of the favourite's for all images, that a larger sample may cost on the others
SHORT_JOB = 5000  # images. Fewer get as much time, since a wrong choice would cost more than that wait
CLASSES_AN_IMAGE = 6  # a sample gains this many classes for each further image of a class
FOLDS = 5
JACKKNIFE_PARTS = 60
WITHOUT_A_NETWORK = IconSettings(nce_head=False, clusters=2, rank=8)  # which is quick, and as good on a sample


class Candidate(Frozen):
    backbone: str
    accuracy: float | None  # None if it was not tried
    images: int = 0
    error: str | None = None


class Begun(NamedTuple):
    """What a new cache would be made with."""

    encoder: Encoder
    header: CacheHeader
    texts: NDArray[np.float32] | None


@dataclass
class Trial:
    spec: str
    begun: Begun
    features: dict[int, NDArray[np.float16]] = field(default_factory=dict)  # by the table's row. NaN if unreadable

    def hits(self, table: ImageTable, rows: Indices) -> Floats:
        """For each of the rows, by a learner that has the other folds."""
        encoder, header, texts = self.begun
        new = [row for row in rows.tolist() if row not in self.features]
        with progress(f"Trying {self.spec}", len(new), "images") as advance:
            (encoded,) = encoder.stream([table.images[new]], header.dimensions, advance)
        self.features |= zip(new, encoded.features, strict=True)
        features = torch.from_numpy(np.stack([self.features[row] for row in rows.tolist()]))
        is_read = ~features[:, 0].isnan()
        sample = table[rows]
        text_dimensions = 0 if texts is None else texts.shape[1]
        space = FeatureSpace(header.dimensions, text_dimensions, texts is not None, header.inner_dimensions)
        if table.has_tags:
            marks = np.where(is_read[:, None], sample.targets, -1)
            return _pseudo_maps(features.nan_to_num(), marks, sample.units, space, texts)
        labels = torch.from_numpy(sample.numbers)
        with seeded(0):
            units = torch.arange(len(rows)) if (found := sample.units) is None else torch.from_numpy(found)
            folds = dealt_folds(labels, units, FOLDS)
        hits = torch.zeros_like(is_read)
        for fold in folds[is_read].unique():
            if (learned := is_read & (folds != fold)).any():
                tested = is_read & (folds == fold)
                classes, places = labels[learned].unique(return_inverse=True)
                classifier = Classifier("icon", WITHOUT_A_NETWORK, space, 0, CPU)
                own_texts = None if texts is None else torch.from_numpy(texts)[classes]
                classifier.learn(features[learned], places, len(classes), own_texts)
                hits[tested] = classes[classifier.top(features[tested])[1][:, 0]] == labels[tested]
        return hits.double().numpy()


def _pseudo_maps(features: Tensor, marks: Marks, units: Indices | None, space: FeatureSpace, texts: Any) -> Floats:
    """Their mean is the held-out mAP, and they spread as the jackknife says that it does."""
    learner = TagRidge(Settings(), space)
    learner.arrange(torch.full(marks.shape[1:], -1))
    learner.texts = learner.texts if texts is None else torch.from_numpy(texts).T
    with seeded(0):
        learner.add(features, torch.from_numpy(marks), torch.arange(len(marks)), POOLED, units)
    scores, marks = learner.held_out.numpy(), learner.marks.numpy()
    parts = np.arange(len(marks)) % JACKKNIFE_PARTS
    without = np.array([mean_average_precision(scores[parts != at], marks[parts != at]) or 0 for at in set(parts)])
    whole = mean_average_precision(scores, marks) or 0
    return np.asarray((whole + (len(without) - 1) * (without.mean() - without)) / 100)


class Choice(NamedTuple):
    begun: Begun
    features: Mapping[int, NDArray[np.float16]]  # of the table's rows that it has encoded
    candidates: list[Candidate]


def choose_backbone(table: ImageTable, begin: Callable[[Backbone], Begun]) -> Choice:
    """The sample doubles until the leader is clear, or that would take too long."""
    rows = _in_sampling_order(table)
    errors: dict[str, str] = {}
    trials = _trials(begin, errors)
    accuracies = {}
    size = 0
    if len(rows) < FEWEST_IMAGES or len(table.classes) < 2:
        log.info("There are too few images to tell backbones apart, so the first that loads is taken.")
        chosen = next(trials)
    else:
        tried = {trial.spec: trial for trial in trials}
        size = min(FIRST_SAMPLE, len(rows))
        while True:
            hits = {spec: trial.hits(table, rows[:size]) for spec, trial in tried.items()}
            leader = max(hits, key=lambda spec: hits[spec].mean())
            with_texts = [spec for spec in hits if tried[spec].begun.texts is not None]
            named = max(with_texts, key=lambda spec: hits[spec].mean(), default=leader)
            chosen = tried[leader if _leads(hits[leader], hits[named], 1) else named]
            others = [spec for spec in hits if spec != chosen.spec]
            larger = min(2 * size, len(rows), LARGEST_SAMPLE)
            allowed = SHARE_OF_THE_TIME * max(len(table), SHORT_JOB) * CANDIDATES[chosen.spec]
            is_clear = all(_leads(hits[chosen.spec], hits[one], 2) for one in others)
            if larger == size or is_clear or larger * sum(map(CANDIDATES.__getitem__, others)) > allowed:
                break
            size = larger
        accuracies = {spec: 100 * float(own.mean()) for spec, own in hits.items()}
    candidates = [
        Candidate(
            backbone=spec, accuracy=accuracies.get(spec), images=size * (spec in accuracies), error=errors.get(spec)
        )
        for spec in CANDIDATES
    ]
    for one in (one for one in candidates if one.accuracy is not None):
        unit = " mAP on" if table.has_tags else "% of"
        log.info(f"{one.accuracy:5.1f}{unit} {size:,} training images, cross-validated: {one.backbone}")
    why = (
        ", which knows class names, and is behind by no more than noise" if accuracies and chosen.spec != leader else ""
    )
    log.info(f"Chose {chosen.spec}{why}.")
    return Choice(chosen.begun, chosen.features, candidates)


def _trials(begin: Callable[[Backbone], Begun], errors: dict[str, str]) -> Iterator[Trial]:
    """Of those that load and run. `errors` gets the causes of the others."""
    for spec in CANDIDATES:
        try:
            begun = begin(load_backbone(spec))
        except IconError as error:
            errors[spec] = str(error).splitlines()[0]
            if len(errors) == len(CANDIDATES):
                raise IconError(f"No backbone can be used. {error}") from error
            warn(f"{spec} is skipped. {errors[spec]}")
        else:
            yield Trial(spec, begun)


def _in_sampling_order(table: ImageTable) -> Indices:
    """Training rows, of which any number from the start are as many of each of some classes. No class has just one."""
    random = np.random.default_rng(0)
    labels = np.where(table.tables == "train", table.numbers, -1)
    rows = np.flatnonzero((labels >= 0) & (np.bincount(labels + 1)[labels + 1] > 1))
    classes, labels = np.unique(labels[rows], return_inverse=True)
    of_class = random.permutation(len(classes))[labels]
    within = ranks_within_class(labels, random.random(len(rows)))
    return rows[np.lexsort((of_class, np.maximum(of_class // CLASSES_AN_IMAGE, within)))]


def _leads(hits: Floats, others: Floats, standard_errors: float) -> bool:
    return bool((hits - others).sum() > standard_errors * np.linalg.norm(hits - others))
