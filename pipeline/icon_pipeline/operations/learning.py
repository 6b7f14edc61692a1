"""`icon learn`: a model takes the difference between a batch and its ledger."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from icon_core.errors import IconError, plural, some
from icon_core.scenarios import Indices, task_sizes
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.labels import are_distinct, places_among, plainly
from icon_pipeline.data.table import ImageTable
from icon_pipeline.digests import batch_digest, positions_of
from icon_pipeline.environment import warn
from icon_pipeline.io import Json
from icon_pipeline.model.ledger import FORGOTTEN, source_of
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import UNKNOWN, Source, step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.model.state import Whereabouts
from icon_pipeline.model.tags import TagModel
from icon_pipeline.operations.checks import SuspectLabel, hold_back, suspect_labels
from icon_pipeline.operations.prediction import LabelledSource, texts_for
from icon_pipeline.operations.tagging import learn_tags
from icon_pipeline.options import find_classes
from icon_pipeline.records import Frozen
from icon_pipeline.runs.store import load_model

FEW_IMAGES = 5  # that a sync may withdraw though the model has no record of where they came from
SHARE_LIKE_A_TEST_SPLIT = 0.05


class Plan(NamedTuple):
    classes: Sequence[str] | None = None  # by default all
    tasks: int = 1
    sync: bool = False
    force: bool = False


class Relabelled(Frozen):
    path: str
    label: str
    learned_as: str


class Learned(Frozen):
    """Each dict leads from a class's name to a number of images."""

    model: str
    added: dict[str, int] = Field(default_factory=dict)
    updated: dict[str, int] = Field(default_factory=dict)
    already_learned: bool
    repeated: int = 0  # images that were learned before under the same label
    relabelled: Sequence[Relabelled] = ()  # which have moved to their new label
    withdrawn: dict[str, int] = Field(default_factory=dict)
    outdated: dict[str, int] = Field(default_factory=dict)  # that `--sync` would withdraw
    forgotten: Sequence[str] = ()  # classes that were passed over, since an edit has dropped them
    test_images: int = 0  # that were passed over
    named: Sequence[str] = ()
    doubts: Sequence[SuspectLabel] = ()
    replaced: str | None = None  # where the model that was at `--out` is kept
    classes: int
    state_bytes: int
    noun: str = Field(default="class", exclude=True)


def learn(path: Path, device: torch.device, labelled: LabelledSource, out: Path, plan: Plan) -> Learned:
    """`out` is replaced in one step at the very end, so it may be the model's own `path`."""
    if plan.tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if plan.classes is not None and not plan.classes:
        raise IconError("--classes names no class.")
    if plan.sync and not labelled.cache:
        raise IconError("--sync withdraws what a cache has lost. Run icon extract, and give its --cache.")
    with writing_model(out, path) as save:
        model = load_model(path, device, labelled.backbone_is_at)
        if isinstance(model, TagModel):
            found, withdrawn = learn_tags(model, labelled, plan.classes, plan.sync, plan.force)
        else:
            found, withdrawn = Batch(model, labelled, plan).learn(labelled)
        images = found.pop("images")
        result = Learned(
            model=str(out), classes=model.class_count, state_bytes=model.state_bytes, noun=model.noun, **found
        )
        changed = [*result.added, *result.updated, *result.withdrawn, *(one.label for one in result.relabelled)]
        step = step_now("learn --sync" if plan.sync else "learn", images, dict.fromkeys(changed))
        return result.changed(replaced=save(model, step, withdrawn))


class Batch:
    """Labelled rows beside a model's ledger.

    Attributes:
        rows: With the digests and the class names that the model has for them.
        given: The rows that say what an image is: one for each, of the wanted classes.
        fresh: Those of them that are to be learned for the first time.
        moved: Which of the ledger's images the batch gives another label.
        lacking: Which of the ledger's images came from this cache, and are no longer in it.
    """

    def __init__(self, model: Model, labelled: LabelledSource, plan: Plan) -> None:
        self.model = model
        self.plan = plan
        self.ledger = ledger = model.ledger
        self.names = model.class_names
        rows = labelled.to_learn(model)
        self.digests = digests = ledger.digests_of(rows)
        self.cache = Cache(labelled.cache) if labelled.cache else None
        self.source = ledger.recognised(source_of(self.cache), digests) if self.cache else Source()
        classes = find_classes(plan.classes, rows.class_names) if plan.classes else list(range(len(rows.class_names)))
        if empty := [rows.class_names[label] for label in np.setdiff1d(classes, rows.labels)]:
            raise IconError(f"There is nothing to learn {some(empty)} from. Leave such classes out with --classes.")
        self.classes = classes
        self.rows = replace(rows, class_names=self._names_for(rows), digests=digests)
        self.forgotten = [rows.class_names[label] for label in classes if not self.rows.class_names[label]]
        self.labels = places_among(self.rows.class_names, model.class_names)[rows.labels]
        self.held = ledger.learned_as(digests)

        wanted = self._in_one_class(np.flatnonzero(np.isin(rows.labels, classes)))
        self.given = np.sort(wanted[np.unique(digests[wanted], return_index=True)[1]])
        self.is_kept = np.array(self.rows.class_names, object)[rows.labels] != FORGOTTEN
        stated = np.append(self.given, -1)[positions_of(ledger.digests, digests[self.given])]
        self.moved = (stated >= 0) & (self.labels[stated] != ledger.labels)
        self.moved_to = stated[self.moved]

        # A cache that the model has learned from says itself which of its images are for testing.
        is_known = bool(self.cache) and ledger.are_from(self.source).any()
        is_new = (self.held < 0) & self.is_kept & (not self._is_a_known_batch(rows, wanted))
        is_tested = np.isin(digests, ledger.tested) & (not (plan.force or is_known))
        self.fresh = self.given[(is_new & ~is_tested)[self.given]]
        self.tested = int((is_new & is_tested)[self.given].sum())

        own_classes = np.unique(self.labels[wanted])
        in_classes = np.isin(ledger.labels, own_classes)
        is_missing = ~np.isin(ledger.digests, digests) & bool(self.cache)
        self.guessed = is_missing & ledger.are_from(UNKNOWN) & in_classes & plan.sync
        self.lacking = self.guessed | (is_missing & ledger.are_from(self.source) & (in_classes | (not plan.classes)))
        self.unrecorded = {label: count for label, count in ledger.unrecorded().items() if label in own_classes}
        if plan.sync and self.unrecorded:
            self.fresh = self.given[((self.held < 0) & self.is_kept & ~is_tested)[self.given]]

    def learn(self, labelled: LabelledSource) -> tuple[Json, Indices]:
        """What `Learned` says of it, and the images that it has withdrawn."""
        doubts = suspect_labels(self.model, self.rows, self.fresh, self.relabelled_classes())
        if not self.plan.force:
            self.refuse_guesses(labelled)
            hold_back(doubts)
        found = self.summary()
        self.apply()
        images = len(self.fresh) + len(found["relabelled"])
        found |= {"doubts": doubts, "images": images, "already_learned": not (images or found["withdrawn"])}
        return found, self.ledger.digests[self.lacking & self.plan.sync]

    def _names_for(self, rows: Rows) -> list[str]:
        """A forgotten class comes back when it is asked for by name. Spellings that show to differ stay apart."""
        names = self.model.names_for(rows.class_names, self.digests, rows.labels)
        if self.plan.classes:
            names = [name or given for name, given in zip(names, rows.class_names, strict=True)]
        spellings: dict[str, list[int]] = {}
        for label in sorted(range(len(names)), key=lambda label: rows.class_names[label] not in self.model.all_names):
            if plainly(names[label]) == plainly(given := rows.class_names[label]):
                distinct = spellings.setdefault(plainly(given), [])
                own = rows.features[rows.labels == label]
                same = [one for one in distinct if not are_distinct(own, rows.features[rows.labels == one])]
                if same and given not in self.model.all_names:
                    names[label] = names[same[0]]
                else:
                    names[label] = given if distinct else names[label]
                    distinct.append(label)
        return names

    def _in_one_class(self, rows: Indices) -> Indices:
        """Of an image in two classes, the batch says nothing."""
        names = np.array(self.rows.class_names, object)[self.rows.labels[rows]]
        table = ImageTable.of(rows, labels=names, digests=self.digests[rows])
        if (is_twice := table.in_two_classes()).any():
            ids = self.rows.ids[rows[is_twice]]
            warn(f"these files are in more than one class, and are passed over: {some(ids, 6)}.")
        return rows[~is_twice]

    def _is_a_known_batch(self, rows: Rows, wanted: Indices) -> bool:
        """Where its images have no digests."""
        wanted = np.sort(wanted)
        names = [rows.class_names[label] for label in rows.labels[wanted]]
        return bool(self.ledger.batches) and batch_digest(rows.features[wanted], names) in self.ledger.batches

    def _name_of(self, row: int) -> str:
        return self.rows.class_names[int(self.rows.labels[row])]

    def relabelled_classes(self) -> set[tuple[str, str]]:
        """The new and the old name of each image that moves."""
        moves = zip(self.moved_to, self.ledger.labels[self.moved], strict=True)
        return {(self._name_of(row), self.names[label]) for row, label in moves}

    def refuse_guesses(self, labelled: LabelledSource) -> None:
        """An older model does not know where its images came from, nor which were set aside for testing."""
        shared = int(np.isin(self.ledger.digests, self.digests).sum())
        fresh = Counter(self.labels[self.fresh].tolist())
        unrecorded = self.unrecorded if self.plan.sync else {}
        lost = self.guessed.sum() + sum(max(0, (count or 0) - fresh[label]) for label, count in unrecorded.items())
        if lost > FEW_IMAGES or (self.guessed.any() and not shared):
            raise IconError(
                f"--sync would withdraw {plural(lost, 'image')}, and the model has no record of where they came from.\n"
                "To add this cache's images, drop --sync. If it has all that belongs in its classes, add --force."
            )
        is_its_folder = labelled.is_unsplit and 2 * shared > len(self.ledger.digests)
        of_known_classes = fresh.total() - fresh[-1]
        if (
            is_its_folder
            and self.ledger.are_from(UNKNOWN).any()
            and of_known_classes > SHARE_LIKE_A_TEST_SPLIT * shared
        ):
            raise IconError(
                f"The model was trained on part of {labelled.dataset}, and has no record of the images that were drawn "
                "for testing.\nRepeat its icon extract and give --cache, or add --force to learn them too."
            )

    def summary(self) -> Json:
        gained = Counter(map(self._name_of, self.fresh))
        lacking = dict(Counter(self.names[label] for label in self.ledger.labels[self.lacking]))
        moves = zip(self.moved_to, self.ledger.labels[self.moved], strict=True)
        if not self.plan.sync and (
            twice := [self.names[label] for label in self.unrecorded if gained[self.names[label]]]
        ):
            warn(
                f"the model has no record of some images that it had learned as {some(twice)}, so any that were given "
                "again now count twice. If so, and a cache has all of them, learn it with --sync."
            )
        return {
            "added": {name: count for name, count in gained.items() if name not in self.names},
            "updated": {name: count for name, count in gained.items() if name in self.names},
            "repeated": int((self.is_kept[self.given]).sum()) - len(self.fresh) - self.tested - len(set(self.moved_to)),
            "relabelled": [
                Relabelled(
                    path=self.rows.ids[row], label=self._name_of(row) or "(forgotten)", learned_as=self.names[label]
                )
                for row, label in moves
            ],
            "withdrawn": lacking if self.plan.sync else {},
            "outdated": {} if self.plan.sync else lacking,
            "forgotten": self.forgotten,
            "test_images": self.tested,
        }

    def apply(self) -> None:
        """What must be taken out with the leaving images is learned again, under its own label and source."""
        model = self.model
        sync = self.plan.sync
        named = list(model.named)
        if self.cache:
            model.reserve(self.cache.test_digests())
            model.adopt(self.source, self.digests)
        before = model.ledger
        sources = {digest: share.source for share in before.shares for digest in share.digests.tolist()}
        model.take_out(
            self.moved | (self.lacking & sync), self.rows, list(self.unrecorded) if sync else (), renews=sync
        )
        is_corrected = model.ledger is not before

        _, firsts = np.unique(self.digests, return_index=True)
        others = firsts[(self.held[firsts] >= 0) & ~np.isin(self.digests[firsts], self.digests[self.given])]
        labels = self.rows.labels.copy()
        labels[others] = len(self.rows.class_names) + self.held[others]
        rows = replace(self.rows, labels=labels, class_names=[*self.rows.class_names, *self.names])
        known = self.given[((self.held >= 0) & self.is_kept)[self.given]]
        again = np.concatenate([known, others])
        again = again[~np.isin(self.digests[again], model.ledger.digests)]
        by_source: dict[Source, list[int]] = {}
        for row in sorted([*self.fresh, *again]):
            source = sources.get(int(self.digests[row]), self.source)
            by_source.setdefault(source if source.place else self.source, []).append(row)
        tasks = np.split(self.classes, np.cumsum(task_sizes(len(self.classes), self.plan.tasks))[:-1])
        tasks[0] = np.append(np.unique(labels[others]), tasks[0])
        if is_corrected:  # a method that cannot reorder its classes gets them in their earlier order
            places = places_among(rows.class_names, self.names) % (len(self.names) + 1)
            tasks = [task[np.argsort(places[task], kind="stable")] for task in tasks]
        model.learn_batch(
            rows, [task.tolist() for task in tasks], {key: np.array(own) for key, own in by_source.items()}
        )
        if not model.class_names and is_corrected:
            raise IconError("This would leave the model with no image.")
        if is_corrected:
            model.settle(self.names, named)


def learn_names(source: Path, device: torch.device, names: list[str], out: Path, at: Whereabouts) -> Learned:
    if not all(name.strip() for name in names):
        raise IconError("--name needs a name, and got an empty one.")
    with writing_model(out, source) as save:
        model = load_model(source, device, at)
        model.require_aligned_texts()
        if not (model.source and model.source.backbone):
            raise IconError("This model's backbone is not on record to embed a name. Give icon import its --backbone.")
        spellings = {plainly(name): name for name in (*reversed(names), *reversed(model.all_names))}
        names = [name if name in model.all_names else spellings[plainly(name)] for name in names]
        texts = torch.from_numpy(texts_for(model, model.load_backbone(), names))
        named = model.add_named(dict(zip(names, texts, strict=True)))
        replaced = save(model, step_now("learn --name", classes=named))
    sizes: Json = {"classes": model.class_count, "state_bytes": model.state_bytes}
    return Learned(model=str(out), named=named, already_learned=not named, replaced=replaced, **sizes)
