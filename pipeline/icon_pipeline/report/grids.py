"""Cells for people to read, as CSV, Markdown and LaTeX, in which users' text stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from icon_pipeline.environment.terminal import printable

NOTE_WIDTH = 80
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
    "–": "--",
    "-": "-{}",  # or two would become a dash
}


class Best(str):
    """A cell that a paper sets in bold."""


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    sections: Mapping[str, list[list[str]]]  # rows of cells under a title. The empty title gets no line
    text_columns: Sequence[int] = (0,)  # the others hold numbers
    notes: Sequence[str] = ()
    groups: Sequence[str] = ()  # for each column, the title over it, if there are any

    @property
    def flat_header(self) -> list[str]:
        return [f"{group}: {name}" if group else name for group, name in zip_longest(self.groups, self.header)]

    @property
    def spans(self) -> list[tuple[str, int, int]]:
        """Each group's title, its first column, and the one after its last."""
        runs = [list(columns) for _, columns in groupby(range(len(self.groups)), self.groups.__getitem__)]
        return [(self.groups[columns[0]], columns[0], columns[-1] + 1) for columns in runs]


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

    lines = [line(grid.flat_header), "|---|" + "--:|" * (len(grid.header) - 1)]
    for title, rows in grid.sections.items():
        if title:
            lines.append(f"| *{title}* |" + " |" * (len(grid.header) - 1))
        lines += map(line, rows)
    return "\n\n".join(["\n".join(lines), *grid.notes]) + "\n"


def as_latex(grid: Grid) -> str:
    """Needs the booktabs package."""

    def text(cell: str) -> str:
        plain = "".join(LATEX.get(character, character) for character in printable(" ".join(cell.split())))
        plain = re.sub(r"-\{\}(?!-)", "-", plain)
        return rf"{{\bfseries\boldmath {plain}}}" if isinstance(cell, Best) else plain

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    columns = len(grid.header)
    lines = [rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", r"\toprule"]
    if spans := grid.spans:
        lines.append(line(rf"\multicolumn{{{end - start}}}{{c}}{{{text(title)}}}" for title, start, end in spans))
        lines.append(" ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for title, start, end in spans if title))
    lines.append(line(map(text, grid.header)))
    for title, rows in grid.sections.items():
        lines.append(r"\midrule")
        if title:
            lines.append(line([rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{text(title)}}}}}"]))
        lines += (line(map(text, row)) for row in rows)
    lines.append(r"\bottomrule")
    for part in (part for note in grid.notes for part in textwrap.wrap(note, NOTE_WIDTH)):
        lines.append(line([rf"\multicolumn{{{columns}}}{{l}}{{\footnotesize {text(part)}}}"]))
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"
