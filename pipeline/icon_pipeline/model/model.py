"""How a model learns, is corrected, edited and merged. Its learner, names, texts and ledger change together."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError, check_limit
from icon_core.learner import Learner, first_members
from icon_core.methods.baselines.prompts import PromptLearner
from icon_core.methods.icon.state import IconState
from icon_core.scenarios import Indices, Mask
from icon_core.statistics.shares import Additive, Summary, total
from icon_pipeline.backbones.loading import load_text_tower_of
from icon_pipeline.backbones.texts import Prompter, spoken
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.labels import canonical, places_among, plainly
from icon_pipeline.digests import batch_digest, positions_of
from icon_pipeline.model.costs import joined
from icon_pipeline.model.ledger import NONE, Ledger, Share
from icon_pipeline.model.records import UNKNOWN, Source, step_now
from icon_pipeline.model.state import ModelState

MOST_SHARES_OF_A_SOURCE = 16


class Model(ModelState):
    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: Tensor | None = None, **more: Any) -> None:
        """A method that learns prompts gets the text tower, and the names of the first `classes` classes."""
        if isinstance(self.learner, PromptLearner):
            prompter = self.learner.tower
            if not isinstance(prompter, Prompter):
                prompter = self.learner.tower = Prompter(load_text_tower_of(self.source, self.method), self.device)
            prompter.names = [spoken(name) for name in self.class_names[:classes]]
        super().learn(features, labels, classes, texts, **more)

    def _texts_of(self, new: list[str], rows: Rows) -> Tensor:
        """A class that was named keeps the text that it has."""
        width = self.learner.space.text_dimensions
        texts = {canonical(name): text for name, text in self.named.items()}
        if rows.texts is not None and rows.texts.shape[1] == width:
            texts = dict(zip(map(canonical, rows.class_names), torch.from_numpy(rows.texts), strict=False)) | texts
        if not texts.keys() >= set(map(canonical, new)):
            raise IconError(f"This model needs a text embedding of {width} dimensions for each new class.")
        return torch.stack([texts[canonical(name)] for name in new])

    def expect(self, names: list[str], texts: Tensor | None, images: Share, tested: Indices) -> None:
        """Takes all the classes and images of a scenario, whose tasks are then given to `learn`."""
        self.class_names = names
        self.texts = texts if self.learner.uses_texts else None
        self.ledger = Ledger(np.bincount(images.labels, minlength=len(names)).tolist(), (images,)).with_tested(tested)
        self.record(step_now("stabilize" if self.stabilized else "train", len(images.labels), names))

    def reserve(self, tested: Indices) -> None:
        """These images are for testing."""
        self.ledger = self.ledger.with_tested(tested)

    def learn_batch(self, rows: Rows, tasks: Sequence[Sequence[int]], sources: Mapping[Source, Indices]) -> None:
        """Learns the rows that `sources` lists, the classes of each task in turn. A class that it knows merges in."""
        chosen = np.sort(np.concatenate([NONE, *sources.values()]))
        shares = self.ledger.shares
        # Rows from Python have no digests, and so nothing to be kept apart for.
        continues = rows.digests is None and len(shares) == 1 and shares[0].source == UNKNOWN
        if len(chosen) and not continues:
            self._keep_shares_apart()
        for task in tasks:
            if len(own := chosen[np.isin(rows.labels[chosen], task)]):
                self._learn_task(rows, own, [label for label in task if label in rows.labels[own]])
        labels = places_among(rows.class_names, self.class_names)[rows.labels]
        added = np.bincount(labels[chosen], minlength=len(self.class_names)).tolist()
        counts = [
            None if old is None else old + more for old, more in zip_longest(self.ledger.counts, added, fillvalue=0)
        ]
        self.ledger = replace(self.ledger, counts=counts)
        if rows.digests is None:
            names = [rows.class_names[label] for label in rows.labels]
            batch = batch_digest(rows.features.astype(np.float16), names)
            self.ledger = replace(self.ledger, batches=(*self.ledger.batches, batch))
        if continues:
            self.ledger = replace(self.ledger, shares=(shares[0]._replace(is_whole=False),))
        serial = self.ledger.next_serial
        for source, own in () if continues else sources.items():
            digests, recorded = (NONE, NONE) if rows.digests is None else (rows.digests[own], labels[own])
            share = Share(source, serial, digests, recorded, is_whole=rows.digests is not None)
            self._add_share(share, rows.features[own], labels[own], is_alone=not shares and len(sources) == 1)
        self.reserve(NONE)
        self._renew_text_scale()

    def _learn_task(self, rows: Rows, chosen: Indices, classes: Sequence[int]) -> None:
        if self.learner.sees_future and self.class_names:
            raise IconError(f"{self.method} learns all tasks at once, so it cannot add to a model.")
        new = new_among([rows.class_names[label] for label in classes], self.class_names)
        check_limit("classes", len(self.class_names) + len(new), "The model")
        if self.learner.uses_texts and new:
            added = self._texts_of(new, rows)
            self.texts = added if self.texts is None else torch.cat([self.texts.cpu(), added])
        self.class_names = self.class_names + new
        self.named = {name: self.named[name] for name in new_among(self.named, new)}
        features = torch.from_numpy(rows.features[chosen])
        labels = places_among(rows.class_names, self.class_names)[rows.labels[chosen]]
        columns = {"tuned_on": rows.tuned_on, "groups": rows.groups}
        more = {name: torch.from_numpy(values[chosen]) for name, values in columns.items() if values is not None}
        self.learn(features, torch.from_numpy(labels), len(self.class_names), self.texts, **more)
        if not self.learner.checks_itself:
            self.top(features[:8])  # raises if the last step diverged

    def _as_tensors(self, features: NDArray[Any], labels: Indices) -> tuple[Tensor, Tensor]:
        return self.as_learned(torch.from_numpy(features)), torch.from_numpy(labels).to(self.device)

    def _keep_shares_apart(self) -> None:
        """A model's only share is its learner's statistics, until another comes."""
        shares = self.ledger.shares
        if isinstance(self.learner, Additive) and len(shares) == 1 and shares[0].summary is None:
            summary = Summary.of(torch.arange(len(self.class_names)), self.learner.statistics)
            self.ledger = replace(self.ledger, shares=(shares[0]._replace(summary=summary),))

    def _add_share(self, share: Share, features: NDArray[Any], labels: Indices, is_alone: bool) -> None:
        """Once a source has many, its oldest two become one."""
        learner = self.learner
        with self.changing():
            if isinstance(learner, Additive) and not is_alone:
                share = share._replace(summary=Summary.of_rows(learner, *self._as_tensors(features, labels)))
            shares = [*self.ledger.shares, share]
            if (
                len(alike := [at for at, one in enumerate(shares) if one.source == share.source])
                > MOST_SHARES_OF_A_SOURCE
            ):
                newer = shares.pop(alike[1])
                shares[alike[0]] = shares[alike[0]].joined(newer, learner, self.device)
        self.ledger = replace(self.ledger, shares=tuple(shares))

    def _set_shares(self, shares: Sequence[Share], counts: list[int | None]) -> None:
        """An only share needs no summary of its own."""
        shares = [shares[0]._replace(summary=None)] if len(shares) == 1 else shares
        self.ledger = replace(self.ledger, shares=tuple(shares), counts=counts)

    def adopt(self, source: Source, digests: Indices) -> None:
        """A cache becomes the source of each share that no other cache is, if it has all of its images."""
        shares = list(self.ledger.shares)
        for at, share in enumerate(shares):
            is_all_there = share.is_whole and np.isin(share.digests, digests).all()
            if share.source.name == source.name or (is_all_there and not share.source.place):
                shares[at] = share._replace(source=source)
        self.ledger = replace(self.ledger, shares=tuple(shares))

    def take_out(self, leaving: Mask, rows: Rows, unrecorded: Collection[int] = (), renews: bool = False) -> None:
        """Takes out the ledger's `leaving` images, and those without a digest of the classes `unrecorded`.

        An image whose feature is not among the `rows` can only go with all others of its class in its share, and those
        must then be among the rows, to be learned again. A share whose images are all at hand goes whole, which leaves
        no trace. With `renews`, so does one that still has traces of a forgotten class.
        """
        ledger = self.ledger
        places = positions_of(ledger.digests, np.asarray(rows.digests))
        self._keep_shares_apart()
        kept = []
        for share, out, at in zip(self.ledger.shares, *map(ledger.by_share, (leaving, places)), strict=True):
            dropped = [*share.labels[out & (at < 0)].tolist(), *(() if share.is_whole else unrecorded)]
            is_at_hand = (out | (at >= 0)).all() and (share.is_whole or set(unrecorded) >= ledger.unrecorded().keys())
            if not (out.any() or dropped or (renews and is_at_hand and not share.is_exact)):
                kept.append(share)
            elif not is_at_hand:
                moved = out & ~np.isin(share.labels, dropped)
                rest = share.only(~out & ~np.isin(share.labels, dropped))
                rest = rest._replace(serial=ledger.next_serial, is_exact=share.is_exact and not dropped)
                gone = self._as_tensors(rows.features[at[moved]], share.labels[moved])
                staying = [] if share.is_whole else list(ledger.unrecorded().keys() - set(unrecorded))
                kept += self._with_classes(rest, [*rest.labels, *staying], *gone)
        if len(kept) < len(ledger.shares) or leaving.any() or unrecorded:
            self._keep_only(kept, unrecorded)
        else:
            self.ledger = ledger

    def _with_classes(self, share: Share, classes: Sequence[int], *gone: Tensor) -> list[Share]:
        """The share with its summary cut to these classes and less the rows that are `gone`, unless nothing is left."""
        if not isinstance(self.learner, Additive) or not share.summary:
            raise self._cannot_take_out()
        if not (kept := torch.tensor(np.intersect1d(classes, share.summary.classes), dtype=torch.long)).numel():
            return []
        with self.changing():
            return [share._replace(summary=share.summary.without(self.learner, kept, self.device, *gone))]

    def _cannot_take_out(self) -> IconError:
        return IconError(
            f"{self.method} cannot take single images out, as icon, lda and ncm can. "
            "Give it a cache of all its images, with --sync, and it begins afresh."
        )

    def _keep_only(self, shares: Sequence[Share], unrecorded: Collection[int] = ()) -> None:
        """Its statistics become the sum of these. A class that is left with none waits as a named one."""
        others = {label: count for label, count in self.ledger.unrecorded().items() if label not in unrecorded}
        labels = np.concatenate([NONE, *(share.labels for share in shares)])
        recorded = np.bincount(labels, minlength=len(self.class_names)).tolist()
        counts = [None if (more := others.get(label, 0)) is None else n + more for label, n in enumerate(recorded)]
        is_kept = torch.tensor([count != 0 and bool(shares) for count in counts])
        if self.texts is not None:
            self.named = self.named | dict(zip(compress(self.class_names, ~is_kept), self.texts[~is_kept], strict=True))
        if not shares:
            self.begin(self.learner.settings, self.learner.space)
            self.class_names = []
            self.texts = None
            self.ledger = Ledger(tested=self.ledger.tested, edits=self.ledger.edits)
            return
        self.ledger = replace(self.ledger, shares=tuple(shares), counts=counts)
        if not isinstance(self.learner, Additive):
            raise self._cannot_take_out()
        if not is_kept.all():
            places = torch.where(is_kept, is_kept.cumsum(0) - 1, -1)
            shares = [share.regrouped(places) for share in shares]
            self.regroup(places)
        self._restate(shares)
        self._set_shares(shares, self.ledger.counts)

    def _restate(self, shares: Sequence[Share]) -> None:
        learner = self.learner
        assert isinstance(learner, Additive)
        summaries = [share.summary for share in shares if share.summary]
        self._change(lambda: learner.restate(total(learner, summaries, self.device)[1]), "take images out")

    def settle(self, earlier: Sequence[str], named: Collection[str]) -> None:
        """After a correction: only the classes that were `named` stay so, and the others are in their `earlier` order.

        Each output of an exported graph thus keeps its meaning.
        """
        self.named = {name: text for name, text in self.named.items() if name in named}
        ranks = torch.from_numpy(places_among(self.class_names, earlier) % (len(earlier) + 1))  # new classes go last
        if self.can_regroup and (ranks.diff() < 0).any():
            self.regroup(ranks.argsort(stable=True).argsort())
        self.catch_up()
        self._renew_text_scale()

    def _renew_text_scale(self) -> None:
        if isinstance(self.learner, IconState) and self.named and self.class_names and self.learner.uses_texts:
            self.text_scale = self.learner.text_scale()

    def add_named(self, texts: Mapping[str, Tensor]) -> list[str]:
        """Returns the names that were new."""
        new = new_among(texts, self.all_names)
        check_limit("classes", self.class_count + len(new), "The model")
        self.named = self.named | {name: texts[name] for name in new}
        self._renew_text_scale()
        return new

    @property
    def reads_texts(self) -> bool:
        """Whether a text's meaning counts. To other methods it is only a target that they have been trained toward."""
        return self.learner.uses_texts and type(self.learner).reword is not Learner.reword

    def edit(self, changes: Mapping[str, str | None], texts: Mapping[str, Tensor]) -> None:
        """None forgets a class, and classes of one name are joined. `texts` are for the names that it has none of."""
        known = dict(zip(self.class_names, () if self.texts is None else self.texts, strict=False)) | self.named
        texts = {**texts, **known}
        classes = len(self.class_names)
        self._rename(changes)
        self.ledger = self.ledger.with_edits(changes)
        self.named = {name: texts.get(name, text) for name, text in self.named.items()}
        if self.reads_texts and self.texts is not None:
            own = torch.stack([texts.get(name, text) for name, text in zip(self.class_names, self.texts, strict=True)])
            if not torch.equal(own, self.texts):
                self.texts = own
                self._change(lambda: self.learner.reword(F.normalize(own.to(self.device).float())), "take new texts")
                classes = 0
        if len(self.class_names) != classes:
            self.catch_up()
        self._renew_text_scale()

    def _rename(self, changes: Mapping[str, str | None]) -> None:
        named = {new: text for name, text in self.named.items() if (new := changes.get(name, name))}
        names = [changes.get(name, name) for name in self.class_names]
        kept = new_among(filter(None, names), ())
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
        self.named = {name: named[name] for name in new_among(named, kept)}
        if not self.all_names:
            raise IconError("At least one class must stay.")
        if self.source and (adaptation := self.source.adaptation):
            adapted = (changes.get(name, name) for name in adaptation.classes)
            self.source = self.source.with_adapted_classes(filter(None, adapted))
        self.history = tuple(step.with_names(changes) for step in self.history)
        self.costs = joined(self.costs, changes=changes)

    def names_for(self, given: Sequence[str], digests: Indices, labels: Indices) -> list[str]:
        """What it calls a batch's classes, after its edits and in its own spelling. A forgotten one is empty."""
        edited = self.ledger.edited(self.all_names, given, digests, labels)
        spellings = {plainly(name): name for name in reversed(self.all_names)}
        exact = {canonical(name): name for name in self.all_names}
        names = (edited.get(name, name) for name in given)
        return [exact.get(canonical(name)) or spellings.get(plainly(name), name) for name in names]

    def _called_as_by(self, other: "Model") -> dict[str, str]:
        """A merge brings a forgotten class back, and names that it has itself kept apart stay apart."""
        names = other.names_for(self.all_names, self.ledger.digests, self.ledger.labels)
        alike = Counter(map(plainly, self.all_names))
        pairs = zip(self.all_names, names, strict=True)
        return {old: new for old, new in pairs if new and new != old and alike[plainly(old)] == 1}

    def merge(self, other: "Model") -> None:
        """Classes of one name become one class, and an image that both have counts once. It uses `other` up."""
        if not (self.class_names and other.class_names):
            raise IconError("A model that has only named classes cannot be merged. Name them in the other.")
        check_limit("classes", len(self.class_names) + len(other.class_names), "The merged model")
        self.require_mergeable(other)
        for one, by in ((other, self), (self, other)):
            if changes := one._called_as_by(by):
                one.edit(changes, dict(zip(by.class_names, () if by.texts is None else by.texts, strict=False)))
        order = [*self.class_names, *other.class_names]
        named = [*self.named, *other.named]
        for model in (self, other):
            model._keep_shares_apart()
        kept = self.ledger.kept_in_a_merge(other.ledger, places_among(other.class_names, self.class_names))
        for model, shares in zip((self, other), kept, strict=True):
            if len(shares) < len(model.ledger.shares):
                model._keep_only(shares)
            else:
                model.ledger = replace(model.ledger, shares=tuple(shares))
            model._keep_shares_apart()
        if not self.class_names:
            self.learner = other.learner
            self.tasks_learned = other.tasks_learned
        elif other.class_names:
            self.append(other)
        theirs = [
            share.moved(len(self.class_names), self.learner, other.learner, self.device)
            for share in other.ledger.shares
        ]
        own = self.ledger
        self.ledger = replace(
            own, batches=own.batches + other.ledger.batches, edits={**other.ledger.edits, **own.edits}
        )
        self._set_shares([*own.shares, *theirs], own.counts + other.ledger.counts)
        self.reserve(other.ledger.tested)
        if other.texts is not None:
            self.texts = other.texts if self.texts is None else torch.cat([self.texts, other.texts])
        self.class_names = self.class_names + other.class_names
        self.named = other.named | self.named
        self.costs = joined(self.costs, other.costs)
        self._rename({})
        self.settle(order, named)

    def regroup(self, places: Tensor) -> None:
        """A joined class has its first member's name and text."""
        super().regroup(places)
        first = first_members(places)
        self.class_names = [self.class_names[label] for label in first.tolist()]
        self.texts = None if self.texts is None else self.texts[first]
        staying = (places >= 0).nonzero()[:, 0].tolist()
        shares = []
        for share in self.ledger.shares:
            is_kept = np.isin(share.labels, staying)
            loses = not is_kept.all() or (not share.is_whole and len(staying) < len(places))
            share = share.only(is_kept)._replace(is_exact=share.is_exact and not loses)
            shares += self._with_classes(share, staying) if loses and share.summary else [share]
        counts: list[int | None] = [0] * len(first)
        for label in staying:
            both = counts[places[label]], self.ledger.counts[label]
            counts[places[label]] = None if None in both else sum(filter(None, both))
        shares = [share.regrouped(places) for share in shares if len(share.labels) or not share.is_whole]
        if len(shares) < len(self.ledger.shares):  # which the pooled statistics can lose exactly
            self._restate(shares)
        self._set_shares(shares, counts)
        if len(staying) < len(places):  # or such a batch could not be learned again
            self.ledger = replace(self.ledger, batches=())


def new_among(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """Each once, in its first spelling."""
    spellings = dict.fromkeys(map(canonical, known), "")
    for name in names:
        spellings.setdefault(canonical(name), name)
    return list(filter(None, spellings.values()))
