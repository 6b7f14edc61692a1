"""A model of tags. Its ledger has each source's images, and its learner their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import IconError, check_limit
from icon_core.learner import Settings, scoring_batches
from icon_core.methods.tags import MOST_SHARES, POOLED, TagLearner, TagRidge, tag_method_named
from icon_core.scenarios import Indices
from icon_core.space import FeatureSpace
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.labels import places_among
from icon_pipeline.data.tags import Marks, joined_rows
from icon_pipeline.devices import CPU
from icon_pipeline.digests import as_int64, digest, positions_of
from icon_pipeline.model.ledger import NONE, Share
from icon_pipeline.model.model import Model, new_among
from icon_pipeline.model.records import ModelHeader, Source


class TagModel(Model):
    has_tags = True
    noun = "tag"
    kind_of = staticmethod(tag_method_named)
    learner: TagLearner

    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__(method, settings, space, seed, CPU)
        self.backbone_device = device

    @property
    def ridge(self) -> TagRidge:
        if not isinstance(self.learner, TagRidge):
            raise IconError(f"A model of tags that {self.method} has made cannot be changed. One of icon can.")
        return self.learner

    @property
    def reads_texts(self) -> bool:
        return self.learner.uses_texts

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Each tag's probability, and whether that passes its threshold."""
        probabilities = self.scores(features).sigmoid()
        return probabilities, probabilities > self.learner.calibration[2]

    def answers_to(self, features: Any) -> tuple[Any, ...]:
        """The same, from and to NumPy."""
        with self.changing():
            batches = map(self.forward, scoring_batches(torch.as_tensor(features), self.class_count))
            return tuple(torch.cat(parts).numpy() for parts in zip(*batches, strict=True))

    def probabilities(self, features: Tensor) -> Tensor:
        return torch.from_numpy(self.answers_to(features)[0])

    def require_novelty(self) -> None:
        raise IconError("A model of tags has no novelty, since it gives a foreign image no tag.")

    def require_aligned_texts(self) -> None:
        raise IconError("A tag cannot be added by its name alone. Give this model images with it and without it.")

    def marks_in(self, rows: Rows) -> Marks:
        """On its own tags. The first row of an image has all that they say of it."""
        places = places_among(self.names_for(rows.class_names, NONE, NONE), self.class_names)
        marks = np.full((self.class_count + 1, len(rows.labels)), -1, np.int8)
        np.maximum.at(marks, places, rows.labels.T)
        return joined_rows(marks[:-1].T, positions_of(np.asarray(rows.digests), np.asarray(rows.digests)))

    def add_tags(self, rows: Rows) -> None:
        """Those that were asked, and that no edit has dropped."""
        rows = replace(rows, class_names=self.names_for(rows.class_names, NONE, NONE))
        new = new_among(compress(rows.class_names, rows.labels.max(0, initial=-1) >= 0), self.class_names)
        check_limit("classes", self.class_count + len(new), "The model")
        texts = self._texts_of(new, rows) if self.learner.uses_texts and new else ()
        self._arrange([*self.class_names, *new], dict(zip(new, texts, strict=False)))

    def _arrange(self, names: list[str], texts: Mapping[str, Tensor] = {}) -> None:
        """Its tags become these, of which those that are among the `texts` get that text."""
        if not names:
            raise IconError("At least one tag must stay.")
        self.learner.arrange(torch.from_numpy(places_among(names, self.class_names)))
        self.class_names = names
        for at, name in enumerate(names):
            if name in texts and self.learner.uses_texts:
                self.learner.texts[:, at] = F.normalize(texts[name], dim=0)
        self.ledger = replace(self.ledger, counts=list((self.learner.marks == 1).sum(0).tolist()))

    def learn_tags(self, rows: Rows, source: Source, sync: bool = False, is_a_part: bool = False) -> None:
        """Takes the rows' answers. `sync` withdraws the source's other images, and unless it `is_a_part` answers."""
        self.add_tags(rows)
        digests, firsts = np.unique(np.asarray(rows.digests), return_index=True)
        features, marks, keys = map(torch.from_numpy, (rows.features[firsts], self.marks_in(rows)[firsts], digests))
        owner = as_int64(digest(source.name)) if source.place else POOLED
        images = self.ledger.digests[self.ledger.are_from(source)]
        lacking = np.setdiff1d(images, digests) if source.place else NONE
        learner = self.learner
        own = learner.answers(keys, owner)
        marks = marks if sync and not is_a_part else torch.where(marks < 0, own, marks)
        held = learner.answers(keys)
        if not (((marks != held) & ((marks >= 0) | (own >= 0))).any() or (sync and len(lacking))):
            return
        if sync and np.isin(learner.keys[learner.owners == POOLED], lacking).any():
            raise IconError(
                f"A model keeps its {MOST_SHARES - 1} largest caches apart, and this one's images are pooled with "
                "others. To withdraw them, train afresh."
            )
        with self.changing():
            if source.place and len(images) and (sync or not len(lacking)):  # so that it is as if learned at once
                self.ridge.withdraw(owner)
                images = np.intersect1d(images, learner.keys[learner.owners == POOLED])
            if ((marks != (held := learner.answers(keys))) & (marks >= 0) & (held >= 0)).any():
                self.ridge.correct(features, marks, keys)
            learner.add(features, marks, keys, owner, None if rows.groups is None else rows.groups[firsts])
        self.tasks_learned += 1
        images = np.union1d(images, digests[((marks >= 0) & (held < 0)).any(1).numpy()])
        self._record(
            [
                (source, images),
                *((one.source, one.digests) for one in self.ledger.shares if one.source.name != source.name),
            ]
        )

    def _record(self, images: Sequence[tuple[Source, Indices]]) -> None:
        """An image or a tag goes once it has no answer."""
        is_answered = self.learner.marks >= 0
        kept = ((source, np.intersect1d(own, self.learner.keys[is_answered.any(1)])) for source, own in images)
        shares = (Share(source, 1, own, np.zeros_like(own)) for source, own in kept if len(own))
        self.ledger = replace(self.ledger, shares=tuple(shares)).with_tested(NONE)
        self._arrange(list(compress(self.class_names, is_answered.any(0))))

    def edit(self, changes: Mapping[str, str | None], texts: Mapping[str, Tensor]) -> None:
        names = [changes.get(name, name) or "" for name in self.class_names]
        if self.costs:
            raise IconError("Costs are for one label an image. For tags, put your own threshold on the probabilities.")
        if len(kept := new_among(names, ())) < sum(map(bool, names)):
            raise IconError("A model cannot join two tags. Join them in the images' table, and learn it with --sync.")
        self.class_names = names
        self._arrange(kept, texts)
        if texts:
            with self.changing():
                self.ridge.refit(torch.tensor([name in texts for name in kept]))
        self.ledger = self.ledger.with_edits(changes)
        self.history = tuple(step.with_names(changes) for step in self.history)

    def merge(self, other: Model) -> None:
        assert isinstance(other, TagModel)
        if self.space != other.space:
            raise IconError(f"Models of different features cannot be merged: {self.space}, and {other.space}.")
        spelt = self.names_for(other.class_names, NONE, NONE)
        other.class_names = [new or old for new, old in zip(spelt, other.class_names, strict=True)]
        names = new_among([*self.class_names, *other.class_names], ())
        texts = {name: one.learner.texts[:, at] for one in (other, self) for at, name in enumerate(one.class_names)}
        for one in (self, other):
            one._arrange(names, texts)
        with self.changing():
            self.ridge.append(other.ridge)
        self.tasks_learned += other.tasks_learned
        self.ledger = replace(self.ledger, edits={**other.ledger.edits, **self.ledger.edits})
        self._record([(share.source, share.digests) for one in (self, other) for share in one.ledger.shares])
        self.reserve(other.ledger.tested)


def unpacked(header: ModelHeader, stored: Mapping[str, Any], device: torch.device) -> Model:
    return (TagModel if header.has_tags else Model).unpacked(header, stored, device)
