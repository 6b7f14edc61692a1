"""The file of --corrections: the CSV that a review's page saved, which a spreadsheet may have had, or one like it."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from icon_core.errors import IconError, plural, some
from icon_pipeline.data import labels as spelling
from icon_pipeline.data.corrections import LEFT_OUT, Corrected, Corrections, digest_in_words
from icon_pipeline.data.folders import PathIndex
from icon_pipeline.data.labels import canonical, plainly
from icon_pipeline.data.manifests import TRUTHS
from icon_pipeline.data.table import ImageTable
from icon_pipeline.data.tabular import TableFile, column_for, key_of_column, possible_headers, read_delimited
from icon_pipeline.data.tags import label_of, labels_of, marks_of, tags_in
from icon_pipeline.environment import log, warn
from icon_pipeline.io import read_text

GUARD = re.compile(r"^'(?=\s*[=+\-@])")  # which keeps a spreadsheet from taking a name for a formula
SAVE = re.compile(r"([a-z]\w*)-(\d+)")  # a page in one browser, and how often it has been saved
NO_NAME = re.compile(r"[-\d.,]+|true|false|yes|no", re.I)
LIKE_A_TYPO = 0.8


class Decision(NamedTuple):
    row: int
    content: str
    path: str
    label: str
    was: str
    undoes: bool = False  # an earlier save's decision. The label is then the one from before


class CorrectionFile:
    def __init__(self, path: Path, applied: Mapping[str, int]) -> None:
        """`applied` has the latest saves that the cache has had."""
        self.file = _opened(path)
        self.save = _save_of(self.file)  # from the page that saved it, if one did, to the number of that save
        for page, number in self.save.items():
            if applied.get(page, 0) > number:
                raise IconError(f"{path} is out of date: a later save of its page has been applied. Save it again.")
            beside = (re.fullmatch(rf"corrections-{page}-(\d+)\.csv", one.name) for one in path.parent.iterdir())
            if (latest := max((int(name[1]) for name in beside if name), default=0)) > number:
                raise IconError(f"{path} is out of date. Give corrections-{page}-{latest}.csv, which was saved later.")

    def over(
        self, earlier: Corrections, table: ImageTable, former: Mapping[str, str], kept: Collection[str]
    ) -> Corrections:
        """The `earlier` ones, overruled by its own. `former` leads from classes' old names to their new ones."""
        names = {name: name for name in (*table.classes, *filter(None, earlier.values()))}
        decisions = list(self._decisions({**former, **names}, kept, table.classes if table.has_tags else None))
        if blank := len(self.file.rows) - len(decisions):
            log.info(f"Passed over {plural(blank, 'row')} of {self.file.path} with no label and no leave_out.")
        standing = dict(earlier)
        given: Corrections = {}
        for decision, at, copies in self._matched(decisions, table, earlier):
            label = decision.label
            keys = {row: Corrected(int(table.digests[row]), table.labels[row], table.ids[row]) for row in copies}
            named = [keys[at]] if at in keys else list(keys.values())
            if label == LEFT_OUT and not decision.undoes and len(named) < len(keys):
                changes = named
            else:
                for key in named:
                    standing.pop(key, None)
                changes = [key._replace(only="") for key in (named if decision.undoes else keys.values())]
            for key in changes:
                if decision.undoes:
                    standing.pop(key, None)
                    standing |= {key: label} if label not in (key.label, "") else {}
                elif given.setdefault(key, label) != label:
                    image = decision.path or decision.content
                    raise self.file.fault(decision.row, f"{image} has another decision above, for itself or for a copy")
        return standing | given

    def _matched(
        self, decisions: list[Decision], table: ImageTable, earlier: Corrections
    ) -> Iterator[tuple[Decision, int, list[int]]]:
        """With the row that its path names, or -1, and all rows of its image. Its `content` goes before its path."""
        contents = list(map(digest_in_words, table.digests.tolist()))
        by_content: dict[str, list[int]] = {}
        by_id: dict[str, list[int]] = {}
        for row, (content, name) in enumerate(zip(contents, table.ids, strict=True)):
            by_content.setdefault(content, []).append(row)
            by_id.setdefault(canonical(name), []).append(row)
        index = PathIndex(by_id)
        # An older cache has no row of these, and such a decision would take away the one copy that is left.
        gone = {(digest_in_words(key.digest), key.only) for key, label in earlier.items() if label == LEFT_OUT}
        strays = []
        for one in decisions:
            path = one.path if one.path in by_id else GUARD.sub("", one.path)
            if one.label == LEFT_OUT and not one.undoes and gone & {(one.content, ""), (one.content, path)}:
                continue
            found = [path] if path in by_id else index.find(path)
            if len(found) > 1 and not one.content:
                raise self.file.fault(one.row, f"{path} could be any of {some(found, 3)}")
            # A manifest may list one file under two labels.
            rows = sorted(by_id[found[0]], key=lambda row: table.labels[row] != one.was) if len(found) == 1 else [-1]
            at = rows[0]
            if copies := by_content.get(one.content or (contents[at] if at >= 0 else "")):
                yield one, at, copies
            else:
                strays.append(f"line {self.file.lines[one.row]} ({path or one.content})")
        if strays and len(strays) == len(decisions):
            raise IconError(f"No row of {self.file.path} matches an image: {some(strays, 3)}. Is it of another cache?")
        if strays:
            warn(f"{plural(len(strays), 'row', 'matches/match')} no image in {self.file.path}: {some(strays, 20)}.")

    def _decisions(self, names: dict[str, str], kept: Collection[str], tags: list[str] | None) -> Iterator[Decision]:
        """Of the rows that decide anything. `names` leads from each known spelling to its class."""
        file = self.file
        by_key = {key_of_column(name): name for name in file.header}
        by_key["path"] = column_for("path", file.header, {}) or ""
        by_key["label"] = column_for("corrected", file.header, {}) or column_for("label", file.header, {}) or ""
        keys = "content", "path", "label", "was", "leaveout", "undo", "newclass"
        columns = (map(canonical, file.cells(by_key.get(key) or None)) for key in keys)
        rows = list(zip(*columns, strict=True))
        meant = {*kept, *(GUARD.sub("", row[2]) for row in rows if TRUTHS.get(row[-1].lower()))}
        known = {plainly(name): label for name, label in names.items()}
        for row, (content, path, label, was, leave, undo, _) in enumerate(rows):
            if leave and leave.lower() not in (*TRUTHS, "x"):
                raise file.fault(row, f"leave_out is {leave!r}. Write yes, or leave it empty")
            was = GUARD.sub("", was)
            if undoes := TRUTHS.get(undo.lower(), False):
                label = was
            elif leave and TRUTHS.get(leave.lower(), True):
                yield Decision(row, content.lower(), path, LEFT_OUT, was)
                continue
            label = label if label in names else GUARD.sub("", label)
            if label and tags:
                if strangers := [one for one in tags_in([label]) if plainly(one) not in map(plainly, tags)]:
                    raise file.fault(row, f"{strangers[0]!r} is none of the tags. Write them as {label_of(tags[:2])!r}")
                names[label] = labels_of(marks_of([label], tags), tags)[0]
            elif label and label not in names:
                is_meant = label in meant
                names[label] = known.get(plainly(label)) or self._new_class(row, label, set(known.values()), is_meant)
                known |= {plainly(label): names[label]} if names[label] else {}
            if undoes or names.get(label):
                yield Decision(row, content.lower(), path, names.get(label, ""), was, undoes)

    def _new_class(self, row: int, label: str, classes: Collection[str], is_meant: bool) -> str:
        """Or the known one that a spreadsheet has changed into it. Empty for a word that means no label."""
        if "\n" in label:
            raise self.file.fault(row, "the label has a line break or an open quote")
        if len(label) > spelling.LONGEST_LABEL:
            raise self.file.fault(row, f"the label has {len(label):,} characters, which is too long for a name")
        if is_meant:
            return label
        if spelling.words_for_no_label([label]):
            return ""
        doubt = None
        if change := spelling.spreadsheet_change(label):
            if len(originals := spelling.originals_of(label, sorted(classes))) == 1:
                return originals[0]
            doubt = f"a spreadsheet has likely turned {some(originals) or 'a name'} into {change}"
        elif NO_NAME.fullmatch(label):
            doubt = "the classes have names" if classes and not any(map(NO_NAME.fullmatch, classes)) else None
        elif not re.search(r"\d", label) and (near := difflib.get_close_matches(label, classes, 1, LIKE_A_TYPO)):
            doubt = f"it is very like {near[0]!r}"
        if doubt:
            raise self.file.fault(row, f"{label!r} is no class, and {doubt}. If it is new, give it to --keep-label")
        return label


def _opened(path: Path) -> TableFile:
    text = read_text(path)
    for header in possible_headers(text):
        keys = set(map(key_of_column, header.cells))
        path_column, *labels = (column_for(role, header.cells, {}) for role in ("path", "label", "corrected"))
        if ("content" in keys or path_column) and ("leaveout" in keys or any(labels)):
            return read_delimited(path, text, header)
    raise IconError(f"{path} has no header with the columns 'path' and 'label'. Give the CSV that the review saved.")


def _save_of(file: TableFile) -> dict[str, int]:
    saves = map(SAVE.fullmatch, set(file.cells("save" if "save" in file.header else None)))
    return {save[1]: int(save[2]) for save in sorted(filter(None, saves), key=lambda save: int(save[2]))}
