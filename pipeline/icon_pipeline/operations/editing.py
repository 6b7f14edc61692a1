"""`icon edit` and `icon merge`: a model's classes are renamed, joined, forgotten or added to, without any image."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError, check_limit, plural, unknown
from icon_pipeline.datasets.tree import EXTENSIONS
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.history import step_now, with_names
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import conflicts_with, texts_fit
from icon_pipeline.operations.names import canonical, warn_of_lookalikes
from icon_pipeline.operations.saving import writing_model
from icon_pipeline.operations.tasks import add_named
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.models import Changed


def edit(source: Path, renames: Sequence[str], forget: Sequence[str], out: Path) -> Changed:
    """Each rename is OLD=NEW. All names are the model's as it was, so two classes can swap theirs."""
    if not renames and not forget:
        raise IconError("Give --rename OLD=NEW or --forget NAME.")
    with writing_model(out, source) as save:
        model = load_model(source, torch.device("cpu"))
        known = {canonical(name): name for name in model.all_names}
        changes: dict[str, str | None] = {}
        for old, new in [*(_split_rename(text, known) for text in renames), *((name, None) for name in forget)]:
            if canonical(old) not in known:
                raise _no_such_class(old, model)
            if changes.setdefault(known[canonical(old)], new) != new:
                raise IconError(f"The class {old!r} is changed twice.")
        named, model.named = {changes.get(name, name): text for name, text in model.named.items()}, {}
        _rename(model, [changes.get(name, name) for name in model.class_names])
        add_named(model, {name: text for name, text in named.items() if name is not None})
        if not model.all_names:
            raise IconError("At least one class must stay.")
        if forget:
            model.lessons = []  # or one of them could not be learned again
        model.history = tuple(with_names(step, changes) for step in model.history)
        return _changed(model, out, save(model, with_names(step_now("edit", classes=changes), changes)))


def merge(sources: Sequence[Path], device: torch.device, out: Path) -> Changed:
    """Classes of one name become one class."""
    if len(sources) < 2:
        raise IconError("Name at least two models to merge.")
    with writing_model(out, sources[0]) as save:
        model, brought = load_model(sources[0], device), Counter[str]()
        for source in sources[1:]:
            other, known = load_model(source, device), model.class_names
            _require_same_features(model, other, f"{sources[0]} and {source}")
            if not (known and other.class_names):
                raise IconError("A model that has only named classes cannot be merged. Name them in the other.")
            check_limit("classes", len(known) + len(other.class_names), "The merged model")
            if twice := int(np.isin(other.ledger.keys, model.ledger.keys).sum()):
                note(f"Warning: the merged model counts {plural(twice, 'image')} of {source} twice.")
            model.append(other)
            if model.texts is not None and other.texts is not None:
                model.texts = torch.cat([model.texts, other.texts])
            model.class_names, model.ledger = known + other.class_names, model.ledger.followed_by(other.ledger)
            model.lessons += other.lessons
            _rename(model, model.class_names)
            named, model.named = other.named | model.named, {}
            add_named(model, named)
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


def _rename(model: Model, names: Sequence[str | None]) -> None:
    """One name for each class: None drops it, and classes of one name are joined."""
    spellings = {canonical(name): name for name in reversed(names) if name is not None}
    order = list(dict.fromkeys(canonical(name) for name in names if name is not None))
    place_of = {name: place for place, name in enumerate(order)}
    places = torch.tensor([-1 if name is None else place_of[canonical(name)] for name in names])
    now = dict(zip(model.class_names, names, strict=True))
    if len(order) < len(names):
        if not order:
            raise IconError("At least one learned class must stay. To correct its images, use icon learn --sync.")
        # A joined class has its first member's text, so those that keep their names go first.
        is_renamed = torch.tensor([new != old for new, old in zip(names, model.class_names, strict=True)])
        ranked = is_renamed.argsort(stable=True)
        model.regroup(ranked.argsort())
        model.regroup(places[ranked])
    if model.source and (adaptation := model.source.adaptation):
        adapted = dict.fromkeys(filter(None, (now.get(name, name) for name in adaptation.classes)))
        model.source = model.source.changed(adaptation=adaptation.changed(classes=list(adapted)))
    model.class_names = [spellings[name] for name in order]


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
