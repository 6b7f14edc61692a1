"""A classifier that knows its classes' names and how its features are made.

Its learner, names, texts, ledger and history change together, and only through its methods.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from icon_core.classifier import Classifier
from icon_core.errors import IconError, check_limit, some
from icon_core.feature_maps import FeatureMap
from icon_core.learner import Learner, Settings, first_members, state_bytes
from icon_core.methods import method_named
from icon_core.methods.baselines.closed_form import with_named_classes
from icon_core.methods.baselines.prompts import PromptLearner
from icon_core.scenarios import Indices
from icon_core.space import FeatureSpace
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import load_described_backbone, load_text_tower_of
from icon_pipeline.backbones.texts import Prompter, spoken
from icon_pipeline.backbones.vit import Update
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.labels import canonical, places_among
from icon_pipeline.description import EncoderDescription
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.migrations import Arrays
from icon_pipeline.model.records import ModelHeader, Stabilization, StoredStep, step_now
from icon_pipeline.records import validated
from icon_pipeline.tensor_files import prefixed, storable, under

Whereabouts = tuple[Path | None, str | nn.Module | None]
"""A backbone's weights, and its SPEC or module, where they are not as on record."""


@dataclass(frozen=True)
class Ledger:
    """Which images a model has learned, by a digest of each, and how many of each class."""

    counts: list[int | None] = field(default_factory=list)  # None for a class that an older file has no count of
    digests: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    batches: tuple[str, ...] = ()  # see `migrations.batch_digest`

    def with_rows(self, labels: Indices, classes: int, digests: Indices | None) -> "Ledger":
        """Rows without digests are only counted."""
        added = np.bincount(labels, minlength=classes).tolist()
        counts = [None if old is None else old + more for old, more in zip_longest(self.counts, added, fillvalue=0)]
        if digests is None:
            return replace(self, counts=counts)
        return Ledger(counts, np.append(self.digests, digests), np.append(self.labels, labels), self.batches)

    def digests_of(self, rows: Rows) -> Indices:
        """As it has them. Rows that it learned from a cache without digests are known by their features."""
        digests = np.array(rows.digests)
        unseen = np.flatnonzero(~np.isin(digests, self.digests))
        by_features = row_digests(rows.features[unseen])
        digests[unseen] = np.where(np.isin(by_features, self.digests), by_features, digests[unseen])
        return digests

    def learned_as(self, rows: Rows) -> Indices:
        """Each image's class, or -1 if it was not learned."""
        return np.append(self.labels, -1)[positions_of(self.digests_of(rows), self.digests)]

    def unrecorded(self) -> list[int]:
        """The classes that have images without a digest."""
        recorded = np.bincount(self.labels, minlength=len(self.counts)).tolist()
        return [label for label, count in enumerate(self.counts) if count != recorded[label]]

    def followed_by(self, other: "Ledger") -> "Ledger":
        labels = np.append(self.labels, other.labels + len(self.counts))
        digests = np.append(self.digests, other.digests)
        return Ledger(self.counts + other.counts, digests, labels, self.batches + other.batches)

    def regrouped(self, places: Indices) -> "Ledger":
        """Once a class is dropped, the batches are forgotten, or one of them could not be learned again."""
        counts: list[int | None] = [0] * (places.max() + 1)
        for place, count in zip(places.tolist(), self.counts, strict=True):
            if place >= 0:
                so_far = counts[place]
                counts[place] = None if so_far is None or count is None else so_far + count
        labels = places[self.labels]
        return Ledger(counts, self.digests[labels >= 0], labels[labels >= 0], self.batches if places.min() >= 0 else ())


class Model(Classifier):
    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__(method, settings, space, seed, device)
        self.source: EncoderDescription | None = None
        self.backbone_update: Update = {}
        self.backbone_is_at: Whereabouts = (None, None)
        self.label_type = "str"  # this and the next are of what `IconClassifier` was given
        self.feature_names: list[str] | None = None
        self.class_names: list[str] = []
        self.texts: Tensor | None = None  # one row for each class
        self.named: dict[str, Tensor] = {}  # the texts of classes that the learner has no image of
        self.ledger = Ledger()
        self.history: tuple[StoredStep, ...] = ()
        self.stabilized: Stabilization | None = None

    @property
    def all_names(self) -> list[str]:
        """The learned classes, and then the named ones."""
        return [*self.class_names, *self.named]

    @property
    def class_count(self) -> int:
        return len(self.class_names) + len(self.named)

    @property
    def class_counts(self) -> dict[str, int | None]:
        return dict(zip(self.class_names, self.ledger.counts, strict=True)) | dict.fromkeys(self.named, 0)

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.state())

    def scores(self, features: Tensor) -> Tensor:
        """One for each of `all_names`."""
        if not (self.named and self.space.text_aligned):
            return super().scores(features)
        features = features.to(self.device).float()
        texts = torch.stack(list(self.named.values())).to(self.device)
        if self.texts is None:
            return with_named_classes(features[:, :0], features, texts)
        return with_named_classes(super().scores(features), features, torch.cat([self.texts.to(texts), texts]))

    def required_novelty(self, features: Tensor) -> Tensor:
        if (novelty := self.novelty(features)) is not None:
            return novelty
        if type(self.learner).novelty is Learner.novelty:
            raise IconError(f"{self.method} gives no novelty, so it can reject nothing. The method icon does.")
        raise IconError(
            "This model has scored no held-out image, so it has no scale for novelty. It gets one when it learns more "
            "images of a known class, or two of a new one, with fit_head_weights on."
        )

    def record(self, step: StoredStep) -> None:
        self.history += (step,)

    def take_features_of(self, source: EncoderDescription | None, update: Update) -> None:
        self.source = source
        self.backbone_update = update

    def load_backbone(self) -> Backbone:
        """It then remembers where that is."""
        source = self.source or EncoderDescription(backbone=None, precision="imported")
        backbone = load_described_backbone(source, self.backbone_update, *self.backbone_is_at)
        self.source = source.moved_to(backbone.spec, backbone.weights)
        return backbone

    def stabilize(self, feature_map: FeatureMap, summary: Stabilization) -> None:
        self.feature_map = feature_map
        self.stabilized = summary

    def expect(self, names: list[str], texts: Tensor | None, labels: Indices, digests: Indices | None) -> None:
        """Takes all the classes and rows of a scenario, whose tasks are then given to `learn`."""
        self.class_names = names
        self.texts = texts if self.learner.uses_texts else None
        self.ledger = Ledger().with_rows(labels, len(names), digests)
        self.record(step_now("stabilize" if self.stabilized else "train", len(labels), names))

    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: Tensor | None = None, **more: Any) -> None:
        """A method that learns prompts gets the text tower, and the names of the first `classes` classes."""
        if isinstance(self.learner, PromptLearner):
            prompter = self.learner.tower
            if not isinstance(prompter, Prompter):
                prompter = self.learner.tower = Prompter(load_text_tower_of(self.source, self.method), self.device)
            prompter.names = [spoken(name) for name in self.class_names[:classes]]
        super().learn(features, labels, classes, texts, **more)

    def learn_task(self, rows: Rows, chosen: Indices, classes: Sequence[int]) -> None:
        """From the `chosen` rows, which are of `classes`. A class that it knows by name merges in."""
        if self.learner.sees_future and self.class_names:
            raise IconError(f"{self.method} learns all tasks at once, so it cannot add to a model.")
        new = _new_among([rows.class_names[label] for label in classes], self.class_names)
        check_limit("classes", len(self.class_names) + len(new), "The model")
        if self.learner.uses_texts and new:
            added = self._texts_of(new, rows)
            self.texts = added if self.texts is None else torch.cat([self.texts.cpu(), added])
        self.class_names = self.class_names + new
        self.named = {name: self.named[name] for name in _new_among(self.named, new)}
        features = torch.from_numpy(rows.features[chosen])
        labels = places_among(rows.class_names, self.class_names)[rows.labels[chosen]]
        tuned_on = None if rows.tuned_on is None else torch.from_numpy(rows.tuned_on[chosen])
        self.learn(features, torch.from_numpy(labels), len(self.class_names), self.texts, tuned_on=tuned_on)
        if not self.learner.checks_itself:
            self.top(features[:8])  # raises if the last step diverged
        digests = None if rows.digests is None else rows.digests[chosen]
        self.ledger = self.ledger.with_rows(labels, len(self.class_names), digests)

    def _texts_of(self, new: list[str], rows: Rows) -> Tensor:
        """A class that was named keeps the text that it has."""
        width = self.learner.space.text_dimensions
        texts = {canonical(name): text for name, text in self.named.items()}
        if rows.texts is not None and rows.texts.shape[1] == width:
            texts = dict(zip(map(canonical, rows.class_names), torch.from_numpy(rows.texts), strict=True)) | texts
        if not texts.keys() >= set(map(canonical, new)):
            raise IconError(f"This model needs a text embedding of {width} dimensions for each new class.")
        return torch.stack([texts[canonical(name)] for name in new])

    def require_aligned_texts(self) -> None:
        if not (self.learner.uses_texts and self.space.text_aligned):
            raise IconError(
                "A class by its name alone needs texts in the same space as the images, as CLIP gives them, and a "
                "method that uses them, such as icon. Give this model some images of the class."
            )

    def add_named(self, texts: Mapping[str, Tensor]) -> list[str]:
        """Returns the names that were new."""
        new = _new_among(texts, self.all_names)
        check_limit("classes", self.class_count + len(new), "The model")
        self.named = self.named | {name: texts[name] for name in new}
        return new

    def rename(self, changes: Mapping[str, str | None]) -> None:
        """None forgets a class, whose name then stays nowhere in the file. Classes of one name are joined."""
        named = {new: text for name, text in self.named.items() if (new := changes.get(name, name))}
        names = [changes.get(name, name) for name in self.class_names]
        kept = _new_among(filter(None, names), ())
        if len(kept) < len(names):
            if not kept:
                raise IconError("At least one learned class must stay. To correct its images, use icon learn --sync.")
            places = torch.from_numpy(places_among((name or "" for name in names), kept))
            # A joined class has its first member's text, so those that keep their names go first.
            is_renamed = torch.tensor([new != old for new, old in zip(names, self.class_names, strict=True)])
            ranked = is_renamed.argsort(stable=True)
            self.regroup(ranked.argsort())
            self.regroup(places[ranked])
        self.class_names = kept
        self.named = {}
        self.add_named(named)
        if not self.all_names:
            raise IconError("At least one class must stay.")
        if self.source and (adaptation := self.source.adaptation):
            adapted = (changes.get(name, name) for name in adaptation.classes)
            self.source = self.source.with_adapted_classes(filter(None, adapted))
        self.history = tuple(step.with_names(changes) for step in self.history)

    def merge(self, other: "Model") -> None:
        """Classes of one name become one class."""
        if not (self.class_names and other.class_names):
            raise IconError("A model that has only named classes cannot be merged. Name them in the other.")
        check_limit("classes", len(self.class_names) + len(other.class_names), "The merged model")
        self.append(other)
        if self.texts is not None and other.texts is not None:
            self.texts = torch.cat([self.texts, other.texts])
        self.class_names = self.class_names + other.class_names
        self.named = other.named | self.named
        self.ledger = self.ledger.followed_by(other.ledger)
        self.rename({})

    def empty(self, names: Sequence[str], rows: Rows, at_hand: Sequence[str]) -> list[str]:
        """Those classes wait as named ones, which keeps their texts. `rows` has all images of the classes `at_hand`.

        A method that cannot drop a class begins again, if those are all that it has. Returns what was emptied.
        """
        lacking = _new_among(self.class_names, at_hand)
        if lacking and not self.can_regroup:
            raise IconError(f"{self.method} cannot learn single classes again, and is not given {some(lacking)}.")
        names = list(names if self.can_regroup else self.class_names)
        is_kept = torch.from_numpy(positions_of(self.class_names, names) < 0)
        if self.texts is not None:
            self.named = self.named | dict(zip(names, self.texts[~is_kept].cpu(), strict=True))
        if not is_kept.any():
            self.begin(self.learner.settings, self.learner.space)
            self.class_names = []
            self.texts = None
            self.ledger = Ledger()
            return names
        self.regroup(torch.where(is_kept, is_kept.cumsum(0) - 1, -1))
        if not lacking:
            labels = places_among(rows.class_names, self.class_names)[rows.labels]
            self.pool_again(torch.from_numpy(rows.features[labels >= 0]), torch.from_numpy(labels[labels >= 0]))
        return names

    def restore_order(self, earlier: Sequence[str]) -> None:
        """So that each output of an exported graph keeps its meaning."""
        ranks = torch.from_numpy(places_among(self.class_names, earlier) % (len(earlier) + 1))  # new classes go last
        if self.can_regroup and (ranks.diff() < 0).any():
            self.regroup(ranks.argsort(stable=True).argsort())

    def regroup(self, places: Tensor) -> None:
        """A joined class has its first member's name and text."""
        super().regroup(places)
        first = first_members(places)
        self.class_names = [self.class_names[label] for label in first.tolist()]
        self.texts = None if self.texts is None else self.texts[first]
        self.ledger = self.ledger.regrouped(places.numpy())

    def packed(self) -> tuple[ModelHeader, Arrays]:
        derived = {"batches": self.ledger.batches, "class_counts": self.ledger.counts, "named_classes": [*self.named]}
        header = ModelHeader.among(vars(self) | derived | {"settings": self.learner.settings.model_dump(mode="json")})
        tensors = prefixed("state/", self.state()) | prefixed("update/", self.backbone_update)
        tensors |= {"images/keys": torch.tensor(self.ledger.digests), "images/labels": torch.tensor(self.ledger.labels)}
        tensors |= {"named_texts": torch.stack(list(self.named.values()))} if self.named else {}
        return header, tensors if self.texts is None else tensors | {"texts": self.texts}

    @classmethod
    def unpacked(cls, header: ModelHeader, stored: Mapping[str, Any], device: torch.device) -> Self:
        tensors = storable(stored, copies=True)
        settings = validated(method_named(header.method).defaults, header.settings)
        model = cls(header.method, settings, header.space, header.seed, device)
        model.take_features_of(header.source, under("update/", tensors))
        model.label_type = header.label_type
        model.feature_names = header.feature_names
        try:
            model.load_state(under("state/", tensors), header.tasks_learned)
        except KeyError as error:
            raise IconError(f"{header.method}'s code has changed since this was stored: {error.args[0]}.") from error
        model.class_names = list(header.class_names)
        model.texts = tensors.get("texts")
        model.named = dict(zip(header.named_classes, tensors.get("named_texts", ()), strict=True))
        images = tensors["images/keys"].numpy(), tensors["images/labels"].numpy()
        model.ledger = Ledger(list(header.class_counts), *images, tuple(header.batches))
        model.history = tuple(header.history)
        model.stabilized = header.stabilized
        return model


def _new_among(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """Each once, in its first spelling."""
    spellings = dict.fromkeys(map(canonical, known), "")
    for name in names:
        spellings.setdefault(canonical(name), name)
    return list(filter(None, spellings.values()))
