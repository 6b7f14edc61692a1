"""`icon learn`, `edit` and `merge`: an existing model gains images or classes, or is corrected."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import Field

from icon_core.errors import IconError, plural, some, unknown
from icon_core.scenarios import Indices, task_sizes
from icon_pipeline.cache.reader import Rows
from icon_pipeline.data.folders import EXTENSIONS
from icon_pipeline.data.labels import canonical, places_among, plainly
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import warn
from icon_pipeline.io import Json
from icon_pipeline.migrations import batch_digest
from icon_pipeline.model.model import Model, Whereabouts
from icon_pipeline.model.records import step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.operations.prediction import LabelledSource, conflicts_with, texts_fit, texts_for
from icon_pipeline.options import find_classes
from icon_pipeline.records import Frozen
from icon_pipeline.runs.store import load_model

Names = Sequence[str]
CONFIDENT = 0.7  # a probability
FAMILIAR = 0.75  # a novelty
FEWEST_SUSPECTS = 3
SUSPECT_SHARE = 1 / 3


class Relabelled(Frozen):
    path: str
    label: str
    learned_as: str


class SuspectLabel(Frozen):
    """Images of one label that the model took for another class, before it learned them."""

    label: str
    images: int
    taken_for: str
    paths: list[str]  # of those that it took for that


class Learned(Frozen):
    """Each dict leads from a class's name to a number of images."""

    model: str
    added: dict[str, int] = Field(default_factory=dict)
    updated: dict[str, int] = Field(default_factory=dict)
    already_learned: bool
    repeated: int = 0  # images that were learned before, and were passed over
    relabelled: Sequence[Relabelled] = ()  # those of them that now have another label
    outdated: dict[str, int] = Field(default_factory=dict)  # that the model had, and the cache has not
    relearned: dict[str, int] = Field(default_factory=dict)  # by `--sync`
    named: Sequence[str] = ()
    doubts: Sequence[SuspectLabel] = ()
    replaced: str | None  # where the model that was at `--out` is kept
    classes: int
    state_bytes: int


def warn_of_lookalikes(known: Iterable[str], new: Iterable[str], model: Path) -> None:
    seen = {plainly(name): name for name in known}
    for name in new:
        if (other := seen.setdefault(plainly(name), name)) != name:
            command = shlex.join(["icon", "edit", str(model), f"--rename={name}={other}", "--out", str(model)])
            warn(f"{name!r} is a new class beside {other!r}. If they are one, join them: {command}")


def learn(
    path: Path, device: torch.device, labelled: LabelledSource, out: Path, wanted: Names | None, tasks: int, sync: bool
) -> Learned:
    """`out` is replaced in one step at the very end, so it may be the model's own `path`."""
    if tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if wanted is not None and not wanted:
        raise IconError("--classes names no class.")
    if sync and not labelled.cache:
        raise IconError("--sync makes a model's classes those of a cache. Run icon extract, and give its --cache.")
    with writing_model(out, path) as save:
        model = load_model(path, device, labelled.backbone_is_at)
        rows = labelled.to_learn(model)
        known = model.class_names
        all_known = model.all_names
        classes = find_classes(wanted, rows.class_names) if wanted else list(range(len(rows.class_names)))
        if empty := [rows.class_names[label] for label in np.setdiff1d(classes, rows.labels)]:
            raise IconError(f"There is nothing to learn {some(empty)} from. Leave such classes out with --classes.")
        given = np.flatnonzero(np.isin(rows.labels, classes))
        fresh, relabelled = _not_yet_learned(model, rows, given)
        suspect = suspect_labels(model, rows, fresh)
        outdated, spoilt, lacking = _difference(model, rows, given)
        if not (sync or (labelled.cache and len(fresh) < len(given))):
            outdated = {}  # a cache that shares no image with the model is a new batch, and withdraws nothing
        unrecorded = [] if sync else [known[label] for label in model.ledger.unrecorded()]
        emptied = model.empty(spoilt, rows, [rows.class_names[label] for label in classes]) if sync and spoilt else []
        if sync:
            fresh = lacking if model.class_names else given
            places = places_among(rows.class_names, known)
            classes.sort(key=lambda label: (places[label] < 0, places[label]))
        gained = _learn_in_tasks(model, rows, fresh, classes, tasks)
        model.restore_order(known)
        replaced = save(model, step_now("learn --sync" if sync else "learn", len(fresh), gained))

    was_known = dict(zip(gained, places_among(gained, known) >= 0, strict=True))
    was_emptied = dict(zip(gained, places_among(gained, emptied) >= 0, strict=True))
    warn_of_lookalikes(all_known, [name for name in gained if not was_known[name]], out)
    if twice := [name for name in unrecorded if name in gained]:
        warn(
            f"the model has no record of some images that it had learned as {some(twice)}, so any that were given "
            "again now count twice. If so, and a cache has all of them, learn it with --sync."
        )
    return Learned(
        model=str(out),
        added={name: count for name, count in gained.items() if not was_known[name]},
        updated={name: count for name, count in gained.items() if was_known[name] and not was_emptied[name]},
        relearned={name: count for name, count in gained.items() if was_emptied[name]},
        already_learned=not len(fresh),
        repeated=len(given) - len(fresh),
        relabelled=relabelled,
        outdated=outdated,
        doubts=suspect,
        replaced=replaced,
        classes=model.class_count,
        state_bytes=model.state_bytes,
    )


def learn_names(source: Path, device: torch.device, names: list[str], out: Path, at: Whereabouts) -> Learned:
    if not all(name.strip() for name in names):
        raise IconError("--name needs a name, and got an empty one.")
    with writing_model(out, source) as save:
        model = load_model(source, device, at)
        model.require_aligned_texts()
        if not (model.source and model.source.backbone):
            raise IconError("This model's backbone is not on record to embed a name. Give icon import its --backbone.")
        known = model.all_names
        texts = torch.from_numpy(texts_for(model, model.load_backbone(), names))
        named = model.add_named(dict(zip(names, texts, strict=True)))
        replaced = save(model, step_now("learn --name", classes=named))
    warn_of_lookalikes(known, named, out)
    sizes: Json = {"classes": model.class_count, "state_bytes": model.state_bytes}
    return Learned(model=str(out), named=named, already_learned=not named, replaced=replaced, **sizes)


def _learn_in_tasks(model: Model, rows: Rows, chosen: Indices, classes: Sequence[int], tasks: int) -> dict[str, int]:
    """Returns how many images each class has gained, if any."""
    recorded = len(model.ledger.labels)
    labels = rows.labels[chosen]
    for task in np.split(classes, np.cumsum(task_sizes(len(classes), tasks))[:-1]):
        if present := task[np.isin(task, labels)].tolist():
            model.learn_task(rows, chosen[np.isin(labels, present)], present)
    gained = np.bincount(model.ledger.labels[recorded:]).tolist()
    return {name: count for name, count in zip(model.class_names, gained, strict=False) if count}


def _not_yet_learned(model: Model, rows: Rows, given: Indices) -> tuple[Indices, list[Relabelled]]:
    """Those of the `given` rows that are no image of the model's and no copy of an earlier one."""
    names = [rows.class_names[label] for label in rows.labels[given]]
    if model.ledger.batches and batch_digest(rows.features[given], names) in model.ledger.batches:
        return given[:0], []
    digests = np.asarray(rows.digests)[given]
    firsts = positions_of(digests, digests)
    labels = model.ledger.learned_as(rows)[given]
    earlier = [model.class_names[label] if label >= 0 else names[at] for label, at in zip(labels, firsts, strict=True)]
    relabelled = [
        Relabelled(path=rows.ids[row], label=name, learned_as=learned_as)
        for row, name, learned_as in zip(given, names, earlier, strict=True)
        if canonical(name) != canonical(learned_as)
    ]
    return given[(labels < 0) & (firsts == np.arange(len(given)))], relabelled


def _difference(model: Model, rows: Rows, given: Indices) -> tuple[dict[str, int], list[str], Indices]:
    """Between the model's classes and the same among the `given` rows. An image is compared together with its label.

    Returns how many images each class holds that it is not given; those classes, and any whose images are not all on
    record; and the rows that the model lacks once they are emptied.
    """
    ledger = model.ledger
    labels = places_among(rows.class_names, model.class_names)[rows.labels[given]]
    pairs = list(zip(ledger.digests_of(rows)[given].tolist(), labels.tolist(), strict=True))
    held = set(zip(ledger.digests.tolist(), ledger.labels.tolist(), strict=True))
    gone = Counter(label for _, label in held - set(pairs))
    spoilt = sorted(set(labels.tolist()) & {*gone, *ledger.unrecorded()})
    lacking = given[np.isin(labels, spoilt) | np.array([pair not in held for pair in pairs], bool)]
    names = model.class_names
    return {names[label]: gone[label] for label in spoilt if gone[label]}, [names[label] for label in spoilt], lacking


def suspect_labels(model: Model, rows: Rows, chosen: Indices) -> list[SuspectLabel]:
    """Any new class is taken for some known one, so its images count only where they also look familiar."""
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
    sizes = np.bincount(labels)
    pairs, counts = np.unique(np.stack([labels, best], 1)[is_other], axis=0, return_counts=True)
    return [
        SuspectLabel(
            label=rows.class_names[label],
            images=int(sizes[label]),
            taken_for=model.class_names[other],
            paths=rows.ids[chosen[is_other & (labels == label) & (best == other)]].tolist(),
        )
        for label, other in pairs[counts >= np.maximum(FEWEST_SUSPECTS, SUSPECT_SHARE * sizes[pairs[:, 0]])].tolist()
    ]


class Changed(Frozen):
    model: str
    classes: int
    class_counts: dict[str, int | None]
    replaced: str | None


def edit(source: Path, renames: Sequence[str], forget: Sequence[str], out: Path) -> Changed:
    """Each rename is OLD=NEW. All names are the model's as it was, so two classes can swap theirs."""
    if not renames and not forget:
        raise IconError("Give --rename OLD=NEW or --forget NAME.")
    with writing_model(out, source) as save:
        model = load_model(source)
        known = {canonical(name): name for name in model.all_names}
        changes: dict[str, str | None] = {}
        for old, new in [*(_split_rename(text, known) for text in renames), *((name, None) for name in forget)]:
            if canonical(old) not in known:
                raise _no_such_class(old, model)
            if changes.setdefault(known[canonical(old)], new) != new:
                raise IconError(f"The class {old!r} is changed twice.")
        model.rename(changes)
        return _changed(model, out, save(model, step_now("edit", classes=changes).with_names(changes)))


def merge(sources: Sequence[Path], device: torch.device, out: Path) -> Changed:
    if len(sources) < 2:
        raise IconError("Name at least two models to merge.")
    with writing_model(out, sources[0]) as save:
        model = load_model(sources[0], device)
        brought = Counter[str]()
        for source in sources[1:]:
            other = load_model(source, device)
            known = model.class_names
            _require_same_features(model, other, f"{sources[0]} and {source}")
            if twice := int(np.isin(other.ledger.digests, model.ledger.digests).sum()):
                warn(f"the merged model counts {plural(twice, 'image')} of {source} twice.")
            model.merge(other)
            brought.update({name: count or 0 for name, count in other.class_counts.items()})
            warn_of_lookalikes(known, model.class_names[len(known) :], out)
        return _changed(model, out, save(model, step_now("merge", brought.total(), brought)))


def _no_such_class(name: str, model: Model) -> IconError:
    if name.lower().endswith(EXTENSIONS) or os.path.isfile(name):  # noqa: PTH113, since it never raises
        return IconError(
            f"{name} is an image, and icon edit changes whole classes. To withdraw or relabel one image, delete or "
            "move its file, repeat icon extract, and run icon learn MODEL --cache CACHE --sync."
        )
    return unknown("class", name, model.all_names)


def _split_rename(text: str, known: Mapping[str, str]) -> tuple[str, str]:
    """A name may hold an equals sign itself."""
    splits = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "=" and text[at + 1 :].strip()]
    if not splits:
        raise IconError(f"--rename takes OLD=NEW, and got {text!r}.")
    return next((split for split in splits if canonical(split[0]) in known), splits[0])


def _require_same_features(model: Model, other: Model, both: str) -> None:
    changed = conflicts_with(model, other.source)
    if model.feature_names != other.feature_names:
        changed.append("the names of their columns")
    if model.learner.uses_texts and other.source and not texts_fit(model, other.source.text):
        changed.append("their text encoders")
    if changed:
        raise IconError(f"{both} were made on different features ({'; '.join(changed)}), so they cannot be merged.")


def _changed(model: Model, out: Path, replaced: str | None) -> Changed:
    return Changed(model=str(out), classes=model.class_count, class_counts=model.class_counts, replaced=replaced)
