"""Writing a model over another without losing what that one had learned."""

import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.model import Model, read_header
from icon_pipeline.storage.atomic import replacing


def save_keeping(model: Model, out: Path, sources: Sequence[Path]) -> str | None:
    """Returns where the replaced model is kept, if it knew more. One that `model` was made from is not kept."""
    kept = None
    if out.exists() and not any(out.samefile(source) for source in sources) and _knows_more(out, model):
        names = (out.with_name(f"{out.stem}.replaced-{number}{out.suffix}") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        with replacing(kept) as scratch:
            shutil.copy(out, scratch)
        note(f"{out} had learned what the new model has not, so it is kept as {kept}.")
    model.save(out)
    return str(kept) if kept else None


def _knows_more(path: Path, model: Model) -> bool:
    try:
        header, tensors = read_header(path)
    except IconError:  # damaged, or of a newer format
        return True
    counts, theirs = model.class_counts, zip(header.class_names, header.class_counts, strict=True)
    if any(name not in counts or (count or 0) > (counts[name] or 0) for name, count in theirs):
        return True
    return not np.isin(tensors["images/keys"], model.ledger.keys).all() or not set(header.lessons) <= set(model.lessons)
