"""The one way in which a model file is written: under a lock, and keeping the model that it replaces."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.history import with_earlier
from icon_pipeline.models.model import Model
from icon_pipeline.runs.folder import is_checkpoint
from icon_pipeline.schema.models import StoredStep
from icon_pipeline.storage.array_files import is_model_file, stored_checksum, stored_header
from icon_pipeline.storage.atomic import replacing
from icon_pipeline.storage.ownership import sole_writer
from icon_pipeline.storage.tensor_files import checksum_of, write_tensors

MODELS_KEPT = 5


@contextmanager
def writing_model(out: Path, source: Path | None = None) -> Iterator[Callable[..., str | None]]:
    """Yields `save(model, step)`, which returns where the replaced model is kept.

    `source` is the model that the step begins from. Open it inside, since it may be `out`.
    """
    with sole_writer(out):
        if out.exists() and (is_checkpoint(out) or not is_model_file(out)):
            raise IconError(f"{out} exists and is not an exported model. Choose another --out; a model is one file.")
        yield partial(_save, out=out, source=source)


def _save(model: Model, step: StoredStep, out: Path, source: Path | None) -> str | None:
    """A step that changes no class is recorded only where it replaces a model. A repeated one is not recorded again."""
    header, tensors = model.packed()
    as_stored = header.as_json() | {"history": stored_header(out).get("history")}
    if out.exists() and stored_checksum(out) == checksum_of(as_stored, tensors):
        write_tensors(out, as_stored, tensors)
        return None
    kept = _keep(out) if out.exists() else None
    if earlier := kept or source:
        step = with_earlier(step, earlier, out) if is_model_file(earlier) else step
    history = [*header.history, step] if step.classes or kept else header.history
    write_tensors(out, header.changed(history=history).as_json(), tensors)
    if kept is None:
        return None
    note(f"The model that was at {out} is kept as {kept}.")
    for oldest in [path for path in _numbered_beside(out).values() if is_model_file(path)][:-MODELS_KEPT]:
        oldest.unlink()
        note(f"Deleted {oldest}, since only the latest {MODELS_KEPT} are kept.")
    return str(kept)


def _keep(out: Path) -> Path:
    earlier = _numbered_beside(out)
    latest = max(earlier, default=0)
    if latest and stored_checksum(earlier[latest]) == stored_checksum(out):  # by a command that was then killed
        return earlier[latest]
    kept = out.with_name(f"{out.stem}.replaced-{latest + 1}{out.suffix}")
    with sole_writer(kept), replacing(kept) as scratch:
        shutil.copy(out, scratch)
    return kept


def _numbered_beside(out: Path) -> dict[int, Path]:
    """The oldest first."""
    pattern = re.compile(rf"{re.escape(out.stem)}\.replaced-([1-9][0-9]*){re.escape(out.suffix)}")
    return dict(
        sorted((int(match[1]), path) for path in out.parent.iterdir() if (match := pattern.fullmatch(path.name)))
    )
