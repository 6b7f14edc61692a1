"""What people call splits, and the ways in which they spell one label."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
}
FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "seg", "public", "private"}
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{0,2}|\.0+)?")  # 1,000 is not 1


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
    return tuple(word for word in words_of(name) if word not in SPLIT_WORDS and word not in FILLERS)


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
