"""Labels that a review has changed. They lie over a dataset, whose files stay where they are."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icon_core.errors import IconError, plural, some
from icon_pipeline.data.labels import canonical, plainly
from icon_pipeline.data.manifests import TRUTHS
from icon_pipeline.data.table import UNLABELLED, ImageTable
from icon_pipeline.data.tabular import TableFile, key_of_column, possible_headers, read_delimited
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import log, warn
from icon_pipeline.io import read_text

LEFT_OUT = ""
GUARD = re.compile(r"^'(?=\s*[=+\-@])")  # which keeps a spreadsheet from taking a name for a formula


class Corrected(NamedTuple):
    """Which images a correction is for. It lapses once the dataset itself gives them another label."""

    digest: int
    label: str  # in the dataset
    only: str = ""  # an id, where one of several copies is left out


Corrections = dict[Corrected, str]
"""To the new label."""


def digest_in_words(image: int) -> str:
    """It begins with a letter, or a spreadsheet would round it."""
    return f"c{image + 2**63:016x}"


def corrected(table: ImageTable, corrections: Corrections) -> ImageTable:
    """An image keeps its split, and one that gains a label is for training, in the last task.

    A class that loses its last training image goes, and its test images with it.
    """
    if not corrections:
        return table
    rows = zip(table.digests.tolist(), table.labels, table.ids, strict=True)
    decided = [corrections.get(Corrected(*row), corrections.get(Corrected(*row[:2]))) for row in rows]
    is_decided = np.array([label is not None for label in decided])
    labels = np.where(is_decided, np.array(decided, object), table.labels)
    gains = is_decided & (table.splits == UNLABELLED)
    splits = np.where(gains, "train", table.splits)
    trained = set(labels[splits == "train"]) - {LEFT_OUT}
    classes = [name for name in dict.fromkeys([*table.classes, *sorted(trained)]) if name in trained]
    tasks = np.where(gains, "".join(table.split("train").tasks[-1:]), table.tasks)
    table = table.changed(labels=labels, splits=splits, tasks=tasks, classes=classes)
    if not (kept := (table.numbers >= 0) | (splits == UNLABELLED)).any():
        raise IconError("These corrections leave no image to learn from or to label.")
    return table[kept].in_order()


def uncorrected(table: ImageTable, corrections: Corrections) -> ImageTable:
    """With the labels that the dataset gave. The images that were left out do not come back."""
    originals = {(images.digest, label): images.label for images, label in corrections.items() if label}
    labels = np.array([originals.get(row, row[1]) for row in zip(table.digests, table.labels, strict=True)], object)
    classes = list(dict.fromkeys([*table.classes, *filter(None, originals.values())]))
    return table.changed(labels=labels, splits=np.where(labels == "", UNLABELLED, table.splits), classes=classes)


def in_force(corrections: Corrections, before: ImageTable, now: ImageTable) -> Corrections:
    """They follow a class that was renamed. One for an image that is missing stays, since it may come back."""
    names = _renamed_classes(before, now)
    labelled = set(zip(now.digests.tolist(), now.labels, strict=True))
    present = set(now.digests.tolist())
    found = {}
    for images, label in corrections.items():
        images = images._replace(label=names.get(images.label, images.label))
        if images.digest not in present or images[:2] in labelled:
            found[images] = names.get(label, label)
    if lapsed := len(corrections) - len(found):
        log.info(f"Dropped {plural(lapsed, 'correction')}, since the dataset itself has relabelled those images.")
    return found


def _renamed_classes(before: ImageTable, now: ImageTable) -> dict[str, str]:
    """A class has a new name if most of its images now have it, and most of no other class's do."""
    places = positions_of(before.digests, now.digests)
    stayed = (places >= 0) & (before.labels != "")
    sizes = Counter(before.labels[stayed])
    moves = Counter(zip(before.labels[stayed], now.labels[places[stayed]], strict=True))
    names = {old: new for (old, new), count in moves.items() if new and 2 * count > sizes[old]}
    claims = Counter(names.values())
    return {old: new for old, new in names.items() if claims[new] == 1}


def with_file(path: Path, table: ImageTable, earlier: Corrections) -> Corrections:
    """The `earlier` ones, overruled by those in the CSV of a review's page, which a spreadsheet may have had."""
    given = _read_corrections(path, table, earlier)
    labels = {images.digest: label for images, label in given.items() if label != LEFT_OUT}
    kept = {one: labels.get(one.digest, old) for one, old in earlier.items() if not (one.only and one.digest in labels)}
    tested = {*table.split("test").labels, *given.values()}
    if lost := sorted(tested - {*corrected(table, kept | given).classes, LEFT_OUT}):
        warn(f"{some(lost)} now has no training image, so its test images are left out.")
    return kept | given


def _read_corrections(path: Path, table: ImageTable, earlier: Corrections) -> Corrections:
    """A row is matched by its `content`, or without one by its `path`."""
    file = _open_corrections(path)
    contents = list(map(digest_in_words, table.digests.tolist()))
    by_content: dict[str, list[int]] = {}
    for row, content in enumerate(contents):
        by_content.setdefault(content, []).append(row)
    by_id = {canonical(name): row for row, name in enumerate(table.ids)}
    # Applied again, such a row would take away the one copy that is left.
    gone = {(digest_in_words(images.digest), images.only) for images, label in earlier.items() if label == LEFT_OUT}
    decisions = list(_decisions(file, [*table.classes, *filter(None, earlier.values())]))
    if blank := len(file.rows) - len(decisions):
        log.info(f"Passed over {plural(blank, 'row')} of {path} with no label and no leave_out.")
    found: Corrections = {}
    strays = []
    for row, content, given, label in decisions:
        if label == LEFT_OUT and gone & {(content, ""), (content, GUARD.sub("", given))}:
            continue
        at = next((by_id[name] for name in _spellings(given, table.origin.folder) if name in by_id), -1)
        if not (copies := by_content.get(content or (contents[at] if at >= 0 else ""), [])):
            strays.append(f"line {file.lines[row]} ({given or content})")
        is_one_of_several = label == LEFT_OUT and len(copies) > 1 and at in copies
        for copy in [at] if is_one_of_several else copies:
            images = Corrected(int(table.digests[copy]), table.labels[copy], table.ids[copy] * is_one_of_several)
            if found.setdefault(images, label) != label:
                raise file.fault(row, f"{given or content} has another decision above, for itself or for a copy")
    if strays and len(strays) == len(decisions):
        raise IconError(f"No row of {path} matches an image here: {some(strays, 3)}. Is it of another cache?")
    if strays:
        warn(f"{plural(len(strays), 'row', 'matches/match')} no image in {path}: {some(strays, 20)}.")
    return found


def _open_corrections(path: Path) -> TableFile:
    text = read_text(path)
    for header in possible_headers(text):
        keys = set(map(key_of_column, header.cells))
        if keys & {"content", "path"} and keys & {"label", "leaveout"}:
            return read_delimited(path, text, header)
    raise IconError(f"{path} has no header with the columns 'path' and 'label'. Give the CSV that the review saved.")


def _decisions(file: TableFile, classes: Sequence[str]) -> Iterator[tuple[int, str, str, str]]:
    """Each row that decides anything, with its content, its path, and its label as the `classes` spell it."""
    names = set(classes)
    spellings = {plainly(name): name for name in reversed(classes)}
    by_key = {key_of_column(name): name for name in file.header}
    columns = (map(canonical, file.cells(by_key.get(key))) for key in ("content", "path", "label", "leaveout"))
    for row, (content, given, label, leave) in enumerate(zip(*columns, strict=True)):
        if leave and leave.lower() not in (*TRUTHS, "x"):
            raise file.fault(row, f"leave_out is {leave!r}. Write yes, or leave it empty")
        if "\n" in label and label not in names:
            raise file.fault(row, "the label has a line break or an open quote")
        if leave and TRUTHS.get(leave.lower(), True):
            yield row, content.lower(), given, LEFT_OUT
        elif label:
            label = label if label in names else GUARD.sub("", label)
            yield row, content.lower(), given, label if label in names else spellings.setdefault(plainly(label), label)


def _spellings(path: str, folder: Path | None) -> Iterator[str]:
    """The ids that a cell may stand for: itself, or the file that it leads to."""
    yield from (path, GUARD.sub("", path).replace("\\", "/"))
    if folder and path:
        yield Path(os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())).as_posix()
