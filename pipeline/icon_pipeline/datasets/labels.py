"""Labels that are missing, or that are several."""

import re
from collections.abc import Collection, Sequence

from icon_core.errors import some
from icon_pipeline.datasets.naming import whole_number

# Any of these can be a class, so they only get a warning. Compared in lower case, without spaces or underscores.
NO_LABEL = {
    *("na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "nil", "undefined", "missing", "(blank)", "\\n"),
    *("unknown", "unlabeled", "unlabelled", "nolabel", "nolabels", "notlabeled", "notlabelled", "tolabel", "unsorted"),
    *("unassigned", "unclassified", "uncategorized", "uncategorised", "tbd", "todo", "?", "-", "-1", "-1.0"),
    *("#ref!", "#value!", "#name?", "#div/0!", "#nv"),  # a spreadsheet's lookup that failed
}
ITEM = r""""([^"]*)"|'([^']*)'|(-?\d++(?:\.\d++)?)"""
LIST = re.compile(rf"""(?:[\[{{]|\((?=["']))\s*+(?:(?:{ITEM})[\s,;]*+)*+[\]}})](?<![^"',]\))""")
JOINERS = r"\s*[,;|+/&]\s*", r"\s+"
SEVERAL = "it has several labels, and icon learns one for each image"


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


def doubts_about_classes(names: Sequence[str]) -> list[str]:
    doubts = []
    if blank := [repr(name) for name in names if re.sub(r"[\s_]|(?<=\w)-", "", name.lower()) in NO_LABEL]:
        doubts.append(
            f"{some(blank)} will be learned as a class, and often means that there is no label. "
            "If so, empty those labels, or give that folder as --unlabelled."
        )
    known = {_bare(name) for name in names}
    if joined := [repr(name) for name in names if _joins_others(name, known)]:
        doubts.append(
            f"These classes look like several labels in one: {some(joined, 3)}. "
            "icon learns one for each image, so each combination becomes a class of its own."
        )
    return doubts


def _bare(name: str) -> str:
    return name.strip("[]{}()'\" ")


def _joins_others(name: str, known: Collection[str]) -> bool:
    """Names seldom have a semicolon or a bar, so there one known part is enough."""
    enough = any if re.search("[;|]", name) else all
    ways = (re.split(joiner, _bare(name)) for joiner in JOINERS)
    return any(len(parts) > 1 and enough(_bare(part) in known for part in parts) for parts in ways)
