"""Tables as CSV, Markdown and LaTeX, and the frame of all pages. In each, users' text stays text."""

import base64
import csv
import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from icon_core.errors import IconError, plural
from icon_pipeline.environment import printable

NARROWEST_NOTE = 40
SPLITS_A_CELL = re.compile(r'[",;\x00-\x1f\x85\u2028\u2029]')  # in some spreadsheet. `csv` quotes only its own
FORMULA = re.compile(r"(?!-\d+\Z)(\s*[=+\-@]|[\t\r])")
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
SIGNATURE = b'<meta name="generator" content="icon">'


class Best(str):
    """A cell that a paper sets in bold."""


@dataclass(frozen=True)
class Table:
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
    """An apostrophe keeps a spreadsheet from taking text for a formula. Quotes keep any from splitting a cell."""
    text = io.StringIO()
    for row in (rows[0], *(row.values() for row in rows)):
        cells = [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
        needs_quotes = any(SPLITS_A_CELL.search(str(cell)) for cell in cells)
        quoting: Any = csv.QUOTE_NONNUMERIC if needs_quotes else csv.QUOTE_MINIMAL
        csv.writer(text, lineterminator="\n", quoting=quoting).writerow(cells)
    return text.getvalue()


def as_markdown(table: Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*<>|$&~]|^#|(?<!\w)_|_(?!\w)|\](?=[(\[:])", r"\\\g<0>", printable(" ".join(cell.split())))

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(text, cells)) + " |"

    lines = [line(table.flat_header), "|---|" + "--:|" * (len(table.header) - 1)]
    for title, rows in table.sections.items():
        if title:
            lines.append(f"| *{title}* |" + " |" * (len(table.header) - 1))
        lines += map(line, rows)
    return "\n\n".join(["\n".join(lines), *map(text, table.notes)]) + "\n"


def as_latex(table: Table) -> str:
    def text(cell: str) -> str:
        plain = "".join(LATEX.get(character, character) for character in printable(" ".join(cell.split())))
        plain = re.sub(r"-\{\}(?!-)", "-", plain)
        plain = re.sub(r"(^|(?<=[ }]))-(?=\d+\.\d)", "$-$", plain)
        return rf"{{\bfseries\boldmath {plain}}}" if isinstance(cell, Best) else plain

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    columns = len(table.header)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", r"\toprule"]
    if spans := table.spans:
        lines.append(line(rf"\multicolumn{{{end - start}}}{{c}}{{{text(title)}}}" for title, start, end in spans))
        lines.append(" ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for title, start, end in spans if title))
    lines.append(line(map(text, table.header)))
    for title, rows in table.sections.items():
        lines.append(r"\midrule")
        if title:
            lines.append(line([rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{text(title)}}}}}"]))
        lines += (line(map(text, row)) for row in rows)
    lines.append(r"\bottomrule")
    cells = zip(table.header, *(row for rows in table.sections.values() for row in rows), strict=True)
    width = max(NARROWEST_NOTE, sum(2 + max(map(len, column)) for column in cells))  # or a note would widen it
    for part in (part for note in table.notes for part in textwrap.wrap(note, width)):
        lines.append(line([rf"\multicolumn{{{columns}}}{{l}}{{\footnotesize {text(part)}}}"]))
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


Block = str | list[str] | dict[str, str] | Table
"""For a terminal: a line, paragraphs to wrap, facts by name, or a table."""


def require_free(page: Path) -> None:
    """Only a page of ours may be replaced."""
    if page.is_file():
        with page.open("rb") as file:
            if SIGNATURE not in file.read(500):
                raise IconError(f"{page} exists and is not an icon report or review. Choose another --out.")


def data_url(content: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(data_url=data_url, number=number, plural=plural)
    return environment
