"""Tables as CSV, Markdown and LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Sequence

from icon_pipeline.files import Json

Sections = dict[str, list[list[str]]]
"""Rows of cells under a title. The empty title gets no line."""

LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "\n": " ",
}


def as_csv(rows: Sequence[Json]) -> str:
    def inert(cell: object) -> object:
        """An apostrophe keeps a spreadsheet from taking the cell for a formula."""
        risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell)
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in [rows[0], *(r.values() for r in rows)])
    return text.getvalue()


def as_markdown(header: Sequence[str], sections: Sections) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*<>|$&~]|(?<!\w)_|_(?!\w)|\](?=[(\[])", r"\\\g<0>", " ".join(c.split())) for c in cells)
        return "| " + " | ".join(escaped) + " |"

    lines = [line(header), "|---|" + "--:|" * (len(header) - 1)]
    for title, rows in sections.items():
        lines += [f"| *{title}* |" + " |" * (len(header) - 1)] * bool(title) + [line(row) for row in rows]
    return "\n".join(lines) + "\n"


def as_latex(header: Sequence[str], sections: Sections) -> str:
    """Needs the booktabs package."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join("".join(LATEX.get(character, character) for character in cell) for cell in cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule", line(header)]
    for title, rows in sections.items():
        heading = [rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{title}}}}} \\"] * bool(title)
        lines += [r"\midrule", *heading, *map(line, rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"
