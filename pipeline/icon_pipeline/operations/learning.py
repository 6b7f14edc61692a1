"""`icon learn`: more classes, more images of known ones, or corrections, for an existing model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icon_core.errors import IconError, some
from icon_core.scenarios import Indices, task_sizes
from icon_pipeline.config.parsing import find_classes
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.history import step_now
from icon_pipeline.models.model import Model
from icon_pipeline.operations.bad_batches import doubts_about
from icon_pipeline.operations.images import backbone_of
from icon_pipeline.operations.lessons import Labelled, Lesson, texts_for
from icon_pipeline.operations.names import canonical, places_of, warn_of_lookalikes
from icon_pipeline.operations.saving import writing_model
from icon_pipeline.operations.syncing import difference, empty_classes, in_the_order_of, restore_order
from icon_pipeline.operations.tasks import add_named, learn_task, require_aligned_texts
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.models import Learned, Relabelled
from icon_pipeline.storage.digests import digest, positions_of


def learn(
    source: Path,
    device: torch.device,
    labelled: Labelled,
    out: Path,
    wanted: Sequence[str] | None,
    tasks: int,
    sync: bool = False,
) -> Learned:
    """`out` is replaced in one step at the very end, so it may be the `source`."""
    if tasks < 1:
        raise IconError("--tasks must be 1 or more.")
    if wanted is not None and not wanted:
        raise IconError("--classes names no class.")
    if sync and not labelled.cache:
        raise IconError("--sync makes a model's classes those of a cache. Run icon extract, and give its --cache.")
    with writing_model(out, source) as save:
        model = load_model(source, device)
        lesson, known, all_known = labelled.to_learn(model), list(model.class_names), model.all_names
        classes = find_classes(wanted, lesson.names) if wanted else list(range(len(lesson.names)))
        if empty := [lesson.names[label] for label in np.setdiff1d(classes, lesson.labels)]:
            raise IconError(f"There is nothing to learn {some(empty)} from. Leave such classes out with --classes.")
        rows = np.flatnonzero(np.isin(lesson.labels, classes))
        fresh, relabelled = _not_yet_learned(model, lesson, rows)
        doubts, found = doubts_about(model, lesson, fresh), difference(model, lesson, classes)
        # A cache that shares no image with the model is a new batch, and withdraws nothing.
        outdated = found.outdated if sync or (labelled.cache and len(fresh) < len(rows)) else {}
        unrecorded, emptied = [known[label] for label in model.ledger.unrecorded()], list[str]()
        if sync:
            emptied = empty_classes(model, found.spoilt, lesson, classes) if found.spoilt else []
            fresh, unrecorded = found.rows if model.class_names else rows, []
            classes = in_the_order_of(known, classes, lesson)
        gained = _learn_rows(model, lesson, classes, fresh, tasks)
        restore_order(model, known)
        replaced = save(model, step_now("learn --sync" if sync else "learn", len(fresh), gained))
    places, relearned = places_of(known), places_of(emptied)
    added = {name: count for name, count in gained.items() if canonical(name) not in places}
    warn_of_lookalikes(all_known, added, out)
    _warn_of_unrecorded([name for name in unrecorded if name in gained])
    return _result(
        model,
        out,
        replaced,
        added=added,
        updated={name: n for name, n in gained.items() if name not in added and canonical(name) not in relearned},
        relearned={name: count for name, count in gained.items() if canonical(name) in relearned},
        already_learned=not len(fresh),
        repeated=len(rows) - len(fresh),
        relabelled=relabelled,
        outdated=outdated,
        doubts=doubts,
    )


def learn_names(
    source: Path, device: torch.device, names: Sequence[str], out: Path, weights: Path | None, spec: str | None
) -> Learned:
    if not all(name.strip() for name in names):
        raise IconError("--name needs a name, and got an empty one.")
    with writing_model(out, source) as save:
        model = load_model(source, device)
        require_aligned_texts(model)
        if not (model.source and model.source.backbone):
            raise IconError(
                "This model's backbone is not on record, so it cannot embed a name. Give icon import its --backbone, "
                "or give the embeddings to IconClassifier.partial_fit."
            )
        known, texts = model.all_names, texts_for(model, backbone_of(model, weights, spec), list(names))
        assert texts is not None
        named = add_named(model, dict(zip(names, texts, strict=True)))
        replaced = save(model, step_now("learn --name", classes=named))
    warn_of_lookalikes(known, named, out)
    return _result(model, out, replaced, named=named, already_learned=not named)


def _result(model: Model, out: Path, replaced: str | None, **done: Any) -> Learned:
    nothing: dict[str, Any] = {key: {} for key in ("added", "updated", "outdated", "relearned")}
    nothing |= {"repeated": 0, "relabelled": [], "named": [], "doubts": []}
    classes, size = model.class_count, model.state_bytes
    return Learned(model=str(out), replaced=replaced, classes=classes, state_bytes=size, **nothing | done)


def _learn_rows(model: Model, lesson: Lesson, classes: Sequence[int], rows: Indices, tasks: int) -> dict[str, int]:
    """Returns how many images each class has gained, if any."""
    labels, recorded = np.full_like(lesson.labels, -1), len(model.ledger.labels)
    labels[rows] = lesson.labels[rows]
    for group in np.split(classes, np.cumsum(task_sizes(len(classes), tasks))[:-1]):
        if present := group[np.isin(group, labels)].tolist():
            learn_task(model, replace(lesson, labels=labels), present)
    gained = np.bincount(model.ledger.labels[recorded:]).tolist()
    return {name: count for name, count in zip(model.class_names, gained, strict=False) if count}


def _warn_of_unrecorded(names: list[str]) -> None:
    if names:
        note(
            f"Warning: the model has no record of some images that it had learned as {some(names)}, so any that "
            "were given again now count twice. If so, and a cache has all of them, learn it with --sync."
        )


def _not_yet_learned(model: Model, lesson: Lesson, rows: Indices) -> tuple[Indices, list[Relabelled]]:
    """Those of `rows` that are no image of the model's and no copy of an earlier one."""
    assert lesson.keys is not None
    names = [lesson.names[label] for label in lesson.labels[rows]]
    if model.lessons and digest(lesson.features[rows].numpy(), names) in model.lessons:
        return rows[:0], []
    keys, fresh, relabelled = lesson.keys[rows], [], []
    earlier = zip(lesson.learned_as(model.ledger)[rows].tolist(), positions_of(keys, keys).tolist(), strict=True)
    for position, (label, first) in enumerate(earlier):
        learned_as = model.class_names[label] if label >= 0 else names[first]
        if label < 0 and first == position:
            fresh.append(position)
        elif canonical(learned_as) != canonical(names[position]):
            relabelled.append(Relabelled(path=lesson.ids[rows[position]], label=names[position], learned_as=learned_as))
    return rows[fresh], relabelled
