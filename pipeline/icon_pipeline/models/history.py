"""The steps of a model's life, and where its earlier states are kept."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from icon_pipeline.datasets.images import as_text
from icon_pipeline.schema.models import Step, StoredStep
from icon_pipeline.storage.array_files import stored_checksum


def step_now(command: str, images: int = 0, classes: Iterable[str] = ()) -> StoredStep:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return StoredStep(time=time, command=command, images=images, classes=list(classes))


def with_names(step: StoredStep, changes: Mapping[str, str | None]) -> StoredStep:
    """Each class under its new name. That of a forgotten one must not stay in the file."""
    return step.changed(classes=[changes.get(name, name) or "(forgotten)" for name in step.classes])


def with_earlier(step: StoredStep, earlier: Path, model: Path) -> StoredStep:
    with contextlib.suppress(ValueError):  # another drive has no relative path
        relative = as_text(os.path.relpath(earlier, model.parent))
        return step.changed(earlier_model=relative, earlier_checksum=stored_checksum(earlier))
    return step


def as_found(step: StoredStep, model: Path) -> Step:
    """It names the earlier model only while that file still holds it."""
    earlier = Path(os.path.normpath(model.parent / (step.earlier_model or "")))
    is_there = step.earlier_checksum is not None and stored_checksum(earlier) == step.earlier_checksum
    return Step.among(dict(step) | {"earlier_model": as_text(str(earlier)) if is_there else None})
