"""Cells for people to read, as CSV, Markdown and LaTeX, in which users' text stays text."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from icon_pipeline.environment.terminal import printable

NOTE_WIDTH = 80
SPLITS_A_CELL = re.compile(r'[",;\x00-\x1f\x85\u2028\u2029]')  # in some spreadsheet. `csv` quotes only its own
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
    def inert(value: object) -> str:
        """An apostrophe keeps a spreadsheet from taking text for a formula. Quotes keep any from splitting it."""
        cell = "" if value is None else str(value)
        if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell):
            cell = f"'{cell}"
        return '"' + cell.replace('"', '""') + '"' if SPLITS_A_CELL.search(cell) else cell

    return "".join(",".join(map(inert, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)])


def as_markdown(grid: Grid) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*<>|$&~]|^#|(?<!\w)_|_(?!\w)|\](?=[(\[:])", r"\\\g<0>", printable(" ".join(cell.split())))

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(text, cells)) + " |"

    lines = [line(grid.flat_header), "|---|" + "--:|" * (len(grid.header) - 1)]
    for title, rows in grid.sections.items():
        if title:
            lines.append(f"| *{title}* |" + " |" * (len(grid.header) - 1))
        lines += map(line, rows)
    return "\n\n".join(["\n".join(lines), *map(text, grid.notes)]) + "\n"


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
