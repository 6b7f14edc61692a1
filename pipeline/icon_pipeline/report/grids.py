"""Cells for people to read, as CSV, Markdown and LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    sections: Mapping[str, list[list[str]]]  # rows of cells under a title. The empty title gets no line
    text_columns: Sequence[int] = (0,)  # the others hold numbers
    notes: Sequence[str] = ()


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    def inert(cell: object) -> object:
        """An apostrophe keeps a spreadsheet from taking the cell for a formula."""
        risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell)
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in [rows[0], *(r.values() for r in rows)])
    return text.getvalue()


def as_markdown(grid: Grid) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*<>|$&~]|(?<!\w)_|_(?!\w)|\](?=[(\[])", r"\\\g<0>", " ".join(c.split())) for c in cells)
        return "| " + " | ".join(escaped) + " |"

    lines = [line(grid.header), "|---|" + "--:|" * (len(grid.header) - 1)]
    for title, rows in grid.sections.items():
        if title:
            lines.append(f"| *{title}* |" + " |" * (len(grid.header) - 1))
        lines += map(line, rows)
    return "\n\n".join(["\n".join(lines), *grid.notes]) + "\n"


def as_latex(grid: Grid) -> str:
    """Needs the booktabs package."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join("".join(LATEX.get(character, character) for character in cell) for cell in cells) + r" \\"

    columns = len(grid.header)
    lines = [rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", r"\toprule", line(grid.header)]
    for title, rows in grid.sections.items():
        lines.append(r"\midrule")
        if title:
            lines.append(rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{title}}}}} \\")
        lines += map(line, rows)
    lines.append(r"\bottomrule")
    for text in grid.notes:
        lines.append(rf"\multicolumn{{{columns}}}{{l}}{{\footnotesize {text.replace('--', '-{}-')}}} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"
