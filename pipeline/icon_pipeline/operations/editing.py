"""`icon edit` and `icon merge`: a model's classes are renamed, joined, forgotten or added to, without any image."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from icon_core.errors import IconError, Overlap, some, unknown
from icon_pipeline.backbones.loading import MODULE_PREFIX
from icon_pipeline.data.cost_files import read_cost, read_costs
from icon_pipeline.data.folders import EXTENSIONS
from icon_pipeline.data.labels import canonical, plainly
from icon_pipeline.environment import log
from icon_pipeline.io import Json
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import ANY_OTHER, Costs, step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.model.state import Whereabouts
from icon_pipeline.operations.prediction import conflicts_with, texts_fit, texts_for
from icon_pipeline.records import Frozen
from icon_pipeline.runs.store import load_model


class Changed(Frozen):
    model: str
    classes: int
    class_counts: dict[str, int | None]
    costs: Costs
    replaced: str | None
    noun: str = Field(exclude=True)


def edit(
    source: Path,
    renames: Sequence[str],
    forget: Sequence[str],
    out: Path,
    at: Whereabouts,
    misses: Sequence[str] = (),
    table: Path | None = None,
) -> Changed:
    """Each rename is OLD=NEW, and each miss CLASS=COST. All names are the model's as it was, so two can be swapped."""
    if not (renames or forget or misses or table):
        raise IconError("Give --rename OLD=NEW, --forget NAME, --cost CLASS=COST or --costs FILE.")
    with writing_model(out, source) as save:
        model = load_model(source, backbone_is_at=at)
        known = {canonical(name): name for name in model.all_names}
        changes: dict[str, str | None] = {}
        for old, new in [*(_split_rename(text, known) for text in renames), *((name, None) for name in forget)]:
            if canonical(old) not in known:
                raise _no_such_class(old, model)
            if changes.setdefault(known[canonical(old)], new) != new:
                raise IconError(f"The class {old!r} is changed twice.")
        staying = {plainly(name): name for name in model.all_names if name not in changes}
        for old, new in changes.items():
            changes[old] = new and known.get(canonical(new), staying.get(plainly(new), new))
        costs = _costs(model, misses, table)
        model.costs = {name: row for name, row in (model.costs | costs).items() if row != {ANY_OTHER: 1}}
        model.edit(changes, _texts_of_new_names(model, changes))
        return _changed(model, out, save(model, step_now("edit", classes=changes | costs).with_names(changes)))


def _costs(model: Model, misses: Sequence[str], table: Path | None) -> Costs:
    """They replace all that the model had for those classes."""
    cells = list(read_costs(table)) if table else []
    for name, sign, typed in (text.rpartition("=") for text in misses):
        if not sign:
            raise IconError(f"--cost takes CLASS=COST, and got {typed!r}.")
        cells.append((name, ANY_OTHER, read_cost(typed, "--cost")))
    if cells and not model.learner.calibrated:
        raise IconError(f"Costs need calibrated probabilities, which {model.method} has not. The method icon has.")
    known = {spell(name): name for spell in (plainly, canonical) for name in model.all_names}

    def spelt(name: str) -> str:
        if not (found := known.get(canonical(name)) or known.get(plainly(name))):
            raise _no_such_class(name, model)
        return found

    costs: Costs = {}
    for label, given, cost in cells:
        if costs.setdefault(spelt(label), {}).setdefault(given and spelt(given), cost) != cost:
            raise IconError(f"There are two costs for taking {label} for {given or 'any other'}.")
    return costs


def merge(sources: Sequence[Path], device: torch.device, out: Path) -> Changed:
    if len(sources) < 2:
        raise IconError("Name at least two models to merge.")
    with writing_model(out, sources[0]) as save:
        model = load_model(sources[0], device)
        before = Counter({name: count or 0 for name, count in model.class_counts.items()})
        for source in sources[1:]:
            other = load_model(source, device)
            _require_same_features(model, other, f"{sources[0]} and {source}")
            try:
                model.merge(other)
            except Overlap as error:
                raise IconError(
                    f"{sources[0]} and {source} cannot be merged, since {error}, and would count twice.\n"
                    "Give one of them the other's new images with icon learn, which passes over those that it has."
                ) from None
        brought = Counter({name: count or 0 for name, count in model.class_counts.items()}) - before
        return _changed(model, out, save(model, step_now("merge", brought.total(), brought or model.class_names)))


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
    if model.has_tags != other.has_tags:
        raise IconError(f"{both} cannot be merged, since only one of them has tags.")
    changed = conflicts_with(model, other.source)
    if model.feature_names != other.feature_names:
        changed.append("the names of their columns")
    if model.learner.uses_texts and other.source and not texts_fit(model, other.source.text):
        changed.append("their text encoders")
    if changed:
        differ_in_inner = bool(model.space.inner_dimensions) != bool(other.space.inner_dimensions)
        remedy = "\nOnly one has an inner part. Make it again with icon extract --no-inner." if differ_in_inner else ""
        causes = "; ".join(changed)
        raise IconError(f"{both} were made on different features ({causes}), so they cannot be merged.{remedy}")


def _changed(model: Model, out: Path, replaced: str | None) -> Changed:
    counts: Json = {"classes": model.class_count, "class_counts": model.class_counts, "noun": model.noun}
    return Changed(model=str(out), costs=model.costs, replaced=replaced, **counts)


def _texts_of_new_names(model: Model, changes: Mapping[str, str | None]) -> dict[str, Tensor]:
    renamed = {new: old for old, new in changes.items() if new and new not in model.all_names}
    if not (names := [new for new, old in renamed.items() if model.reads_texts or old in model.named]):
        return {}
    if not (model.source and model.source.backbone and not model.source.backbone.spec.startswith(MODULE_PREFIX)):
        log.info(f"This model has no text encoder on record, so {some(names)} keeps the text of its old name.")
        return {}
    return dict(zip(names, torch.from_numpy(texts_for(model, model.load_backbone(), names)), strict=True))
