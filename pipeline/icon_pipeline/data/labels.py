"""What people call splits and classes: their spellings, labels that are missing or several, and ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import some
from icon_pipeline.digests import positions_of
from icon_pipeline.environment import warn

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
}
STOP_WORDS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "seg", "public", "private"}
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{0,2}|\.0+)?")  # 1,000 is not 1
# Any of these can be a class, so they only get a warning. Compared in lower case, without spaces or underscores.
WORDS_FOR_NO_LABEL = {
    *("na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "nil", "undefined", "missing", "(blank)", "\\n"),
    *("unknown", "unlabeled", "unlabelled", "nolabel", "nolabels", "notlabeled", "notlabelled", "tolabel", "unsorted"),
    *("unassigned", "unclassified", "uncategorized", "uncategorised", "tbd", "todo", "?", "-", "-1", "-1.0"),
    *("#ref!", "#value!", "#name?", "#div/0!", "#nv"),  # a spreadsheet's lookup that failed
}
ITEM = r""""([^"]*)"|'([^']*)'|(-?\d++(?:\.\d++)?)"""
LIST = re.compile(rf"""(?:[\[{{]|\((?=["']))\s*+(?:(?:{ITEM})[\s,;]*+)*+[\]}})](?<![^"',]\))""")
JOINERS = r"\s*[,;|+/&]\s*", r"\s+"
SEVERAL = "it has several labels, and icon learns one for each image"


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
    return [text for parts in re.findall(ITEM, cell) if (text := "".join(parts).strip())]


def marks_of_no_label(labels: Collection[str]) -> set[str]:
    """The empty label, and -1 where the others count from 0 or there are none."""
    numbers = {label: whole_number(label) for label in set(labels) - {""}}
    others = [number for number in numbers.values() if number != -1]
    counts_from_0 = None not in others and min((number or 0 for number in others), default=0) == 0
    return {"", *(label for label, number in numbers.items() if number == -1 and counts_from_0)}


def warn_of_odd_classes(names: Sequence[str]) -> None:
    if blank := [repr(name) for name in names if re.sub(r"[\s_]|(?<=\w)-", "", name.lower()) in WORDS_FOR_NO_LABEL]:
        warn(f"{some(blank)} will be learned as a class. If it means no label, empty it, or use --unlabelled.")
    known = {_bare(name) for name in names}
    if joined := [repr(name) for name in names if _joins_others(name, known)]:
        warn(f"These classes look like several labels in one, and each is learned as its own: {some(joined, 3)}.")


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
