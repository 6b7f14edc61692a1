"""The one way in which a model file is written: under a lock, and keeping the model that it replaces."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from icon_core.errors import IconError
from icon_core.scenarios import Indices
from icon_pipeline.environment import log
from icon_pipeline.io import relative_to, replacing, sole_writer
from icon_pipeline.model.ledger import NONE
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import StoredStep, is_checkpoint
from icon_pipeline.tensor_files import checksum, is_model_file, storable, stored_metadata, write_tensors

MODELS_KEPT = 5


@contextmanager
def writing_model(out: Path, source: Path | None = None) -> Iterator[Callable[..., str | None]]:
    """Yields `save(model, step, withdrawn)`, which returns where the replaced model is kept.

    No model is kept that holds one of the `withdrawn` images.

    `source` is the model that the step begins from. Open it inside, since it may be `out`.
    """
    with sole_writer(out):
        if out.exists() and (is_checkpoint(out) or not is_model_file(out)):
            raise IconError(f"{out} exists and is not an exported model. Choose another --out; a model is one file.")
        yield partial(_save, out=out, source=source)


def _save(model: Model, step: StoredStep, withdrawn: Indices = NONE, *, out: Path, source: Path | None) -> str | None:
    """A step that changes no class is recorded only where it replaces a model. A repeated one is not recorded again."""
    header, tensors = model.packed()
    with suppress(KeyError, ValueError, TypeError):  # there is no model yet, or a damaged one
        stored = stored_metadata(out)
        as_stored = header.as_json() | {"history": json.loads(stored["header"])["history"]}
        if stored["checksum"] == checksum(json.dumps(as_stored), storable(tensors)):
            write_tensors(out, as_stored, tensors)
            return None
    kept = _keep(out) if out.exists() and not _holds(out, withdrawn) else None
    # First, since a repeated command no longer knows what was withdrawn.
    for path in (path for path in _numbered_beside(out).values() if _holds(path, withdrawn)):
        path.unlink()
        log.info(f"Deleted {path}, which held a withdrawn image.")
    earlier = kept or (None if _holds(out, withdrawn) else source)
    if earlier and is_model_file(earlier) and (place := relative_to(out.parent, earlier)):
        step = step.changed(earlier_model=place, earlier_checksum=stored_metadata(earlier).get("checksum"))
    history = [*header.history, step] if step.classes or kept else header.history
    write_tensors(out, header.changed(history=history).as_json(), tensors)
    if kept is None:
        return None
    log.info(f"The model that was at {out} is kept as {kept}.")
    for oldest in [path for path in _numbered_beside(out).values() if is_model_file(path)][:-MODELS_KEPT]:
        oldest.unlink()
        log.info(f"Deleted {oldest}, since only the latest {MODELS_KEPT} are kept.")
    return str(kept)


def _keep(out: Path) -> Path:
    earlier = _numbered_beside(out)
    latest = max(earlier, default=0)
    if latest and stored_metadata(earlier[latest]) == stored_metadata(out):  # by a command that was then killed
        return earlier[latest]
    kept = out.with_name(f"{out.stem}.replaced-{latest + 1}{out.suffix}")
    with sole_writer(kept), replacing(kept) as scratch:
        shutil.copy(out, scratch)
    return kept


def _numbered_beside(out: Path) -> dict[int, Path]:
    """The oldest first."""
    pattern = re.compile(rf"{re.escape(out.stem)}\.replaced-([1-9][0-9]*){re.escape(out.suffix)}")
    found = ((int(match[1]), path) for path in out.parent.iterdir() if (match := pattern.fullmatch(path.name)))
    return dict(sorted(found))


def _holds(path: Path, withdrawn: Indices) -> bool:
    """Whether it is a model that has one of these images, or is too old to say."""
    if not (len(withdrawn) and is_model_file(path)):
        return False
    with safe_open(path, "np") as file:
        return "images/keys" not in file.keys() or bool(np.isin(withdrawn, file.get_tensor("images/keys")).any())  # noqa: SIM118
