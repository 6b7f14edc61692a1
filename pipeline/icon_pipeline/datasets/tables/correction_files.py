"""The CSV that a review's page saves, perhaps after a spreadsheet has had it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from icon_core.errors import IconError, plural, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.corrections import LEFT_OUT, Corrections, Subject, labels_by_name
from icon_pipeline.datasets.naming import plainly
from icon_pipeline.datasets.tables.columns import TRUTHS
from icon_pipeline.datasets.tables.sheet import Sheet, key_of_column
from icon_pipeline.datasets.tables.text import delimited, possible_headers
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.text_files import read_text

GUARD = re.compile(r"^'(?=\s*[=+\-@])")  # which keeps a spreadsheet from taking a name for a formula


def content_in_words(key: int) -> str:
    """It begins with a letter, or a spreadsheet would round it."""
    return f"c{key + 2**63:016x}"


def read_corrections(path: Path, dataset: ImageDataset, earlier: Corrections) -> dict[Subject, str]:
    """A row is matched by its `content`, or without one by its `path`."""
    sheet, whole = _sheet_of(path), dataset.joined()
    assert whole.contents is not None
    finder, own = _Finder(whole, dataset.folder or dataset.train.folder()), labels_by_name(dataset, whole)
    # Applied again, such a row would take away the one copy that is left.
    gone = {(content_in_words(one.content), one.only) for one, label in earlier.items() if label == LEFT_OUT}
    found, strays = dict[Subject, str](), []
    decisions = list(_decisions(sheet, [*dataset.class_names, *filter(None, earlier.values())]))
    if blank := len(sheet.rows) - len(decisions):
        note(f"Passed over {plural(blank, 'row')} of {path} with no label and no leave_out.")
    for row, content, given, label in decisions:
        if label == LEFT_OUT and gone & {(content, ""), (content, GUARD.sub("", given))}:
            continue
        if not (copies := finder.copies(content, given)):
            strays.append(f"line {sheet.lines[row]} ({given or content})")
        is_one_of_several = label == LEFT_OUT and len(copies) > 1 and finder.at(given) in copies
        for copy in [finder.at(given)] if is_one_of_several else copies:
            subject = Subject(int(whole.contents[copy]), own[copy], whole.ids[copy] if is_one_of_several else "")
            if found.setdefault(subject, label) != label:
                raise sheet.fault(row, f"{given or content} has another decision above, for itself or for a copy")
    if strays and len(strays) == len(decisions):
        raise IconError(f"No row of {path} matches an image here: {some(strays, 3)}. Is it of another cache?")
    if strays:
        note(f"Warning: {plural(len(strays), 'row', 'matches/match')} no image in {path}: {some(strays, 20)}.")
    return found


def _decisions(sheet: Sheet, classes: Sequence[str]) -> Iterator[tuple[int, str, str, str]]:
    """Each row that decides anything, with its content, its path, and its label as the `classes` spell it."""
    names, spellings = set(classes), {plainly(name): name for name in reversed(classes)}
    for row, (content, given, label, leave) in enumerate(_cells_of(sheet, "content", "path", "label", "leaveout")):
        if leave and leave.lower() not in (*TRUTHS, "x"):
            raise sheet.fault(row, f"leave_out is {leave!r}. Write yes, or leave it empty")
        if "\n" in label and label not in names:
            raise sheet.fault(row, "the label has a line break or an open quote")
        if leave and TRUTHS.get(leave.lower(), True):
            yield row, content.lower(), given, LEFT_OUT
        elif label:
            label = label if label in names else GUARD.sub("", label)
            yield row, content.lower(), given, label if label in names else spellings.setdefault(plainly(label), label)


class _Finder:
    def __init__(self, whole: ImageSplit, folder: Path | None) -> None:
        assert whole.contents is not None
        self.contents, self.by_content = list(map(content_in_words, whole.contents.tolist())), defaultdict(list)
        for row, content in enumerate(self.contents):
            self.by_content[content].append(row)
        self.by_id = {unicodedata.normalize("NFC", name): row for row, name in enumerate(whole.ids)}
        self.folder = folder and folder.resolve()

    def at(self, path: str) -> int:
        """The row of an id or of a file's path, or -1."""
        spellings = [path, GUARD.sub("", path).replace("\\", "/")]
        if self.folder and path:
            spellings.append(
                Path(os.path.relpath(Path(path).parent.resolve() / Path(path).name, self.folder)).as_posix()
            )
        return next((self.by_id[name] for name in spellings if name in self.by_id), -1)

    def copies(self, content: str, path: str) -> list[int]:
        if not content and (row := self.at(path)) >= 0:
            content = self.contents[row]
        return self.by_content.get(content, [])


def _sheet_of(path: Path) -> Sheet:
    text = read_text(path)
    for number, delimiter, cells in possible_headers(text):
        keys = set(map(key_of_column, cells))
        if keys & {"content", "path"} and keys & {"label", "leaveout"}:
            return delimited(path, text, number, delimiter, cells)
    raise IconError(
        f"{path} has no header with the columns 'path' and 'label'. Give the CSV that the review's page saved."
    )


def _cells_of(sheet: Sheet, *keys: str) -> list[tuple[str, ...]]:
    """Each row's, and empty ones for a column that the sheet lacks."""
    names = {key_of_column(name): name for name in sheet.header}
    columns = [sheet.cells(names[key]) if key in names else [""] * len(sheet.rows) for key in keys]
    return [tuple(unicodedata.normalize("NFC", cell) for cell in row) for row in zip(*columns, strict=True)]
