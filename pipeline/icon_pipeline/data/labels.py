"""What people call splits and classes: their spellings, labels that are missing or several, and ids."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import warn

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
}
STOP_WORDS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "seg", "public", "private"}
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{0,2}|\.0+)?")  # 1,000 is not 1
# These are compared in lower case, without spaces or underscores.
FOLDERS_FOR_NO_LABEL = {"unlabeled", "unlabelled", "nolabel", "nolabels", "notlabeled", "notlabelled", "tolabel"}
CELLS_FOR_NO_LABEL = {
    *FOLDERS_FOR_NO_LABEL,
    *("na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "undefined", "(blank)", "(null)", "\\n", "tbd", "todo"),
    *("unknown", "unsorted", "unassigned", "unclassified", "uncategorized", "uncategorised", "?", "-", "--"),
    *("#n/a", "#na", "#nv", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"),  # a formula that failed
}
OFTEN_CLASSES = {"none", "nil", "missing", "-1", "-1.0"}  # as of defects, so these only get a warning
MONTHS = "jan|ene feb|fév mar|mrz|mär apr|avr|abr may|mai jun|juin jul|juil aug|aoû|ago sep oct|okt nov dec|dez|déc|dic"
MONTH = rf"(?:{MONTHS.replace(' ', '|')})[a-z]?\.?"
NAMED_DATE = re.compile(rf"\d{{1,2}}[-. ]+{MONTH}(-\d{{2,4}})?|{MONTH}[- ]\d\d", re.I)
FULL_DATE = re.compile(r"(\d{1,4}([-/.])\d\d?\2\d{2,4})( 0?0:00(:00)?)?")
RANGE = re.compile(r"\d+[-/]\d+")
SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?E\+\d\d", re.I)
LONGEST_LABEL = 1000
FEWEST_TO_TELL = 3  # images of each of two spellings
MOST_TO_TELL = 24
DISTINCT_ACCURACY = 0.8
ITEM = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?\d++(?:\.\d++)?"""
LIST = re.compile(rf"""(?:[\[{{]|\((?=["']))\s*+(?:(?:{ITEM})[\s,;]*+)*+[\]}})](?<![^"',]\))""")
JOINERS = r"\s*[,;|+/&]\s*", r"\s+"
NESTED = ('{"', "{'", "[{", "[[", '["', "['")  # how JSON begins that is no plain list
SEVERAL = "it has several labels. If they are tags, give a plain list of names, and add --tags"


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=(?:set|data)$)", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def split_in(name: str) -> str | None:
    """train, test or val, if the name has a word for just one of them."""
    found = {SPLIT_WORDS[word] for word in words_of(name) if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def split_called(name: str) -> str | None:
    """The same, if the name says nothing else: `training_set`, and not `bullet train`."""
    return None if beside_the_split(name) else split_in(name)


def are_several_splits(names: Iterable[str]) -> bool:
    """Whether each is called for a split, and they have one for training and another."""
    found = set(map(split_called, set(names)))
    return "train" in found and len(found) > 1 and None not in found


def beside_the_split(name: str) -> tuple[str, ...]:
    return tuple(word for word in words_of(name) if word not in SPLIT_WORDS and word not in STOP_WORDS)


def split_of_path(parts: Iterable[str]) -> str | None:
    return next((split for part in reversed(list(parts)) if (split := split_in(part))), None)


def whole_number(label: str) -> int | None:
    match = WHOLE_NUMBER.fullmatch(label)
    return int(match[1]) if match else None


def plainly(name: str) -> str:
    """Equal for names that differ only in case, in spaces, or in how they write a number."""
    if (number := whole_number(name)) is not None:
        return str(number)
    return "".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def with_one_spelling(labels: Sequence[str]) -> list[str]:
    """A number that is written in several ways, as 1, 01 and 1.0, is written in the plainest."""
    spellings: dict[int | None, list[str]] = {}
    for label in set(labels):
        spellings.setdefault(whole_number(label), []).append(label)
    plain = {one: str(n) for n, ways in spellings.items() if n is not None and len(ways) > 1 for one in ways}
    return [plain.get(label, label) for label in labels]


def items_of(cell: str) -> list[str]:
    """Those of a list as Python, NumPy or JSON write it. `[red]` and `(0, 10]` are names."""
    if not LIST.fullmatch(cell):
        return [cell]
    return [text for item in re.findall(ITEM, cell) if (text := _unquoted(item).strip())]


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item
    with suppress(ValueError, SyntaxError):
        return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
    return item[1:-1]


def marks_of_no_label(labels: Collection[str]) -> set[str]:
    """The empty label, and -1 where the others count from 0 or there are none."""
    numbers = {label: whole_number(label) for label in set(labels) - {""}}
    others = [number for number in numbers.values() if number != -1]
    counts_from_0 = None not in others and min((number or 0 for number in others), default=0) == 0
    return {"", *(label for label, number in numbers.items() if number == -1 and counts_from_0)}


def words_for_no_label(labels: Collection[str], is_a_table: bool = True) -> set[str]:
    """Python's None is one, and "none" is a class. Among single characters, so is "?"."""
    words = CELLS_FOR_NO_LABEL if is_a_table else FOLDERS_FOR_NO_LABEL
    found = {label for label in labels if _squeezed(label) in words or (label == "None" and is_a_table)}
    are_signs = sum(len(label) == 1 and not label.isalnum() for label in labels) > 2
    return {label for label in found if len(label) > 1 or not are_signs}


def _squeezed(label: str) -> str:
    return re.sub(r"[\s_]|(?<=\w)-", "", label.lower())


def spreadsheet_change(cell: str) -> str | None:
    """What a spreadsheet may have made of the cell's text."""
    if SCIENTIFIC.fullmatch(cell):
        return "a number in scientific notation"
    return "a date" if NAMED_DATE.fullmatch(cell) or FULL_DATE.fullmatch(cell) else None


def originals_of(cell: str, names: Iterable[str]) -> list[str]:
    """The names that a spreadsheet would have changed into this cell."""
    if number := SCIENTIFIC.fullmatch(cell):
        shown = float(cell.replace(",", "."))
        digits = len(number[1] or "")
        return [one for one in names if re.fullmatch(r"\d{1,30}", one) and float(f"{int(one):.{digits}E}") == shown]
    return [one for one in names if (parts := _date_parts(one)).total() > 1 and parts <= _date_parts(cell)]


def _date_parts(text: str) -> Counter[int]:
    """Empty unless it is all numbers and months."""
    parts = re.findall(r"\d{1,4}|[^\W\d]+|[^-/.: ]", text.lower())
    months = MONTHS.split()
    numbers = [
        int(part) % 100 if part.isdecimal() else next((n for n, one in enumerate(months, 1) if re.match(one, part)), -1)
        for part in parts
    ]
    return Counter() if -1 in numbers else Counter(numbers)


def as_before_a_spreadsheet(
    labels: Sequence[str], folders: Sequence[str], kept: Collection[str], file: object
) -> list[str]:
    """A label that has become a date or a rounded number is restored from its image's folder, or from another label."""
    changed = {label: change for label in set(labels) - set(kept) if (change := spreadsheet_change(label))}
    others = set(labels) - changed.keys()
    restored = {}
    for label, folder in dict.fromkeys(zip(labels, folders, strict=True)):
        if label in changed and label != folder:
            found = originals_of(label, [folder]) or (
                [] if SCIENTIFIC.fullmatch(label) else originals_of(label, others)
            )
            if len(found) == 1:
                restored[label, folder] = found[0]
            elif not FULL_DATE.fullmatch(label) or any(map(RANGE.fullmatch, others)):
                raise IconError(
                    f"{file} has the label {label!r}, which a spreadsheet has likely turned into {changed[label]}.\n"
                    "Restore that column and format it as text. If the label is right, give it to --keep-label."
                )
    return [restored.get(row, row[0]) for row in zip(labels, folders, strict=True)]


def are_distinct(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two sets of features show to be of two classes: each row is nearer the mean of its set's others."""
    if min(len(first), len(second)) < FEWEST_TO_TELL:
        return False
    units = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first.astype("f8"), second.astype("f8"))]
    # A mean of few rows is further from any row, by its own error.
    spread = sum(rows.var(0, ddof=1).sum() for rows in units) / 2
    for own, other in (units, units[::-1]):
        to_own = np.square(own - (own.sum(0) - own) / (len(own) - 1)).sum(1) - spread / (len(own) - 1)
        to_other = np.square(own - other.mean(0)).sum(1) - spread / len(other)
        if np.mean(to_own < to_other) < DISTINCT_ACCURACY:
            return False
    return True


def joined_spellings(
    labels: NDArray[Any], features_of: Callable[[NDArray[np.int64]], NDArray[Any]], decided: Mapping[str, str]
) -> dict[str, str]:
    """Each name that differs from another only in case or spaces, with the class that it is.

    That is the most frequent spelling, unless their images show them to differ. If two letters do, so do all: no image
    tells o from O.
    """

    def sample(name: str) -> NDArray[np.int64]:
        return np.random.default_rng(0).permutation(np.flatnonzero(labels == name))[:MOST_TO_TELL]

    def differ(one: str, other: str) -> bool:
        is_enough = min(counts[one], counts[other]) >= FEWEST_TO_TELL
        return is_enough and are_distinct(features_of(sample(one)), features_of(sample(other)))

    counts = Counter(labels.tolist())
    alike: dict[str, list[str]] = {}
    for name in sorted(counts.keys() | decided.keys(), key=lambda one: (decided.get(one) != one, -counts[one], one)):
        alike.setdefault(plainly(name), []).append(name)
    letters = [names for names in alike.values() if len(names) == 2 and len("".join(names)) == 2]
    found = dict(decided)
    if any(found.get(two) == two if two in found else differ(one, two) for one, two in letters):
        found = {name: name for names in letters for name in names} | found
    for names in (names for names in alike.values() if len(names) > 1):
        for at, name in enumerate(names):
            if name not in found:
                found[name] = next((one for one in names[:at] if found[one] == one and not differ(one, name)), name)
    return found


def warn_of_odd_classes(names: Sequence[str], kept: Collection[str] = ()) -> None:
    names = [name for name in names if name not in kept]
    if blank := [repr(name) for name in names if _squeezed(name) in CELLS_FOR_NO_LABEL | OFTEN_CLASSES]:
        warn(f"{some(blank)} will be learned as a class. If it means no label, empty it, or use --unlabelled.")
    known = {_bare(name) for name in names}
    if joined := [repr(name) for name in names if _joins_others(name, known)]:
        warn(f"These classes look like several labels in one: {some(joined, 3)}. If they are, add --tags.")


def _bare(name: str) -> str:
    return name.strip("[]{}()'\" ")


def _joins_others(name: str, known: Collection[str]) -> bool:
    """Names seldom have a semicolon or a bar, so there one known part is enough."""
    enough = any if re.search("[;|]", name) else all
    ways = (re.split(joiner, _bare(name)) for joiner in JOINERS)
    return any(len(parts) > 1 and enough(_bare(part) in known for part in parts) for parts in ways)


def natural_order(name: str) -> tuple[int, int, str]:
    return (0, int(name), name) if name.isdecimal() else (1, 0, name)


def distinct_names(names: Sequence[str], keys: Sequence[object]) -> list[str]:
    """Adds its key to each name that several classes share."""
    uses = Counter(names)
    return [f"{name} ({key})" if uses[name] > 1 else name for name, key in zip(names, keys, strict=True)]


def canonical(name: str) -> str:
    """macOS and other systems spell one accented name with different code points."""
    return unicodedata.normalize("NFC", name)


def places_among(names: Iterable[str], known: Iterable[str]) -> NDArray[np.int64]:
    """Where each class's name stands among the `known`, or -1."""
    return positions_of(map(canonical, names), map(canonical, known))
